"""Cube kernels on the CPU, with checks on."""

import subprocess
import sys
from pathlib import Path

import cube_kernels
import numpy as np
import pytest

import accel_emu as ae

from measure import ON_GPU, duration, verdict

pytestmark = pytest.mark.skipif(ON_GPU, reason="these are the CPU's targets")
NAMES = ["add", "transpose", "matmul"]


@pytest.mark.parametrize(("tile", "target"), [(32, 50), (128, 2)])
@pytest.mark.parametrize("name", NAMES)
def test_beside_pallas(compare, name, tile, target):
    inputs, right = cube_kernels.operands(name)
    peer = pytest.importorskip("race_peers").launcher(name, tile, inputs, right)
    ours = cube_kernels.launcher(ae.Context(backend="cpu"), name, inputs, out := 0 * right)
    ours()
    for result in (out, peer()):
        np.testing.assert_allclose(result, right, 1e-4)
    compare("Checked kernels", f"{name}, {tile}-wide peer", ours, {"Pallas": peer}, target=target)


MEASURE = """
import re, sys, time, accel_emu as ae, cube_kernels

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

inputs, out = cube_kernels.operands(sys.argv[1], int(sys.argv[2]))
launch = cube_kernels.launcher(ae.Context(backend="cpu"), sys.argv[1], inputs, out)
launch()
open("/proc/self/clear_refs", "w").write("5")  # forgets the peak
before, times = status("VmRSS"), []
for _ in range(3):
    started = time.perf_counter()
    launch()
    times.append(time.perf_counter() - started)
print(min(times), (status("VmHWM") - before) / sum(each.nbytes for each in (*inputs, out)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", NAMES)
def test_at_ten_times_the_size(report, name):
    def measure(scale):
        command = [sys.executable, "-c", MEASURE, name, str(scale)]
        return map(float, subprocess.check_output(command, cwd=Path(__file__).parent).split())

    (short, small), (long, large) = measure(1), measure(10)
    report.notes.append(
        f"checked {name}: {duration(short)}, and {long / short:.1f} times that at ten times the "
        f"size; shadow {small:.2f} and {large:.2f} times the data, target 8 "
        f"{verdict(max(small, large) < 8)}"
    )
