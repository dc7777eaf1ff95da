import re
import runpy
from pathlib import Path

import pytest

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
