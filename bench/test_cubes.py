"""Cube kernels on the CPU, with `check=False`."""

import os
import subprocess
import sys
from pathlib import Path

import cube_kernels
import numpy as np
import pytest

import accel_emu as ae

from measure import ON_GPU, best, duration, verdict

pytestmark = pytest.mark.skipif(ON_GPU, reason="these are the CPU's targets")
GROUPS = {
    "Cube kernels": ["add", "transpose", "matmul"],
    "Cube kernels that nothing was tuned for": ["softmax", "stencil", "orbits"],
    "Atomics in a cube kernel": ["histogram"],
}
CASES = [(group, name) for group, names in GROUPS.items() for name in names]


def checked(launchers, out, right):
    for name, launch in launchers.items():
        out[...] = 0
        result = launch()
        np.testing.assert_allclose(
            result if "Pallas" in name else out, right, 1e-4, 1e-5, err_msg=name
        )
    return launchers


@pytest.mark.parametrize(("group", "name"), CASES)
def test_run_time(compare, report, group, name):
    peers = [pytest.importorskip(f"{each}_peers") for each in ("warp", "pallas", "triton")]
    inputs, right = cube_kernels.operands(name)
    out, ctx = np.zeros_like(right), ae.Context(backend="cpu", check=False)
    warp, pallas, triton = (
        checked(each.launchers(name, inputs, out), out, right) for each in peers
    )
    (ours,) = checked({"ours": cube_kernels.launcher(ctx, name, inputs, out)}, out, right).values()
    report.mean_targets[group] = 2 * (len(GROUPS[group]) > 1)
    compare(group, name, ours, warp | pallas, target=1, repeats=5)
    times = {**report.rows[-1].peers, **best(triton)}
    report.notes.append(f"{name}: " + ", ".join(f"{k} {duration(x)}" for k, x in times.items()))


def test_a_small_launch(compare):
    inputs, out = [np.ones(32, "f4")] * 2, np.zeros(32, "f4")
    ours = cube_kernels.launcher(ae.Context(backend="cpu", check=False), "add", inputs, out)
    warp = pytest.importorskip("warp_peers").launchers("add", inputs, out)
    compare("A repeated small launch", "add, 32 elements", ours, warp, target=1, repeats=2000)


FIRST = """
import sys, time, numpy as np, accel_emu as ae, cube_kernels
who, name = sys.argv[1:]
inputs, out = cube_kernels.operands(name)
if who == "ours":
    launch = cube_kernels.launcher(ae.Context(backend="cpu", check=False), name, inputs, out)
else:
    import warp_peers
    launch = list(warp_peers.launchers(name, inputs, out).values())[-1]
started = time.perf_counter()
launch()
print(time.perf_counter() - started)
"""


def first_launch(who, name, cache):
    places = {"XDG_CACHE_HOME": str(cache), "WARP_CACHE_PATH": str(cache)}
    command = [sys.executable, "-c", FIRST, who, name]
    text = subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | places)
    return float(text.split()[-1])


@pytest.mark.parametrize("name", [name for _, name in CASES])
def test_the_first_launch_of_a_process(report, tmp_path, name):
    pytest.importorskip("warp")
    caches = [tmp_path / str(n) for n in range(3)]
    cold, warm = (min(first_launch("ours", name, each) for each in caches) for _ in range(2))
    warps = first_launch("warp", name, tmp_path)
    report.notes.append(
        f"first launch of {name}: {duration(cold)}, {cold / warps:.0%} of Warp's "
        f"{duration(warps)}, target 25% {verdict(cold < warps / 4)}; from the disk cache "
        f"{duration(warm)}, target 50 ms {verdict(warm < 0.05)}"
    )
