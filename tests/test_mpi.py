"""Jobs of several ranks, on loopback."""

import json

import numpy as np
import pytest

import accel_emu as ae

import llama_oracle
from conftest import BACKENDS
from helpers import refused, run_on_ranks

SUITES = ["on_ranks", "test_transfers", "test_shuffles", "test_collectives", "test_matmul"]


@pytest.mark.parametrize(
    ("ranks", "tests"),
    [
        (2, "not twin"),
        (3, "not twin"),
        pytest.param(2, "twin and on_ranks", marks=pytest.mark.slow),
    ],
)
def test_the_suites_pass_on_several_ranks(ranks, tests):
    files, options = [f"tests/{name}.py" for name in SUITES], ["-qx", "-p", "no:cacheprovider"]
    chosen = ["-m", "not one_process", "-k", tests]
    variables = {"ACCEL_EMU_TEST_MPI": "1", "ACCEL_EMU_TEST_BACKENDS": BACKENDS}
    result = run_on_ranks(ranks, "-m", "pytest", *options, *chosen, *files, **variables)
    assert result.returncode == 0 and result.stdout.count(" passed") == ranks, result.stdout


SCRIPT = """\
import os, sys, accel_emu as ae
from mpi4py import MPI
ctx, is_odd = ae.Context(4, comm=MPI.COMM_WORLD), MPI.COMM_WORLD.rank == 1
x = ae.HbmTensor.new(ctx, ae.f64, chip="P", element=ae.axes(P=4, E=8)("E"))
if is_odd: {}
ctx.tdma.hbm_chip_shuffle(x, [1, 2, 3, 0])
"""


@pytest.mark.parametrize(
    ("fault", "parts"),
    [
        ("x.shard(0)", ["Rank 1 of 2 ends the job", "<string>:5: chip 0 is on another rank"]),
        ("x.peek()", ["rank 0 is at hbm_chip_shuffle", "<string>:6", "rank 1 is at peek", ":5"]),
        ("ctx.tdma.hbm_chip_shuffle(x, [3, 2, 1, 0])", ["with other tensors, patterns"]),
        ("x = x.to_hbm(ctx.tdma)", ["with other tensors"]),
        ("ae.Context(0, comm=MPI.COMM_WORLD)", ["Rank 1 of 2", "at least one chip"]),
        ("sys.exit()", ["rank 0 is at hbm_chip_shuffle", "rank 1 is at the end of its program"]),
        ("MPI.Finalize(); sys.exit()", ["rank 1 is at the end of its program"]),
    ],
)
def test_a_fault_on_one_rank_ends_the_job(fault, parts):
    result = run_on_ranks(2, "-c", SCRIPT.format(fault))
    assert result.returncode and all(part in result.stderr for part in parts), result.stderr


def test_matmul_prints_and_writes_once(tmp_path):
    np.save(path := tmp_path / "a.npy", a := np.arange(49, dtype="i1").reshape(7, 7))
    result = run_on_ranks(
        3, "-m", "accel_emu", "matmul", path, path, "--mpi", "-o", tmp_path / "c.npy"
    )
    assert result.stdout.count("4, on 3 ranks") == 1
    assert np.load(tmp_path / "c.npy").tolist() == (a.astype(int) @ a).tolist()
    result = run_on_ranks(3, "-m", "accel_emu", "matmul", "--mpi", "--chips", "2")
    assert result.returncode and "3 ranks share 2" in result.stderr


KILLED = """\
import os, time, numpy as np
from mpi4py import MPI
from accel_emu.cli.main import main
def save(file, array):
    file.write(b"a part"), file.flush()
    os.kill(processes[1], 9)
    time.sleep(60)
np.save, processes = save, MPI.COMM_WORLD.allgather(os.getpid())
main()
"""


def test_a_killed_rank_leaves_no_file(tmp_path):
    result = run_on_ranks(2, "-c", KILLED, "matmul", "--mpi", "-o", tmp_path / "c.npy")
    assert result.returncode and "Killed" in result.stdout + result.stderr
    assert not [*tmp_path.iterdir()]


def test_generate_samples_alike_on_every_rank(tmp_path):
    llama_oracle.save(tmp_path, num_hidden_layers=1)
    options = ["--prompt", "abc", "--chips", "2", "--max-new-tokens", "6", "--temperature", "5"]
    result = run_on_ranks(2, "-m", "accel_emu", "generate", tmp_path, *options, "--json", "--mpi")
    assert json.loads(result.stdout)["token_ids"] and result.stderr.count("Loading") == 1


def test_one_process_has_every_chip(ctx):
    assert ctx.local_chips == range(4)
    with refused(ae.ArgumentError, "such as MPI.COMM_WORLD"):
        ae.Context(comm="world")
