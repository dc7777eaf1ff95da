"""The main job, from host to host."""

import subprocess
import sys

import numpy as np
import pytest

import accel_emu as ae

import peers
from measure import ON_GPU, verdict

# The first is the target's. The others show how shapes that nothing was tuned for behave.
SIZES = [(2048, 2048, 2048), (2039, 2053, 2063), (1536, 1536, 576), (1000, 700, 20000)]


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_matmul(compare, m, n, k):
    ctx, rng = ae.Context(chips=4), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, "f4").astype(ae.bf16) for shape in ((m, k), (k, n)))
    wide = [peers.xp.asarray(x.astype("f4")) for x in (a, b)]
    np.testing.assert_allclose(
        ae.workloads.matmul(ctx, a, b), a.astype("f4") @ b.astype("f4"), atol=0.02
    )
    compare(
        "workloads.matmul, bf16, 4 chips",
        f"{m} x {n} x {k}",
        lambda: ae.workloads.matmul(ctx, a, b),
        {f"{peers.NAME} f32": lambda: wide[0] @ wide[1]},
        target=0.5 if (m, n, k) == SIZES[0] and not ON_GPU else None,
    )


PEAK = """
import re, numpy as np, accel_emu as ae
def resident(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
ctx, n = ae.Context(chips=4, backend="cpu"), {n}
before = resident("VmRSS")
a, b = np.full((n, n), 1, ae.bf16), np.full((n, n), 2, ae.bf16)
assert ae.workloads.matmul(ctx, a, b)[-1, -1] == 2 * n
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(ON_GPU or sys.platform != "linux", reason="reads host memory from /proc")
def test_peak_memory(report):
    """Resident memory above the idle interpreter's, the operands themselves included."""
    small, large = (
        int(subprocess.check_output([sys.executable, "-c", PEAK.format(n=n)])) for n in (2048, 6476)
    )
    ratio = small / (8 * 2048**2)
    report.notes += [
        f"matmul 2048^3 peaks at {small / 2**20:.0f} MiB, {ratio:.2f}x its operands and result; "
        f"target 4x {verdict(ratio <= 4)}",
        f"Ten times the data takes {large / small:.1f}x the memory; "
        f"target 10x {verdict(large <= 10 * small)}",
    ]
