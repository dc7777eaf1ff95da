"""Work that nothing was tuned for, and what each interface costs before it does any.

ACCEL_EMU_BENCH_SEED repeats a survey.
"""

import os
import secrets
import subprocess
import sys

import numpy as np
import pytest

import peers
import random_moves
from measure import BACKEND, duration, seconds, verdict

SEED = int(os.environ.get("ACCEL_EMU_BENCH_SEED") or secrets.randbits(24))
MOVES = 600


def quickest(work, rounds=4):
    return min(seconds(lambda: (work(), BACKEND.synchronize())) for _ in range(rounds))


def timed(seed, nbytes):
    """A case's name, its first call's extra time, and its later ones' time and bytes."""
    case = random_moves.draw(seed, nbytes)
    first, later = quickest(case.work, 1), quickest(case.work)
    return case.name, first - later, later, case.ctx.trace[-1].nbytes


def test_large_moves(report):
    plain, rows = peers.plain_copy(np.ones(1 << 26, "u1")), []
    for seed in range(SEED, SEED + MOVES):
        name, extra, later, nbytes = timed(seed, 1 << 26)
        rows.append(
            (quickest(plain) / 2**26 * nbytes / later, extra, name)
        )  # the host's load varies
    shares, extras, _ = zip(*sorted(rows))
    report.notes += [
        f"{MOVES} moves of about 64 MiB (seed {SEED}): the median is {np.median(shares):.0%} of "
        f"a copy, and {sum(share < 0.25 for share in shares)} are under 25%. A first call adds "
        f"{duration(np.median(extras))} in the median, and {duration(max(extras))} at most.",
        *(f"  {share:4.0%}  {name}" for share, _, name in sorted(rows) if share < 0.25),
    ]


def test_small_moves(report):
    times = sorted(timed(seed, 1 << 12)[2] for seed in range(SEED, SEED + 150))
    report.notes += [
        f"Of about 4 KiB: the median takes {duration(times[75])}, the slowest {duration(times[-1])}"
    ]


def test_ten_times_the_size(report):
    def growth(seed):
        (*_, short, few), (*_, long, many) = (timed(seed, size << 20) for size in (64, 640))
        return (long / many) / (short / few)

    ratios = sorted(map(growth, range(SEED, SEED + 15)))
    report.notes += [
        f"At 640 MiB a byte takes {ratios[7]:.2f}x as long, and at worst {ratios[-1]:.2f}x"
    ]


FIRST_MOVE = """
import numpy as np, accel_emu as ae
ctx = ae.Context()
ae.HostTensor(np.zeros(8), ae.axes(E=8)("E")).to_hbm(ctx.pdma, element="E").peek()
"""


def process(*arguments, **options):
    command = [sys.executable, *arguments]
    return quickest(lambda: subprocess.run(command, check=True, capture_output=True, **options), 5)


def test_import(report):
    extra = process("-c", "import numpy, accel_emu") - process("-c", "import numpy")
    report.notes += [
        f"The import adds {duration(max(0, extra))} to NumPy's; target 0.1 s {verdict(extra < 0.1)}"
    ]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("imports NumPy and ml_dtypes", ["-c", "import numpy, ml_dtypes"]),
        ("makes one move", ["-c", FIRST_MOVE]),
        ("runs accel-emu matmul", ["-m", "accel_emu", "matmul"]),
        ("checks that move", ["-m", "accel_emu", "check", "job.py"]),
        ("profiles that move", ["-m", "accel_emu", "profile", "job.py"]),
        ("runs a test without the plugin", ["-m", "pytest", "-p", "no:accel_emu", "-k", "plain"]),
        ("runs it with the plugin", ["-m", "pytest", "-k", "plain"]),
        ("runs 100 tests that take emu", ["-m", "pytest", "-k", "takes"]),
    ],
)
def test_a_whole_process(report, tmp_path, name, arguments):
    (tmp_path / "job.py").write_text(FIRST_MOVE)
    tests = ["def test_plain(): pass", *(f"def test_takes_{n}(emu): pass" for n in range(100))]
    (tmp_path / "test_job.py").write_text("\n".join(tests))
    report.notes += [f"A process that {name}: {duration(process(*arguments, cwd=tmp_path))}"]
