"""`torchcaffe convert` on a folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import torchcaffe
from torchcaffe.cli import main
from torchcaffe.converters import files

from ..support.nets import conv, fc, inputs, layer, write
from ..support.reference import MODELS, model_rows, needs_shared, skip_unless_full

DATA = inputs(x=(1, 2, 6, 6))
SMALL, WIDE, OTHER = DATA + fc(), DATA + fc(outputs=5), DATA + conv(top="c")
TRAINING = layer("Data", "", "x label") + fc() + layer("SoftmaxWithLoss", "y label", "loss")


@pytest.fixture
def convert(capsys, tmp_path, monkeypatch):
    """Converts the folder `in`, and gives the rows by their first file's path in it."""
    monkeypatch.chdir(tmp_path)

    def call(options="-o out --to pt", expect=0):
        assert main(["convert", "in", "--json", *options.split()]) == expect
        rows = json.loads(capsys.readouterr().out)
        return {Path(r["prototxt"] or r["weights"]).relative_to("in").as_posix(): r for r in rows}

    return call


def net(name, text):
    Path("in", name).parent.mkdir(parents=True, exist_ok=True)
    write(Path("in"), text, name=name)


def weights(name, text):
    """Gives the first blob, which differs from file to file."""
    Path("in", name).parent.mkdir(parents=True, exist_ok=True)
    made = torchcaffe.Net(text)
    made.save(Path("in", name))
    return made.learnable_params[0].data


def first_blob(path):
    return next(iter(torch.load(path).values()))


def test_each_net_gets_its_own_weights(convert):
    want = {}
    for name, file, text in (
        ("twins/a", "twins/a.caffemodel", SMALL),
        ("twins/b.v2", "twins/b.v2.caffemodel.h5", SMALL),
        ("alone/deploy", "alone/model_iter_10", SMALL),
        ("mixed/one", "mixed/z.caffemodel", SMALL),
        ("mixed/two", "mixed/y.caffemodel", WIDE),
        ("far/deploy", "far/snapshots/x.caffemodel", OTHER),
        ("near/deploy", "near/snapshots/x.caffemodel", OTHER),
    ):
        net(f"{name}.prototxt", text)
        want[name] = weights(file, text)
    net("alone/train_val.prototxt", TRAINING)
    net("alone/solver.prototxt", 'net: "train_val.prototxt" base_lr: 0.1')
    net("alone/labelmap.prototxt", 'item { name: "cat" label: 1 }')
    weights("twins/spare.caffemodel", SMALL)

    rows = convert()
    for name, blob in want.items():
        assert torch.equal(first_blob(f"out/{name}.pt"), blob), name
    assert [rows[f"{name}.prototxt"]["paired_by"] for name in want] == [
        *("name", "name", "folder"),
        *("layers",) * 4,
    ]
    assert {name: row["reason"] for name, row in rows.items() if row["status"] != "converted"} == {
        "alone/train_val.prototxt": "a training net, without weights of its own",
        "alone/solver.prototxt": "a solver",
        "alone/labelmap.prototxt": "it has no layers",
        "twins/spare.caffemodel": "no prototxt was paired with it",
    }


def test_a_doubtful_pair_is_not_made(convert):
    for name in ("snapshots/deploy", "rivals/a", "rivals/b", "taken/a", "taken/b", "bare/deploy"):
        net(f"{name}.prototxt", SMALL)
    for name in ("snapshots/iter_1", "snapshots/iter_2", "rivals/model", "taken/a"):
        weights(f"{name}.caffemodel", SMALL)
    rows = convert(expect=1)
    assert [path.as_posix() for path in Path("out").rglob("*.pt")] == ["out/taken/a.pt"]
    for name, reason in {
        "snapshots/deploy": "'iter_1.caffemodel', 'iter_2.caffemodel' all fit",
        "rivals/a": "also 'b.prototxt'",
        "rivals/b": "also 'a.prototxt'",
        "taken/b": "no weights",
        "bare/deploy": "no weights",
    }.items():
        assert reason in rows[f"{name}.prototxt"]["reason"]


