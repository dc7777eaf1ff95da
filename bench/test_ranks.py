"""Two ranks on one host, beside a bare exchange of the same bytes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from measure import duration, verdict

pytest.importorskip("mpi4py")


def job(name, nbytes):
    launcher, script = (
        Path(sys.executable).with_name("mpiexec"),
        Path(__file__).with_name("rank_jobs.py"),
    )
    command = [launcher, "-n", "2", sys.executable, script, name, str(nbytes)]
    return json.loads(subprocess.check_output(command))


def test_exchanges(report):
    times = job("speeds", 128 << 20)
    bare = times.pop("Sendrecv")
    report.notes += [f"Two ranks swap 64 MiB each way by Sendrecv in {duration(bare)}"]
    for name, seconds in times.items():
        share = f", {bare / seconds:.0%} of that speed; target 80% {verdict(bare / seconds >= 0.8)}"
        report.notes += [f"  {name}: {duration(seconds)}" + share * name.endswith("_shuffle")]


@pytest.mark.parametrize("nbytes", [512 << 20, 9 << 29])
def test_peak_memory(report, nbytes):
    """A rank has half of the tensor and half of its shuffle. The larger half is past 2 GiB."""
    extra = job("peak", nbytes) - nbytes
    report.notes += [
        f"A shuffle of {nbytes >> 20} MiB peaks {extra / 2**20:.0f} MiB over a rank's share"
    ]
