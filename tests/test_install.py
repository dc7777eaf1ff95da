"""Installs into clean environments outside the checkout, which have no compiler on their PATH."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.network
ROOT = Path(__file__).parents[1]


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "env" / "bin"
        self.call(sys.executable, "-m", "venv", "env")

    def call(self, *command, **options):
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def install(self, *requirements):
        self.call(self.bin / "pip", "install", "--quiet", *requirements)

    def run(self, *command, **variables):
        bare = {"PATH": str(self.bin), "XDG_CACHE_HOME": str(self.folder), **variables}
        return self.call(*command, env=bare)


@pytest.fixture
def clean(tmp_path):
    return Environment(tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs(clean, source):
    if source == "wheel":
        clean.call(sys.executable, "-m", "build", "--wheel", "--outdir", ".", ROOT)
        clean.install(*clean.folder.glob("*.whl"))
    else:
        # A repository of its own, so that it has the files as they are now.
        skipped = shutil.ignore_patterns(".git", ".venv", ".*_cache")
        git = "git", "-C", (copy := shutil.copytree(ROOT, clean.folder / "copy", ignore=skipped))
        who = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "-A"], [*who, "commit", "-m", "All files"]):
            clean.call(*git, *command)
        clean.install(f"git+{copy.as_uri()}")
    assert "HBM -> host" in clean.run("accel-emu", "matmul")
    listing = "from accel_emu.backend.cuda import nvrtc; print(*nvrtc.kernel_files())"
    shipped = clean.run("python", "-c", listing).split()
    assert shipped == sorted(path.name for path in (ROOT / "cuda_kernels").glob("*.cu*"))
    assert [*clean.folder.glob("env/lib/*/site-packages/accel_emu/py.typed")]


def test_the_workflow_for_users(clean):
    text = (ROOT / "examples/ci/test-kernels.yml").read_text()
    install, test = (
        line.partition("- run: ")[2] for line in text.splitlines() if "- run: " in line
    )
    shutil.copytree(ROOT / "examples/ci", clean.folder / "tests")
    clean.call("sh", "-c", f". env/bin/activate; ACCEL_EMU='{ROOT}'; {install}")
    assert "1 passed" in clean.run(*test.split())


def test_the_oldest_dependencies(clean):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = *project["dependencies"], *extras["plot"], *extras["mpi"]
    oldest = [each.replace(">=", "==") for each in declared]
    clean.install(ROOT, *oldest, "mpich", "hypothesis", "pytest", "pytest-xdist")
    names = ["cli", "docs", "examples", "host_arrays", "large_moves", "llama", "plots", "stress"]
    options = ["-n", "2", "-m", "not network and not slow", "-p", "no:cacheprovider"]
    files = [ROOT / f"tests/test_{name}.py" for name in names]
    assert " passed" in clean.run("pytest", *options, *files, ACCEL_EMU_TEST_BACKENDS="cpu")
