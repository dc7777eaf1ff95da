"""`accel-emu check`, and the pytest plugin."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """\
import sys
import numpy as np
import accel_emu as ae
from accel_emu import cube

@cube.kernel
def kernel(x, y, step):
    x[cube.UNIT_POS * step] = 1
    y[cube.UNIT_POS] = y[cube.UNIT_POS + 1 + 63 * step]

print("given", sys.argv[1:])
ctx = ae.Context(backend="cuda", check=False)
for _ in range(3):
    kernel.launch(ctx, 1, 64, np.zeros(64), np.zeros(128), int(sys.argv[1]))
assert "fail" not in sys.argv
if "overrun" in sys.argv:
    kernel.launch(ctx, 1, 64, np.zeros(6), np.zeros(128), 1)
"""


def python(folder, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def check(tmp_path):
    (tmp_path / "my script.py").write_text(SCRIPT)
    return lambda *arguments: python(tmp_path, "accel_emu", "check", *arguments)


def test_a_clean_script_gets_its_own_arguments(check):
    done = check("my script.py", "1", "--json", "--help")
    assert (done.returncode, done.stdout) == (0, "given ['1', '--json', '--help']\nno findings\n")


def test_each_distinct_finding_is_printed_once(check):
    done = check("my script.py", "0", "overrun")
    heads = [line.split(": ")[:2] for line in done.stdout.splitlines() if "Error: " in line]
    assert heads == [
        ["RaceError", "my script.py:8"],
        ["RaceError", "my script.py:9"],
        ["OutOfBoundsError", "my script.py:8"],
    ]
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "3 findings")


def test_json(check):
    done = check("--json", "my script.py", "0", "fail")
    (first, _), failure = json.loads(done.stdout).values()
    assert (done.returncode, "given" in done.stderr, "AssertionError" in failure) == (1, True, True)
    assert first["site"] == first["earlier"]["site"] == {"file": "my script.py", "line": 8}
    assert (first["error"], first["hazard"], first["buffer"]) == ("RaceError", "race", "`x`")
    assert (first["bytes"], first["later"]["unit"]) == ({"start": 0, "stop": 8}, 1)


def test_a_script_that_fails_by_itself_or_is_missing(check):
    done = check("my script.py", "1", "fail")
    assert (done.returncode, "runpy" in done.stderr, "line 15" in done.stderr) == (2, False, True)
    done = check("missing.py")
    assert (done.returncode, "missing.py" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    )


@pytest.fixture
def check_with(tmp_path, check):
    """Runs the script, which is clean, and then some more lines."""

    def check_with(lines, *options):
        racy = "def racy(): kernel.launch(ctx, 1, 64, np.zeros(64), np.zeros(128), 0)\n"
        (tmp_path / "more.py").write_text(SCRIPT + racy + lines)
        return check(*options, "more.py", "1")

    return check_with


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.parametrize(
    "lines",
    [
        "import multiprocessing\n"
        "for _ in range(2):\n"
        "    (child := multiprocessing.get_context('fork').Process(target=racy)).start()\n"
        "    child.join()\n",
        "import os\nos.wait() if os.fork() else racy()\n",
    ],
    ids=["multiprocessing", "fork"],
)
def test_a_forked_child_hands_its_findings_back(check_with, lines):
    done = check_with(lines, "--json")
    lines = [each["site"]["line"] for each in json.loads(done.stdout)["findings"]]
    assert (done.returncode, lines) == (1, [8, 9])


def test_a_deadlock_counts_even_if_it_is_caught(check_with):
    done = check_with(
        "@cube.kernel\n"
        "def stuck(): cube.Barrier.local().wait_parity(0)\n"
        "try: stuck.launch(ctx, 1, 1)\n"
        "except ae.DeadlockError: print('caught')\n"
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 finding")
    assert "caught\nDeadlockError" in done.stdout


def test_an_interrupt_keeps_the_findings_so_far(check_with):
    done = check_with("racy()\nraise KeyboardInterrupt\n")
    assert done.returncode == 1
    assert done.stdout.endswith("2 findings; the script was interrupted\n")


def test_exit_handlers_do_not_spoil_the_json(check_with):
    done = check_with("import atexit\natexit.register(print, 'bye')\n", "--json")
    assert (json.loads(done.stdout)["findings"], done.stderr[-4:]) == ([], "bye\n")


def test_the_plugin(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import pytest\n"
        "seen = []\n"
        "def test_one(emu):\n"
        "    seen.append(emu)\n"
        "    assert (emu.chips, emu.check, emu.backend.name) == (1, True, 'cpu')\n"
        "@pytest.mark.emu(chips=4)\n"
        "def test_two(emu):\n"
        "    assert emu.chips == 4 and emu is not seen[0]\n"
        "@pytest.mark.emu(2, check=True)\n"
        "class TestBoth:\n"
        "    @pytest.mark.emu(check=False)\n"
        "    def test_three(self, emu):\n"
        "        assert (emu.chips, emu.check) == (2, False)\n"
    )
    options = "pytest", "-q", "-p", "accel_emu.pytest_plugin", "--strict-markers"
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ACCEL_EMU_BACKEND": "nonsense"}
    assert "3 passed" in python(tmp_path, *options, "--emu-backend=cpu", **variables).stdout
    assert "names no back end" in python(tmp_path, *options, **variables).stdout
    done = python(tmp_path, *options, "--emu-backend=cuda", **variables, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert done.stderr.startswith("ERROR: --emu-backend=cuda: ")
