import re
import subprocess
import sys

import pytest

from .support.reference import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_layer_table_is_current():
    table = subprocess.check_output(
        [sys.executable, ROOT / "scripts/layer-table"], encoding="utf-8"
    )
    assert table == (ROOT / "docs/layers.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path):
    """A page's snippets run in order, beside the example model."""
    for file in (ROOT / "examples/fashion_mnist").glob("net.*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    command = [sys.executable, "-c", "\n".join(snippets)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