def test_the_order_of_layers_tells_nets_with_equal_blobs_apart(convert):
    def both(first, second):
        middle = layer(first, "c", "d", name=first) + layer(second, "d", "e", name=second)
        return OTHER + middle + fc("e")

    alexnet, caffenet = both("LRN", "TanH"), both("TanH", "LRN")
    for name, text in (("both/alex", alexnet), ("both/caffe", caffenet), ("one/alex", alexnet)):
        net(f"{name}.prototxt", text)
    weights("one/model.caffemodel", caffenet)
    weights("both/1.caffemodel", caffenet)
    want = weights("both/2.caffemodel", alexnet)
    rows = convert(expect=1)
    assert torch.equal(first_blob("out/both/alex.pt"), want)
    assert "from another net" in rows["one/alex.prototxt"]["reason"]


def test_it_goes_on_past_failures_and_ends_with_a_table(run, monkeypatch):
    for name, text in zip("abcde", (SMALL + "layer {", WIDE, SMALL, SMALL, SMALL), strict=True):
        net(f"{name}.prototxt", text)
        weights(f"{name}.caffemodel", SMALL)
    Path("in/c.caffemodel").write_text("version https://git-lfs.github.com/spec/v1")
    real = files.convert

    def crash_on_d(prototxt, *args, **options):
        return 1 / 0 if prototxt.endswith("d.prototxt") else real(prototxt, *args, **options)

    monkeypatch.setattr(files, "convert", crash_on_d)
    text = run("convert in -o out --to .h5", expect=1)
    assert [path.name for path in Path("out").iterdir()] == ["e.h5"]
    for part in ("[5/5]", "never closed", "do not fit", "Git LFS", "ZeroDivisionError"):
        assert part in text
    assert "e.prototxt e.caffemodel name converted 0.0e+00" in " ".join(text.split())
    assert "1 converted, 4 failed, 0 skipped" in text


def test_what_exists_is_kept(convert):
    net("a.prototxt", SMALL)
    want = weights("a.caffemodel", SMALL)
    Path("in/out").mkdir()
    Path("in/out/a.pt").write_bytes(b"mine")
    assert convert("-o in/out --to pt")["a.prototxt"]["status"] == "skipped"
    assert Path("in/out/a.pt").read_bytes() == b"mine"
    convert("-o in/out --to pt --overwrite")
    assert torch.equal(first_blob("in/out/a.pt"), want)


def test_no_input_is_replaced_and_no_output_twice(convert):
    net("a.prototxt", SMALL)
    net("a.pt", SMALL)
    weights("a.caffemodel", SMALL)
    weights("a.h5", SMALL)
    before = {path: path.read_bytes() for path in Path("in").iterdir()}
    for kind in ("h5", "py", "caffemodel"):
        assert "inputs" in convert(f"-o in --to {kind} --overwrite", 1)["a.prototxt"]["reason"]
    assert {path: path.read_bytes() for path in Path("in").iterdir()} == before
    assert "also the output" in convert("-o out --to pt --overwrite", 1)["a.pt"]["reason"]


def test_options_and_warnings_belong_to_each_model(convert):
    net("a.prototxt", OTHER + fc("c"))
    weights("a.caffemodel", OTHER)
    assert convert(expect=1)["a.prototxt"]["output"] is None
    (warning,) = convert("-o out --to pt --no-strict")["a.prototxt"]["warnings"]
    assert "do not cover" in warning


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("in -o out", "name the format"),
        ("in -o out.pt --to pt", "go into a folder"),
        ("in in/a.caffemodel -o out --to pt", "leave out"),
        ("in/empty -o out --to pt", "no net's .prototxt"),
        ("in/a.prototxt -o a.pt --json", "need a folder"),
    ],
)
def test_a_wrong_call_writes_nothing(run, command, message):
    net("a.prototxt", SMALL)
    Path("in/empty").mkdir()
    assert message in run(f"convert {command}", expect=1)
    assert [path.name for path in Path().iterdir()] == ["in"]


@needs_shared
def test_the_public_models_pair_as_their_index_says(convert):
    skip_unless_full("all", "all")
    shutil.copytree(MODELS / "trained", "in/trained")
    rows = convert().values()
    got = {(row["prototxt"], row["weights"]) for row in rows if row["status"] == "converted"}
    trained = [row for row in model_rows() if row["kind"] == "trained"]
    assert got == {(f"in/{row['prototxt']}", f"in/{row['weights']}") for row in trained}
