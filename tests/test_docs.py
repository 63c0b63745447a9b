import importlib
import inspect
import multiprocessing
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import torchcaffe

from .support.reference import MODELS, ROOT, needs_shared

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = [ROOT / f"docs/tutorials/{name}.md" for name in ("classify", "fine-tune", "ship")]
PUBLIC = ["", ".converters", ".data", ".dnn", ".formats", ".solvers"]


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


@pytest.mark.parametrize(
    "page", [*PAGES, *TUTORIALS, ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    assert dead_links(page) == []


def test_a_link_to_a_missing_heading_is_found(tmp_path):
    links = "[a](#one-name-two) [b](a.md#comment) [c](a.md#one-name-two) [d](b.md)"
    (tmp_path / "a.md").write_text(f"## One `name`, two\n```sh\n# comment\n```\n{links}")
    assert dead_links(tmp_path / "a.md") == ["a.md#comment", "b.md"]


@pytest.mark.parametrize(
    "page",  # test_ssd_example.py runs those of ssd.md
    [p for p in PAGES if "```python" in p.read_text("utf-8") and p.name != "ssd.md"],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_snippets_run(page, tmp_path, monkeypatch):
    """A page's snippets run in order, beside the example model."""
    shutil.copytree(ROOT / "examples/fashion_mnist", tmp_path, dirs_exist_ok=True)
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # Each page has a process of its own, but torch is imported only once.
    has_forks = "forkserver" in multiprocessing.get_all_start_methods()
    processes = multiprocessing.get_context("forkserver" if has_forks else "spawn")
    processes.set_forkserver_preload(["torch", "torch._dynamo", "torch.export"])
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets), encoding="utf-8")
    process = processes.Process(target=runpy.run_path, args=(str(script), None, "__main__"))
    process.start()
    process.join()
    assert process.exitcode == 0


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


@needs_shared
def test_the_tutorials_run(run, tmp_path, monkeypatch, capsys):
    """On SqueezeNet's own prototxt. Its weights are too large to keep, so they are drawn."""
    cv2 = pytest.importorskip("cv2")
    runtime = pytest.importorskip("onnxruntime")
    shutil.copy(MODELS / "definitions/squeezenet-1.1/deploy.prototxt", tmp_path)
    net = torchcaffe.Net("deploy.prototxt")
    for weight, _ in net.params.values():
        torch.nn.init.kaiming_normal_(weight.data)
    net.params["conv1"][0].data /= 100
    net.save("squeezenet_v1.1.caffemodel")
    (tmp_path / "imagenet_classes.txt").write_text("".join(f"class {n}\n" for n in range(1000)))
    for name, place in (
        ("chelsea", "pictures/cat/1"),
        ("coffee", "pictures/cup/1"),
        ("chelsea", "photo"),
    ):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"{place}.jpg", cv2.imread(str(MODELS / f"images/{name}.png")))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tuned", raising=False)

    printed, scope = [], {}
    for page in TUTORIALS:
        text, scope = page.read_text(encoding="utf-8"), {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), scope)
        printed.append(capsys.readouterr().out)
        printed += map(run, re.findall(r"^torchcaffe (.+)", text, re.M))

    from_python, from_command = (re.findall(r"class \d+", text) for text in printed[:2])
    assert len(from_python) == 5 and from_python == from_command
    x = torch.randn(2, 3, 227, 227) * 50
    want = scope["model"](x)
    assert want.shape == (2, 2, 1, 1)
    torch.testing.assert_close(scope["copy"](x), want)
    (got,) = runtime.InferenceSession("tuned.onnx").run(None, {"data": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), want, rtol=1e-4, atol=1e-5)


def public_members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torchcaffe")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    members = ((name, inspect.getattr_static(kind, name)) for name in sorted(names))
    return [
        name for name, value in members if inspect.isroutine(value) or isinstance(value, property)
    ]


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_has_a_docstring_and_a_place_in_the_reference(package):
    module, missing = importlib.import_module(f"torchcaffe{package}"), []
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    assert f"::: torchcaffe{package}\n" in pages
    for name in module.__all__:
        value = getattr(module, name)
        missing += [] if value.__doc__ else [name]
        for member in public_members(value) if inspect.isclass(value) else ():
            missing += [] if inspect.getdoc(getattr(value, member)) else [f"{name}.{member}"]
    assert missing == []
