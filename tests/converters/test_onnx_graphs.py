"""What an ONNX file looks like, and the options that change it."""

import numpy as np
import pytest
import torch
from torch import nn

import torchcaffe
from torchcaffe import CaffeWarning, UsageError
from torchcaffe.converters import to_onnx, to_pt2

from ..support.nets import conv, define, fc, inputs, layer
from ..support.recording import assert_close, relative_error
from ..support.ssd_nets import small_ssd
from .test_exports import onnx, onnxruntime, run_onnx, runners

pytestmark = pytest.mark.slow

WINDOW = "kernel_size: 3 stride: 2"
NET = define(
    inputs(data=(2, 3, 14, 14)),
    conv("data", "c1", "num_output: 4 kernel_size: 3 bias_term: false", "conv/1"),
    layer("BatchNorm", "c1", "c1", name="bn"),
    layer("Scale", "c1", "c1", "scale_param { bias_term: true }", "scale"),
    layer("ReLU", "c1", "c1", name="relu"),
    layer("LRN", "c1", "norm"),
    layer("Pooling", "norm", "pool", f"pooling_param {{ {WINDOW} }}"),
    conv("pool", "c2", "num_output: 4 kernel_size: 1"),
    layer("Eltwise", "pool c2", "sum"),
    layer("Concat", "sum pool", "both"),
    layer("Dropout", "both", "both", name="drop"),
    fc("both", "fc", 5),
    layer("Softmax", "fc", "prob"),
)
OPERATORS = [
    *("Conv", "Relu", "LRN", "MaxPool", "Conv", "Add"),
    *("Concat", "Flatten", "Gemm", "Softmax"),
]
X = torch.randn(3, 3, 14, 14, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    model = torchcaffe.load(NET).requires_grad_(False)
    for tensor in (*model.bn.buffers(), *model.scale.parameters()):
        tensor.uniform_(0.5, 1.5)
    model.fc.weight /= 20
    return model


@pytest.fixture
def file(tmp_path):
    return tmp_path / "net.onnx"


def operators(file):
    return [node.op_type for node in onnx.load(file).graph.node]


@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_each_layer_is_one_plain_operator_under_its_name(model, file, opset):
    to_onnx(model, file, opset=opset)
    written = onnx.load(file)
    onnx.checker.check_model(written, full_check=True)
    assert [entry.version for entry in written.opset_import] == [opset]
    assert operators(file) == OPERATORS
    names = [(node.name, *node.output) for node in written.graph.node]
    assert {("relu", "c1"), ("pool", "pool"), ("sum", "sum"), ("fc", "fc")} <= set(names)
    assert names[0][0] == "conv/1"
    for runner in runners():
        assert_close(runner(file, {"data": X}, ["prob"])["prob"], model(X).numpy())


def test_an_opset_out_of_range_is_refused(model, file):
    with pytest.raises(UsageError, match="from 11 to"):
        to_onnx(model, file, opset=10)


def test_a_fixed_batch(model, file):
    to_onnx(model, file, free_batch=False)
    graph = onnx.load(file).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    assert {value.type.tensor_type.shape.dim[0].dim_value for value in values} == {2}


def test_float16_halves_the_weights(model, file):
    to_onnx(model, file, float16=True)
    types = {x.data_type for x in onnx.load(file).graph.initializer if len(x.dims) > 1}
    assert types == {onnx.TensorProto.FLOAT16}
    assert 0 < relative_error(run_onnx(file, {"data": X})["prob"], model(X).numpy()) < 1e-2


def test_preprocessing_inside_takes_rgb_bytes(model, file):
    prepare = torchcaffe.transform(model, mean=[104, 117, 123], scale=0.01, resize=16, crop=14)
    pictures = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    to_onnx(model, file, preprocess=prepare)
    blob = (pictures[:, 1:15, 1:15, ::-1] - np.array([104, 117, 123])) * 0.01
    want = model(torch.tensor(blob).float().permute(0, 3, 1, 2))
    assert_close(run_onnx(file, {"data": pictures})["prob"], want.numpy())


def test_a_net_under_a_new_head_is_as_plain(file):
    features = torchcaffe.load(NET, outputs="pool")
    model = nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()
    to_onnx(model, file)
    assert operators(file) == [*OPERATORS[:4], "GlobalAveragePool", "Flatten", "Gemm"]
    (got,) = run_onnx(file, {"data": X}).values()
    assert_close(got, model(X).detach().numpy())


def test_onnx_runtime_quantises_every_convolution(model, file):
    quantization = pytest.importorskip("onnxruntime.quantization")
    batches = iter([{"data": X.numpy()}])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    to_onnx(model, file)
    small, kind = file.with_name("small.onnx"), quantization.QuantFormat.QOperator
    types = {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(file, small, Reader(), quant_format=kind, **types)
    assert [name for name in operators(small) if "Conv" in name] == ["QLinearConv"] * 2
    assert relative_error(run_onnx(small, {"data": X})["prob"], model(X).numpy()) < 0.1


@pytest.mark.filterwarnings("ignore")
def test_torchao_quantises_every_convolution(model, tmp_path):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    to_pt2(model, tmp_path / "net.pt2")
    config = x86.get_default_x86_inductor_quantization_config()
    module = torch.export.load(tmp_path / "net.pt2").module()
    prepared = pt2e.prepare_pt2e(module, x86.X86InductorQuantizer().set_global(config))
    prepared(X)
    small = pt2e.convert_pt2e(prepared)
    convolutions = [node for node in small.graph.nodes if "conv2d" in str(node.target)]
    assert ["dequantize" in str(node.args[1].target) for node in convolutions] == [True] * 2
    assert relative_error(small(X), model(X).numpy()) < 0.1


def recurrent(kind):
    fillers = 'weight_filler { type: "gaussian" } bias_filler { type: "gaussian" }'
    settings = f"recurrent_param {{ num_output: 2 {fillers} }}"
    text = inputs(x=(3, 1, 4), cont=(3, 1)) + layer(kind, "x cont", "y", settings)
    return torchcaffe.load(define(text)).requires_grad_(False)


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_sequence_has_a_free_length_and_must_start_in_the_call(kind, file):
    model, x, cont = recurrent(kind), torch.randn(7, 2, 4), torch.ones(7, 2)
    with pytest.warns(CaffeWarning, match="fails unless cont starts at 0"):
        to_onnx(model, file)
    assert kind in operators(file)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        run_onnx(file, {"x": x, "cont": cont})
    for start in (0, (4, 1)):
        cont[start] = 0
        assert_close(run_onnx(file, {"x": x, "cont": cont})["y"], model(x, cont).numpy())


def test_whole_sequences_leave_a_bare_lstm(file):
    model, x = recurrent("LSTM"), torch.randn(7, 2, 4)
    to_onnx(model, file, whole_sequences=True)
    assert operators(file) == ["LSTM", "Squeeze"]
    assert_close(run_onnx(file, {"x": x})["y"], model(x, torch.ones(7, 2)).numpy())


def test_a_detector_in_the_oldest_opset(file):
    model, x = torchcaffe.load(define(small_ssd())), torch.randn(2, 3, 24, 32)
    to_onnx(model, file, opset=11)
    (got,) = run_onnx(file, {"data": x}).values()
    assert_close(got, model(x).detach().numpy())


def test_the_command_takes_the_options(run, tmp_path):
    (tmp_path / "net.prototxt").write_text(inputs(data=(2, 3, 4, 4)) + layer("TanH", "data"))
    run("convert net.prototxt -o net.onnx --opset 12 --fixed-batch --preprocess --scale 1/255")
    assert onnx.load("net.onnx").opset_import[0].version == 12
    pictures = np.arange(96, dtype=np.uint8).reshape(2, 4, 4, 3)
    want = np.tanh(pictures[..., ::-1].transpose(0, 3, 1, 2) / 255)
    assert_close(run_onnx("net.onnx", {"data": pictures})["y"], want)
