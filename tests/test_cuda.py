"""What holds of the CUDA back end alone. None of it needs a GPU."""

import itertools
import re
import sys

import numpy as np
import pytest

import accel_emu as ae
from accel_emu.backend import folds, generic
from accel_emu.backend.base import BoxMove
from accel_emu.backend.cubes import DriverMap
from accel_emu.backend.cuda import arguments, boxes, nvrtc, tensor_maps
from accel_emu.ir import alu, cuda, numerics
from accel_emu.ir.formulas import FIRST, Scalar, Source, apply, choose, fold
from accel_emu.ir.program import Program
from accel_emu.ir.reductions import REDUCTIONS, round_to_tf32
from accel_emu.layout import sequences
from accel_emu.layout.dtypes import BITS
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.traversal import RowAxis, Traversal
from accel_emu.tensor_unit.vector.operations import FAMILIES

from conftest import twin_backend
from helpers import download, filled, mostly_slow, upload

WORDS = (8, 16, 32, 64, 128)
HAND_WRITTEN = {
    "strided_copy": [{"BITS": bits} for bits in WORDS],
    "transpose": [{"BITS": bits, "PACK": 1} for bits in WORDS]
    + [{"BITS": 32, "PACK": pack} for pack in (2, 4)],
    "boxes": [
        {"AXES": axes, "ITEM": item, "UNIT": unit, "STORE": store, "HAS_FUNCTION": 0}
        for axes, item, unit in [(1, 1, 16), (2, 2, 2), (3, 4, 8), (5, 8, 16)]
        for store in (0, 1)
    ],
    "check_rows": [{}],
    "move_rows": [{"BITS": bits, "SCATTER": way} for bits in (4, *WORDS) for way in (0, 1)],
}
PROGRAMS = [
    *(Program((BITS[b], BITS[a]), apply(cast, FIRST)) for (a, b), cast in numerics.CASTS.items()),
    *(Program(bits) for bits in [(4,), (16,), (64,), (4, 4), (4, 8), (8, 4)]),
    Program((32, 32, 32), apply(alu.add, apply(alu.add_f, FIRST, Source(1)), Scalar(0)), 1),
]


def sources_of_passes():
    """Each function of the Vector engine, and a ragged fold within a fold."""
    value, order = FIRST, Source(1)
    for family in (kind for kinds in FAMILIES.values() for kind in kinds.values()):
        for op in () if family is ae.FpTernaryOp else family:
            value = apply(op.function, value, *[Scalar(0)] * (family is not ae.FpUnaryOp))
    for function in (alu.fixed_to_float, alu.float_to_fixed, *alu.LESS.values()):
        value = apply(function, value, Scalar(0))
    value = choose(FIRST, apply(alu.fma_f, value, FIRST, FIRST), FIRST)
    variant = generic.Variant(Program((32, 32), value, 1), 2, 2, (True, True), 32, on_gpu=True)
    rows = Nest((0,) * 4, (Loop(5, (1, 99, 0, 0)), Loop(49, (0, 2, 1, 0)), Loop(2, (0, 1, 0, 1))))
    (tree,) = sequences.trees([rows, Nest((0, 98, 49, 0), rows.loops[:1])], 2)
    total = fold(alu.add_f, 0, fold(alu.add_f, 0, FIRST, Source(2)), order)
    kernels = generic.build(variant), folds.build(tree, Program((32, 32), total), on_gpu=True)[0]
    return [cuda.emit(kernel) for kernel in kernels]


def sources(name):
    if name in HAND_WRITTEN:
        variants = itertools.product(HAND_WRITTEN[name], (0, 1))
        return [nvrtc.instantiate(name, **constants, WIDE=wide) for constants, wide in variants]
    if name == "conversions":
        uses = [(True, *each) for table in REDUCTIONS.values() for each in table.items()]
        walk = Traversal((RowAxis(1, 16, 1, 1),), 1, 16, 16, 4, 16, ae.Swizzle.none())
        return [
            boxes.source(BoxMove(walk._replace(item=dtype.itemsize), store, 0, function), 16, False)
            for store, dtype, function in [*uses, (False, ae.f32, round_to_tf32)]
        ]
    if name == "passes":
        return sources_of_passes()
    variants = [
        generic.Variant(program, 2, lanes, (True,) * len(program.bits), counter, on_gpu=True)
        for program in PROGRAMS
        for lanes, counter in ((1, 64), (8, 32))
    ]
    return [cuda.emit(generic.build(variant)) for variant in variants]


@pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has NVRTC on Linux only")
@pytest.mark.parametrize("architecture", mostly_slow([90, 80, 75], 3))
@pytest.mark.parametrize("name", [*HAND_WRITTEN, "emitted", "conversions", "passes"])
def test_nvrtc_compiles(name, architecture):
    for source in sources(name):
        assert nvrtc.compile(source, architecture).startswith(b"\x7fELF")


def assembled(source):
    """The PTX, and what the assembler says of it."""
    from cupy.cuda import nvrtc as library

    names, texts = ([x.encode() for x in each] for each in zip(*nvrtc.kernel_files().items()))
    program = library.createProgram(source, "kernel.cu", texts, names)
    library.compileProgram(program, ["--gpu-architecture=sm_90", "--std=c++17", "-Xptxas=-v"])
    return library.getPTX(program).decode(), library.getProgramLog(program)


@pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has NVRTC on Linux only")
@pytest.mark.parametrize("name", mostly_slow(HAND_WRITTEN, 9))
def test_kernels_keep_to_registers_and_move_16_bytes_at_once(name):
    for source in sources(name):
        ptx, log = assembled(source)
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, source
        if "BITS 128" in source or "UNIT 16" in source:
            for access in ("ld", "st"):
                assert re.search(rf"{access}\.global\S*\.(v4\.[ub]32|v2\.[ub]64)", ptx), source


@pytest.mark.parametrize(
    ("architecture", "rows", "byte"), [(90, 8, 255), (120, 8, 223), (120, 600, 255)]
)
def test_a_small_tensors_descriptor_is_mended_for_blackwell(architecture, rows, byte):
    described = DriverMap("f32", (rows, 60), (256, 4), (1, 1), 0, 0, False, (8, 8))
    mended = tensor_maps.for_architecture(b"\xff" * 128, described, architecture)
    assert [*mended] == [255] * 10 + [byte] + [255] * 117


def test_every_kernel_file_is_compiled():
    assert {path.stem for path in nvrtc.KERNELS.glob("*.cu")} == set(HAND_WRITTEN)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 65535, 65537, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplication(divisor):
    _, multiplier, shift = arguments.divisor(divisor)
    assert multiplier < 2**32
    for n in (0, divisor - 1, divisor, 2**31 - 1, (2**31 - 1) // divisor * divisor - 1):
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // divisor


def test_a_shuffle_is_one_launch_and_no_operation_waits():
    ctx, m = ae.Context(4, backend=twin_backend()), ae.axes(P=4, C=2, S=64, E=16, T=9)
    device = ctx.backend.device
    _, hbm = filled(ctx, m("P, C, S, E"), chip="P", element="C, S, E")
    _, table = filled(ctx, m("P, T, E"), chip="P", element="T, E")
    index = upload(ctx, np.zeros((4, 64), np.int32), m("P, S"), "P", "S").to_hbm(ctx.tdma)
    dm, waits = hbm.to_dm(ctx.tdma, cluster="C", slice="S", element="E"), device.waits
    for shuffle, tensor, pattern in [
        (ctx.tdma.hbm_chip_shuffle, hbm, [1, 2, 3, 0]),
        (ctx.tdma.hbm_cluster_shuffle, hbm, [1, 0]),
        (ctx.tdma.dm_chip_shuffle, dm, [3, 3, 0, 1]),
        (ctx.tdma.dm_cluster_shuffle, dm, [1, 0]),
    ]:
        before = device.launches
        shuffle(tensor, pattern)
        assert device.launches == before + 1
    rows = table.dma_gather_scaled(index, cluster="1", slice="S", element="E")
    rows.dma_scatter(index, table)
    stream = ctx.main.begin(dm).fetch(time="1", packet="E").collect()
    stream.cast(ae.i8).commit_trim().commit()
    assert device.waits == waits
    assert download(ctx, table, "P, T, E").shape == (4, 9, 16)
