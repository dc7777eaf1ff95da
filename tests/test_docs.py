import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import accel_emu as ae

from helpers import run_on_ranks

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page, tmp_path):
    """The blocks share their names, and make their own assertions."""
    code = "\n".join(BLOCK.findall(page.read_text()))
    assert "assert " in code
    (script := tmp_path / f"{page.stem}.py").write_text(code)  # a kernel needs its source
    if "mpi4py" in code:  # which would make this process a rank
        result = run_on_ranks(2, script)
        assert result.returncode == 0, result.stderr
    else:
        runpy.run_path(str(script))


def test_the_readmes_error_is_real():
    text = (ROOT / "README.md").read_text()
    with pytest.raises(ae.HardwareRuleError) as caught:
        exec(compile(BLOCK.search(text)[1].replace("B # 4", "B"), "job.py", "exec"), {})
    assert f"HardwareRuleError: {caught.value}" in " ".join(text.split())


def test_the_api_reference_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "ci/api_reference.py"], text=True)
    assert written == (ROOT / "docs/api.md").read_text(), "run make format"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def commands():
    """Those of every shell block. test_install.py and CI itself run pip and make."""
    blocks = (re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M) for page in PAGES)
    lines = "".join(map("".join, blocks)).replace("\\\n", "").splitlines()
    return sorted({line for line in lines if not line.startswith(("pip ", "make "))})


@pytest.mark.network
@pytest.mark.parametrize("command", commands())
def test_the_commands_run(command, tmp_path):
    from PIL import Image

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "job.py").write_text(BLOCK.search((ROOT / "docs/mpi.md").read_text())[1])
    Image.linear_gradient("L").save(tmp_path / "cat.jpg")
    path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    options = {"stdin": subprocess.DEVNULL, "env": os.environ | path, "timeout": 600}
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, **options)
