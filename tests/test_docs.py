import re
import runpy
from pathlib import Path

import pytest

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
    runpy.run_path(str(script))
