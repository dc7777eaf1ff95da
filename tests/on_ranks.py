"""test_mpi.py runs this under mpiexec: contexts on several ranks, beside the same in one."""

import gc
import mmap
import random
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import accel_emu as ae
from accel_emu import cube
from accel_emu.machine.ranks import exchanges, link
from accel_emu.workloads import Llama, all_reduce, conv2d, matmul

import llama_oracle
from helpers import collected, refused, upload
from oracle import bits, random_bits

WORLD = MPI.COMM_WORLD
M = ae.axes(P=6, A=6, B=5, E=16)
LAYOUTS = [
    ("P", "A, B, E"), ("A", "B, P, E"), ("B # 6", "P, A, E"), ("1", "A, P, B, E"),
    ("6", "P, A, B, E"), ("A % 2, P / 2", "A / 2, B, P % 2, E"), ("P % 2, 1 # 3", "P / 2, A, B, E"),
]  # fmt: skip


def seen(x):
    if hasattr(x, "peek"):
        peeked = x.peek()
        return bits(peeked.data).tobytes(), peeked.mask.tobytes()
    return [*map(seen, x)] if isinstance(x, list) else bits(np.asarray(x)).tobytes()


def compare(backend, program, chips=6, **options):
    outcomes = []
    for comm in (None, WORLD):
        ctx = ae.Context(chips, backend=backend, comm=comm, **options)
        with ctx.profile() as p:
            results = [seen(each) for each in program(ctx)]
        outcomes.append((results, list(ctx.trace), p.events, p.accesses))
    assert outcomes[0][0] and outcomes[0] == outcomes[1]


def moved(ctx, rng, x):
    chip, element = rng.choice(LAYOUTS)
    if isinstance(x, ae.HbmTensor) and rng.random() < 0.5:
        return x.to_dm(ctx.tdma, chip=chip, cluster="1", slice="1 # 64", element=element)
    return x.to_hbm(ctx.tdma, chip=chip, element=element)


def step(ctx, rng, x):
    action, in_dm = rng.choice("mmsstpna"), isinstance(x, ae.DmTensor)
    is_plain = str(x.chip) in ("P", "A", "6")
    if action == "s" and x.chip.size > 1:
        shuffle = ctx.tdma.dm_chip_shuffle if in_dm else ctx.tdma.hbm_chip_shuffle
        return shuffle(x, rng.choices(range(6), k=6))
    if action in "tp" and is_plain and str(x.chip) != "6":
        length = rng.randint(1, 4)
        chips = [rng.randint(0, 6 - length) for _ in "ab"]
        source = x.view().chip_tile(chips[0], length=length).tile(0, index="E", length=16)
        target = x.view_mut().chip_tile(chips[action == "t"], length=length)
        if action == "p" and in_dm and x.dtype == ae.f32:
            whole = f"[{x.element}]"
            stream = collected(ctx.main, source, f"{whole} / 8", f"{whole} % 8").vector_init()
            stream = stream.vector_intra_slice_tag(ae.TagMode.ZERO)
            stream = stream.vector_clip(ae.ClipBinaryOpF32.MAX, 1.0).vector_final()
            stream.commit_trim().commit_view(target)
        else:
            (source.to_dm_view if in_dm else source.to_hbm_view)(ctx.tdma, target)
        return x
    if action == "n" and is_plain and not in_dm:
        blank = ae.HbmTensor.new(ctx, x.dtype, chip=x.chip, element=x.element)
        views = (each.tile(1, index="B", length=3) for each in (x.view(), blank.view_mut()))
        next(views).to_hbm_view(ctx.tdma, next(views))
        return blank
    if action == "a" and is_plain and not x.peek().mask.any():
        if (chip := rng.randrange(6)) in ctx.local_chips:
            x.shard(chip).view("u1")[...] = 0x21
        return x
    return moved(ctx, rng, x)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(backend, seed):
    def program(ctx):
        rng, dtype = random.Random(seed), [ae.f32, ae.i4, ae.f32, ae.bf16][seed % 4]
        values = random_bits((6, 6, 5, 16), dtype, seed)
        held = [upload(ctx, values, M("P, A, B, E"), *rng.choice(LAYOUTS))]
        for _ in range(25):
            try:
                held.append(step(ctx, rng, rng.choice(held[-3:])))
            except (ae.MappingError, ae.HardwareRuleError) as error:
                yield np.frombuffer(error.message.encode(), "u1")
            yield rng.choice(held[-3:])

    with mock.patch.object(exchanges, "MESSAGE_BYTES", [200, 1 << 23, 3000][seed % 3]):
        compare(backend, program)


def test_a_replay_exchanges_at_any_offset(backend):
    def program(ctx):
        @ae.device(replay=True)
        def rotate(x, row):
            runs.append(ctx)
            tile = x.view().tile(row, index="A")
            turned = ctx.tdma.hbm_chip_shuffle(tile, [1, 2, 3, 4, 5, 0]).view()
            turned.to_hbm_view(ctx.tdma, x.view_mut().tile(5 - row, index="A"))
            x.view().chip_tile(5).tile(row, index="A").to_hbm_view(
                ctx.tdma, x.view_mut().chip_tile(0).tile(row, index="A")
            )

        x = upload(ctx, random_bits((6, 6, 5, 16), ae.i32, 0), M("P, A, B, E"), *LAYOUTS[0])
        for row in range(6):
            rotate(x, row)
            if row == 3 and 5 in ctx.local_chips:
                x.shard(5)[...] = 7
            yield x

    runs = []
    compare(backend, program)
    assert sum(ctx is runs[-1] for ctx in runs) == 2


