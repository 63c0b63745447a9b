"""Caffe to ONNX and to .pt2."""

import dataclasses
import logging
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch
from packaging.version import Version
from torch.nn.utils import prune

import torchcaffe
from torchcaffe import CaffeWarning, ConversionError
from torchcaffe.converters import convert, to_onnx, to_pt2

from ..support.nets import conv, define, fc, inputs, layer, shape
from ..support.recording import CASE_NAMES, Recording, assert_close, relative_error
from ..support.reference import (
    FULL,
    draw_inputs,
    has_declared_inputs,
    model_files,
    model_rows,
    needs_caffe,
    needs_shared,
    record_model,
    skip_unless_full,
)

pytestmark = pytest.mark.slow

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
cv2 = pytest.importorskip("cv2")

DEFINITIONS = [
    "googlenet/deploy",
    "caffenet/deploy",
    "resnet/ResNet-50-deploy",
    "mobilenet/mobilenet_v2_deploy",
    "fcn8s/deploy",
]
MODELS = [
    row
    for row in model_rows()
    if row["name"] in DEFINITIONS
    or (row["kind"] == "trained" and row["reference"] == "caffe" and has_declared_inputs(row))
]
# The cases about one layer type each. A full run takes all.
CASES = [
    name
    for name in CASE_NAMES
    if name not in ("pooling/max_skips_nan", "eltwise/max_nan")  # ONNX's maxima may keep a NaN
    and (FULL or not name.startswith(("net/", "inplace/", "loss/")))
]

CNN = define(
    inputs(**{"in/put": (1, 3, 9, 9)}),
    conv("in/put", "relu", "num_output: 4 kernel_size: 3 stride: 2 pad: 1", "conv.1"),
    layer("ReLU", "relu", "relu", name="act"),
    layer("LRN", "relu", "norm"),
    layer("Pooling", "norm", "max", "pooling_param { kernel_size: 2 stride: 2 pad: 1 }"),
    layer(
        "Pooling", "norm", "conv2d", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"
    ),
    layer("Pooling", "norm", "mean", "pooling_param { pool: AVE kernel_size: 5 stride: 2 }"),
)


def run_onnx(path, given):
    session = onnxruntime.InferenceSession(str(path))
    feed = {value.name: np.asarray(given[value.name]) for value in session.get_inputs()}
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def run_opencv(path, given, names):
    net = cv2.dnn.readNetFromONNX(str(path))
    for name, values in given.items():
        net.setInput(np.asarray(values), name)
    return dict(zip(names, net.forward(names), strict=True))


def runners():
    return [lambda path, given, _: run_onnx(path, given), *[run_opencv] * (cv2.__version__ >= "5")]


@needs_caffe
@needs_shared
@pytest.mark.parametrize("row", MODELS, ids=lambda row: row["name"])
def test_public_models_match_caffe(row, scratch, record_property):
    large = "fcn8s/deploy", "caffenet/deploy", "resnet/ResNet-50-deploy"
    skip_unless_full(row["name"], *large, "mobilenet/mobilenet_v2_deploy")
    given = draw_inputs(row)
    recorded, weights = record_model(row, given, scratch)
    shapes = {name: values.shape for name, values in given.items()}
    model = torchcaffe.load(model_files(row)[0], weights, input_shapes=shapes)
    to_onnx(model, scratch / "net.onnx")
    assert {node.domain for node in onnx.load(scratch / "net.onnx").graph.node} == {""}
    for runner in runners():
        results = runner(scratch / "net.onnx", given, model.output_names)
        assert list(results) == model.output_names
        error = max(relative_error(y, recorded[f"data/{name}"]) for name, y in results.items())
        record_property("relative_error", error)
        assert error <= 1e-4


@pytest.mark.filterwarnings("ignore::torchcaffe.CaffeWarning")
@pytest.mark.parametrize("name", CASES)
def test_cases_match_caffe(name, tmp_path):
    if name == "pooling/ave_empty_window" and Version(version("onnxruntime")) < Version("1.24"):
        pytest.skip("this ONNX Runtime fuses the padding into a pooling that it then refuses")
    case = Recording.of_case(name)
    model = case.module()
    if model.training and "BatchNorm" in str(model):  # an export computes as in eval mode
        for child in model.children():
            child.site = dataclasses.replace(child.site, training=True)
    to_onnx(model, tmp_path / "net.onnx", zero_state=True)
    results = run_onnx(tmp_path / "net.onnx", case.arrays["in"]).values()
    for blob, values in zip(model.output_names, results, strict=True):
        assert_close(
            values, case.arrays["data"].get(blob, case.arrays["data"].get("(automatic)")), blob
        )


