"""`convert -o net.py`."""

import ast
import runpy
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchcaffe
from torchcaffe import ConversionError, UsageError, converters

from ..support.nets import conv, define, fc, inputs, layer, write
from ..support.recording import Recording, as_dict, assert_close
from ..support.reference import (
    has_declared_inputs,
    listed_shapes,
    model_files,
    model_rows,
    needs_shared,
    skip_unless_full,
)
from .test_to_torch import NAMES


def opened(path):
    scope = runpy.run_path(str(path))
    model = [value for value in scope.values() if isinstance(value, type)][-1]().eval()
    model.load_state_dict(torch.load(path.with_suffix(".pt")))
    return model


def imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def run_ruff(folder):
    pytest.importorskip("ruff")
    for command in (["check"], ["format", "--diff"]):
        words = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", folder]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_every_case_as_source_gives_caffes_blobs_and_passes_ruff(tmp_path):
    for name in NAMES:
        case, path = Recording.of_case(name), tmp_path / f"{name.replace('/', '_')}.py"
        model = case.module(outputs=list(case.arrays["data"]))
        converters.to_source(model, path, verify=False)
        assert imported_by(path) == {"torch"}
        if not model.training:
            results = as_dict(model, opened(path)(*case.inputs(model)))
            for blob, value in case.arrays["data"].items():
                assert_close(results[blob], value, f"{blob} of {name}")
    run_ruff(tmp_path)


@needs_shared
@pytest.mark.filterwarnings("ignore::torchcaffe.CaffeWarning")
@pytest.mark.parametrize(
    "row", [r for r in model_rows() if r["kind"] == "trained"], ids=lambda r: r["name"]
)
def test_every_trained_public_model_is_written(row, tmp_path, record_property):
    skip_unless_full(row["name"], "vdsr", "waifu2x-upresnet10", "hyperlpr-ssd", "ultraface-rfb320")
    shapes = None if has_declared_inputs(row) else listed_shapes(row)
    check = converters.convert(*model_files(row), tmp_path / "net.py", input_shapes=shapes)
    record_property("relative_error", check.relative)
    assert check.relative < 1e-4 and imported_by(tmp_path / "net.py") == {"torch"}
    run_ruff(tmp_path)


def test_it_reads_as_written_by_hand(tmp_path, run):
    pool = layer("Pooling", "c", "p", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }")
    slope = layer("ReLU", "c", "c", "relu_param { negative_slope: 0.1 }", "relu1")
    write(tmp_path, 'name: "my net"', inputs(data=(1, 3, 8, 8)), conv("data", "c"), slope, pool)
    torchcaffe.Net(tmp_path / "net.prototxt").save(tmp_path / "w.caffemodel")
    assert "checked" in run("convert net.prototxt w.caffemodel -o net.py")
    text = (tmp_path / "net.py").read_text()
    for line in (
        "class MyNet(nn.Module):",
        "self.c = nn.Conv2d(3, 2, kernel_size=3)",
        "self.relu1 = nn.LeakyReLU(negative_slope=0.1)",
        "self.p = nn.AvgPool2d(kernel_size=3, stride=2, ceil_mode=True)",
        "def forward(self, data: Tensor) -> Tensor:",
        "BGR from 0",
    ):
        assert line in text
    x = torch.randn(3, 3, 11, 14)
    want = torchcaffe.load("net.prototxt", "w.caffemodel")(x)
    torch.testing.assert_close(opened(tmp_path / "net.py")(x), want)


def test_names_from_the_file_stay_text(tmp_path):
    nasty = r"\"\"\"\nraise SystemExit\n\\"
    names = [nasty, "torch", "self", "1", "l", "é", "forward", "x", "a/b", "a.b", "None"]
    net = f'name: "{nasty}"' + inputs(nn=(1, 2))
    for name in names:
        wires = f'name: "{name}" bottom: "nn" top: "{name}"'
        net += f'layer {{ {wires} type: "InnerProduct" inner_product_param {{ num_output: 2 }} }}'
    model = torchcaffe.load(define(net))
    converters.to_source(model, tmp_path / "net.py")
    assert list(opened(tmp_path / "net.py")(torch.ones(1, 2))) == model.output_names


def test_changes_to_a_stock_form_are_written(tmp_path):
    plain = torchcaffe.to_torch(
        torchcaffe.load(define(inputs(x=(1, 3)), fc("x", "a"), fc("a", "y")))
    )
    plain.y = nn.Sequential(nn.GELU(), nn.Linear(2, 7, bias=False))
    converters.to_source(plain, tmp_path / "net.py")
    x = torch.randn(4, 3)
    torch.testing.assert_close(opened(tmp_path / "net.py")(x), plain(x))

    plain.y = nn.GRU(2, 2)
    with pytest.raises(ConversionError, match=r"layer 'y' \(GRU\)"):
        converters.to_source(plain, tmp_path / "other.py")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.pt", "net.py"]


def test_weights_that_the_user_did_not_name_are_not_replaced(tmp_path):
    (tmp_path / "net.pt").write_text("a week of training")
    with pytest.raises(UsageError, match="net.pt"):
        converters.to_source(torchcaffe.load(define(inputs(x=(1, 3)), fc())), tmp_path / "net.py")
    assert (tmp_path / "net.pt").read_text() == "a week of training"
