"""Moves and shuffles of 128 MiB, and the fixed costs of a move."""

import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import accel_emu as ae

import peers
from measure import ON_GPU, duration, verdict

MOVES = {
    "transpose u8 8192 x 16384": ("u1", (8192, 16384), (1, 0)),
    "transpose u16 8192 x 8192": ("u2", (8192, 8192), (1, 0)),
    "transpose u32 4096 x 8192": ("u4", (4096, 8192), (1, 0)),
    "transpose u8 11587 x 11579": ("u1", (11587, 11579), (1, 0)),
    "transpose u16 8191 x 8209": ("u2", (8191, 8209), (1, 0)),
    "transpose u32 6000 x 5600": ("u4", (6000, 5600), (1, 0)),
    "NCHW to NHWC, u32, 64 channels": ("u4", (32, 64, 128, 128), (0, 2, 3, 1)),
    "NHWC to NCHW, u8, 3 channels": ("u1", (892, 224, 224, 3), (0, 3, 1, 2)),
    "heads to the front, u16, 256-byte rows": ("u2", (16, 1024, 32, 128), (0, 2, 1, 3)),
    "tiles of 64-byte rows, u16": ("u2", (512, 16, 256, 32), (0, 2, 1, 3)),
    "six axes, u16": ("u2", (16, 32, 16, 32, 16, 16), (4, 1, 5, 0, 3, 2)),
    "five odd axes, u32": ("u4", (30, 31, 33, 35, 31), (3, 0, 4, 2, 1)),
}


def random_array(dtype, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(0).bytes(size)), dtype).reshape(shape)


def relayout(values, order):
    ctx, names = ae.Context(), [f"D{index}" for index in range(values.ndim)]
    source = ae.axes(**dict(zip(names, values.shape)))(", ".join(names))
    hbm = ae.HostTensor(values, source).to_hbm(ctx.pdma, element=source)
    element = ", ".join(names[index] for index in order)

    def move():
        return hbm.to_hbm(ctx.tdma, element=element)

    assert (move().to_host(ctx.pdma, element=element).numpy() == values.transpose(order)).all()
    return move


@pytest.mark.parametrize("case", MOVES)
def test_move(compare, report, case):
    dtype, shape, order = MOVES[case]
    values, group = random_array(dtype, shape), "Layout-changing moves, 128 MiB"
    report.mean_targets[group] = None if ON_GPU else 2
    others, copy = peers.permutations(values, order), peers.plain_copy(values)
    compare(group, case, relayout(values, order), others, copy, None if ON_GPU else 1.2)


@pytest.mark.parametrize("name", ["hbm_chip", "hbm_cluster", "dm_chip", "dm_cluster"])
def test_shuffle(compare, name):
    ctx, m = ae.Context(chips=4), ae.axes(P=4, C=2, S=256, E=16384)
    values = random_array("u4", (4, 2, 256, 16384))
    tensor = ae.HostTensor(values, m("P, C, S, E")).to_hbm(ctx.pdma, chip="P", element="C, S, E")
    if name.startswith("dm"):
        tensor = tensor.to_dm(ctx.tdma, cluster="C", slice="S", element="E")
    pattern, parts = ([1, 2, 3, 0], (1, 4, -1)) if name.endswith("chip") else ([1, 0], (4, 2, -1))
    shuffle, parted = getattr(ctx.tdma, f"{name}_shuffle"), values.reshape(parts)
    assert (shuffle(tensor, pattern).peek().reshape(parts) == parted[:, pattern]).all()
    others, copy = peers.shuffles(parted, pattern), peers.plain_copy(values)
    target = None if ON_GPU else 1.2
    compare("Shuffles, 128 MiB", name, lambda: shuffle(tensor, pattern), others, copy, target)


@pytest.mark.parametrize("route", ["HBM to HBM", "HBM to DM", "DM to HBM", "DM to DM"])
def test_small_move(compare, route):
    ctx, values = ae.Context(), random_array("u4", (32, 32))
    hbm = ae.HostTensor(values, ae.axes(A=32, B=32)("A, B")).to_hbm(ctx.pdma, element="A, B")
    dm = hbm.to_dm(ctx.tdma, cluster="1", slice="A # 64", element="B")
    move = {
        "HBM to HBM": lambda: hbm.to_hbm(ctx.tdma, element="B, A"),
        "HBM to DM": lambda: hbm.to_dm(ctx.tdma, cluster="1", slice="A # 64", element="B"),
        "DM to HBM": lambda: dm.to_hbm(ctx.tdma, element="B, A"),
        "DM to DM": lambda: dm.to_dm(ctx.tdma, slice="B / 8 # 64", element="A, B % 8"),
    }[route]
    others = peers.compiled(lambda x: x.T, values)
    compare("A repeated move of 4 KiB, checks on", route, move, others, None, 1, repeats=2000)


FIRST_CALL = """
import sys, time, numpy as np, accel_emu as ae
dtype, shape, order = {case}
ctx, names = ae.Context(), ["D%d" % index for index in range(len(shape))]
hbm = ae.HbmTensor.new(ctx, dtype, element=ae.axes(**dict(zip(names, shape)))(", ".join(names)))
hbm.array[...] = 1
for _ in range(2):
    started = time.perf_counter()
    hbm.to_hbm(ctx.tdma, element=", ".join(names[index] for index in order))
    ctx.synchronize()
    print(time.perf_counter() - started)
"""


def test_first_call(report, tmp_path):
    """The best of three new processes, each with an empty cache."""
    folders = (str(tmp_path / str(number)) for number in itertools.count())

    def delay(case):
        command = [sys.executable, "-c", FIRST_CALL.format(case=MOVES[case])]
        environment = os.environ | {"XDG_CACHE_HOME": next(folders)}
        first, second = map(float, subprocess.check_output(command, env=environment).split())
        return first - second

    extra = {case: min(delay(case) for _ in range(1 if ON_GPU else 3)) for case in MOVES}
    worst = max(extra, key=extra.get)
    target = "" if ON_GPU else f"; target 100 ms {verdict(extra[worst] < 0.1)}"
    report.notes.append(
        f"A move's first call takes {duration(min(extra.values()))} to {duration(extra[worst])} "
        f"({worst}) more than its second{target}"
    )