def test_onnx_has_bare_pooling_with_a_mask_and_in_three_axes(tmp_path):
    net = define(
        inputs(x=(1, 2, 4, 4), clip=(1, 2, 4, 4, 4)),
        layer("Pooling", "x", "y mask", "pooling_param { kernel_size: 2 stride: 2 }"),
        layer("NdPooling", "clip", "z", "pooling_param { kernel_shape { dim: [2, 2, 2] } }"),
    )
    to_onnx(torchcaffe.load(net), tmp_path / "net.onnx")
    kinds = {node.op_type for node in onnx.load(tmp_path / "net.onnx").graph.node}
    assert kinds & {"MaxPool", "IsNaN", "IsInf"} == {"MaxPool"}


def test_onnx_has_caffes_names_and_free_sizes(tmp_path):
    model = torchcaffe.load(CNN).train()
    check = to_onnx(model, tmp_path / "net.onnx", free_size=True)
    assert check.compared == "in/put (1, 3, 9, 9) and in/put (2, 3, 10, 10)"
    assert model.training
    written = onnx.load(tmp_path / "net.onnx")
    onnx.checker.check_model(written, full_check=True)
    dims = [
        dim.dim_param or dim.dim_value for dim in written.graph.input[0].type.tensor_type.shape.dim
    ]
    assert dims == ["batch", 3, "height", "width"]
    assert {node.op_type for node in written.graph.node} & {"Relu", "LeakyRelu", "IsNaN"} == {
        "Relu"
    }
    assert b"torchcaffe/" not in (tmp_path / "net.onnx").read_bytes()
    for sizes in [(3, 3, 11, 16), (1, 3, 14, 13), (2, 3, 12, 15)]:
        x = torch.randn(sizes)
        for runner in runners():
            results = runner(tmp_path / "net.onnx", {"in/put": x}, ["conv2d", "max", "mean"])
            for name, want in model(x).items():
                assert_close(results[name], want.detach().numpy(), name)


@needs_shared
@pytest.mark.parametrize("export", [to_onnx, to_pt2])
def test_free_sizes_reach_down_to_an_output_of_one(tmp_path, export):
    row = next(row for row in MODELS if row["name"] == "mtcnn-pnet")
    check = export(torchcaffe.load(*model_files(row)), tmp_path / "out", free_size=True)
    assert check.compared == "data (1, 3, 12, 12) and data (2, 3, 13, 13)"