@cube.kernel
def add_up(x, total):
    x[cube.UNIT_POS] += cube.CHIP_POS
    total[cube.UNIT_POS] = total[cube.UNIT_POS] * 3 + x[cube.UNIT_POS]


def test_kernels_boxes_tiles_and_rows(backend):
    def program(ctx):
        m = ae.axes(P=6, R=8, E=32, K=3)
        x = upload(ctx, np.arange(6 * 256, dtype="i4"), m("P, R, E"), "P", "R, E")
        add_up.launch(ctx, 1, 32, x.view_mut().chip_tile(1, length=4), total := np.ones(32, "i4"))
        tmap = ae.TensorMap.tiled(x, (2, 32))
        tmap.store([[5, 0]], boxes := tmap.load([[1, 0]]), reduce="add")
        tile = ae.StridedTile.new_strided(
            x, 0, 256, 32, ae.Swizzle.none(), ae.MatrixLayout.ROW_MAJOR
        )
        index = upload(ctx, np.arange(18, dtype="i4") % 8 * 128, m("P, K"), "P", "K")
        rows = x.dma_gather_scaled(index, cluster="1", slice="K # 64", element="E")
        all_reduce(ctx, rows).dma_scatter(index, x.view_mut())
        return total, boxes, tile.read(8, 32), x

    if backend.name == "cpu" or backend.holds(np.zeros(1)):
        compare(backend, program)


@pytest.mark.parametrize("sizes", [(3, 200, 70), (61, 90, 300), (700, 410, 513)])
def test_float_sums_have_the_same_bits(sizes):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b, images = (rng.standard_normal(x, "f4") for x in [(m, k), (k, n), (4, 9, 6, m % 7 + 3)])
    compare("cpu", lambda ctx: [matmul(ctx, a, b), conv2d(ctx, images, images[..., :3, :3])], 4)


def test_a_language_model(tmp_path):
    llama_oracle.save(tmp_path, num_hidden_layers=1)

    def program(ctx):
        model = Llama(ctx, tmp_path, 24)
        return [model.feed(ids) for ids in [range(20), [1], [2], [3]]]

    compare("cpu", program, 3)


def test_each_rank_has_its_own_chips(backend):
    ctx, values = ae.Context(6, backend=backend, comm=WORLD), random_bits((6, 16), ae.i32, 0)
    assert [chip for chips in WORLD.allgather(ctx.local_chips) for chip in chips] == [*range(6)]
    x = upload(ctx, values, M("P, E"), "P", "E")
    assert x.array.tolist() == values[ctx.local_chips].tolist()
    with refused(ae.OutOfBoundsError, "on another rank"):
        x.shard(ctx.local_chips.stop % 6)
    result = x.to_host(ctx.pdma, element="P, E", root=1)
    assert (result and result.numpy().tolist()) == (values.tolist() if WORLD.rank == 1 else None)
    with pytest.raises(ae.ArgumentError, match=f"{WORLD.size} ranks share 1"):
        ae.Context(1, comm=WORLD)


def test_a_freed_communicator_takes_its_link_along():
    before = len(link._links)
    ctx = ae.Context(6, comm=(comm := WORLD.Dup()))
    alive = weakref.ref(ctx.ranks.link)
    comm.Free()
    assert len(link._links) == before
    assert upload(ctx, np.ones((6, 16)), M("P, E"), "P", "E").peek().all()
    del ctx
    gc.collect()
    assert alive() is None


def test_an_undefined_cell_raises_on_every_rank():
    ctx = ae.Context(6, comm=WORLD)
    x = ae.HbmTensor.new(ctx, ae.i32, chip="P", element=M("E"))
    upload(ctx, np.ones((6, 16), "i4"), M("P, E"), "P", "E").view().chip_tile(
        0, length=5
    ).to_hbm_view(ctx.tdma, x.view_mut().chip_tile(0, length=5))
    with refused(ae.UndefinedValueError, "the cell at P=0, E=0"):
        ctx.tdma.hbm_chip_shuffle(x, [5, 0, 1, 2, 3, 4]).to_host(ctx.pdma, element="P, E")


def test_a_rank_reads_and_keeps_only_its_share(backend):
    ctx, m = ae.Context(6, backend=backend, comm=WORLD), ae.axes(P=6, E=1 << 20)
    pages = mmap.mmap(-1, 6 << 20, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(pages, "i1")
    x = upload(ctx, array, m("P, E"), "P", "E")
    with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
        file.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        is_present = np.frombuffer(file.read(array.size // mmap.PAGESIZE * 8), "u8") >> 63
    assert np.flatnonzero(is_present.reshape(6, -1).any(axis=1)).tolist() == [*ctx.local_chips]
    assert x._ref.storage.buffer.nbytes == len(ctx.local_chips) << 20
