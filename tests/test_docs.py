import re
import shutil
import subprocess
import sys

import pytest

from .support.reference import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
def test_the_layer_table_is_current():
    table = subprocess.check_output(
        [sys.executable, ROOT / "scripts/layer-table"], encoding="utf-8"
    )
    assert table == (ROOT / "docs/layers.md").read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_links(page):
    dead = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(link)
    return dead


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("CHANGELOG.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert dead_links(page) == []


def test_a_link_to_a_missing_heading_is_found(tmp_path):
    links = "[a](#one-name-two) [b](a.md#comment) [c](a.md#one-name-two) [d](b.md)"
    (tmp_path / "a.md").write_text(f"## One `name`, two\n```sh\n# comment\n```\n{links}")
    assert dead_links(tmp_path / "a.md") == ["a.md#comment", "b.md"]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda page: page.name
)
@pytest.mark.slow
def test_snippets_run(page, tmp_path):
    """A page's snippets run in order, beside the example model."""
    shutil.copytree(ROOT / "examples/fashion_mnist", tmp_path, dirs_exist_ok=True)
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    command = [sys.executable, "-c", "\n".join(snippets)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_readmes_commands_run(run, tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("cv2")
    shutil.copytree(ROOT / "examples/fashion_mnist", tmp_path, dirs_exist_ok=True)
    solver = 'net: "net.prototxt" lr_policy: "fixed" max_iter: 1'
    (tmp_path / "your_solver.prototxt").write_text(solver)
    commands = re.findall(r"^torchcaffe ([^#\n]+)", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert len(commands) == 4
    for command in commands:
        assert run(command)