def test_pt2_runs_with_torch_alone(tmp_path):
    model = torchcaffe.load(CNN)
    to_pt2(model, tmp_path / "net.pt2", free_size=True)
    given = [torch.randn(sizes) for sizes in [(1, 3, 9, 9), (5, 3, 12, 17)]]
    torch.save(given, tmp_path / "in.pt")
    script = """import sys, torch
sys.modules["torchcaffe"] = None
model = torch.export.load("net.pt2").module()
torch.save([model(x) for x in torch.load("in.pt")], "out.pt")"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), [model(x) for x in given])


@pytest.mark.parametrize("export", [to_onnx, to_pt2])
def test_sizes_that_cannot_be_free(tmp_path, export):
    fixed = layer("Reshape", "y", "z", f"reshape_param {{ {shape((4,))} }}")
    model = torchcaffe.load(define(inputs(x=(2, 1, 4, 4)), fc(), fixed))
    with pytest.warns(CaffeWarning, match="no other batch size"):
        assert export(model, tmp_path / "out").compared == "x (2, 1, 4, 4)"
    with pytest.raises(ConversionError, match="no other height and width"):
        export(
            torchcaffe.load(define(inputs(x=(2, 1, 4, 4)), fc())), tmp_path / "new", free_size=True
        )


def test_a_sequences_batch_is_axis_1(tmp_path):
    settings = 'recurrent_param { num_output: 2 weight_filler { type: "gaussian" } }'
    model = torchcaffe.load(
        define(inputs(x=(4, 1, 3), cont=(4, 1)), layer("LSTM", "x cont", "y", settings))
    )
    to_onnx(model, tmp_path / "net.onnx", zero_state=True)
    given = {"x": torch.randn(4, 5, 3), "cont": torch.ones(4, 5)}
    assert_close(model(**given), run_onnx(tmp_path / "net.onnx", given)["y"])


@pytest.mark.parametrize("export", [to_onnx, to_pt2])
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_state_between_calls_is_refused(tmp_path, export, kind):
    recurrent = layer(kind, "x cont", "y", "recurrent_param { num_output: 2 }")
    model = torchcaffe.load(define(inputs(x=(1, 1, 2), cont=(1, 1)), recurrent))
    with pytest.raises(ConversionError, match="'y'.*expose_hidden.*zero_state"):
        export(model, tmp_path / "out")


def test_a_batch_that_a_reshape_would_join_stays_fixed(tmp_path):
    rows = layer("Reshape", "x", "rows", f"reshape_param {{ {shape((1, -1, 2))} }}")
    model = torchcaffe.load(define(inputs(x=(1, 4, 3)), rows, layer("TanH", "rows")))
    with pytest.warns(CaffeWarning, match="'rows' would join"):
        to_onnx(model, tmp_path / "net.onnx")
    with pytest.raises(Exception, match="invalid dimensions"):
        run_onnx(tmp_path / "net.onnx", {"x": torch.ones(2, 4, 3)})
    with pytest.warns(CaffeWarning, match="'rows' would join"):
        to_pt2(model, tmp_path / "net.pt2")
    with pytest.raises(Exception, match="to be equal to 1|Guard failed"):
        torch.export.load(tmp_path / "net.pt2").module()(torch.ones(2, 4, 3))


def test_a_pruned_model_with_names_that_torch_has_taken(tmp_path):
    names = ["x", "class", "class_", "graph", "meta"]
    model = torchcaffe.load(define(inputs(x=(2, 3)), *map(fc, names, names[1:])))
    prune.l1_unstructured(model.graph, "weight", 0.5)
    keys = list(model.state_dict())
    with torch.autocast("cpu"):  # which must not get into the file
        to_pt2(model, tmp_path / "net.pt2")
    x = torch.randn(4, 3)
    torch.testing.assert_close(torch.export.load(tmp_path / "net.pt2").module()(x), model(x))
    assert list(model.state_dict()) == keys


def test_free_sizes_log_nothing(tmp_path, caplog, monkeypatch):
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    strided = conv(settings="num_output: 1 kernel_size: 3 stride: 2 pad: 1")
    pool = layer("Pooling", "y", "z", "pooling_param { kernel_size: 3 stride: 2 }")
    model = torchcaffe.load(define(inputs(x=(1, 1, 20, 20)), strided, pool))
    to_pt2(model, tmp_path / "net.pt2", free_size=True)
    assert [record.message for record in caplog.records if record.name == logger.name] == []


def test_a_users_nan_to_num_is_kept(tmp_path):
    class Clean(torch.nn.Module):
        def forward(self, x):
            return x.nan_to_num(7)

    model = torchcaffe.load(define(inputs(x=(1, 2)), layer("ReLU")))
    model.y = Clean()
    to_onnx(model, tmp_path / "net.onnx")
    assert run_onnx(tmp_path / "net.onnx", {"x": np.float32([[np.nan, 1]])})["y"].tolist() == [
        [7, 1]
    ]


def test_a_size_frozen_into_the_export_is_caught(tmp_path):
    class ByParity(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[2] % 2 else x

    model = torchcaffe.load(define(inputs(x=(1, 1, 9, 9)), layer("ReLU")))
    model.y = ByParity()
    for export in (to_onnx, to_pt2):
        with pytest.raises(ConversionError, match=r"\(2, 1, 10, 10\)"):
            export(model, tmp_path / "out", free_size=True)
    assert list(tmp_path.iterdir()) == []


def test_an_export_asks_for_input_shapes_and_names_its_extra(tmp_path, monkeypatch):
    definition = define(layer("Data", "", "x"), fc())
    with pytest.raises(torchcaffe.DefinitionError, match="--input-shape"):
        convert(definition, None, tmp_path / "net.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(torchcaffe.UsageError, match=r"\[onnx\]"):
        convert(definition, None, tmp_path / "net.onnx", input_shapes={"x": (1, 2)})
