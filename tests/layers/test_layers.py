"""What no recording can show: master's changes, random layers, and the bugs we do not copy."""

import json

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe.core.precision import exact
from torchcaffe.kernels.convolution import Sliding, convolve_without_tf32

from ..support.nets import FORCE, conv, define, fc, inputs, layer, shape, write
from ..support.recording import CASE_NAMES, Recording, assert_close
from ..support.reference import needs_caffe, record, run_caffe_python

NAN, INF = float("nan"), float("inf")


def run(text, x, device, phase="test"):
    """The top y, and x's diff for a top diff of ones."""
    net = torchcaffe.Net(define(FORCE, inputs(x=np.shape(x)), text), phase=phase, device=device)
    y = net.forward(x=x)["y"]
    return y.cpu(), net.backward(y=torch.ones_like(y))["x"].cpu()


def test_clip(device):
    text = layer("Clip", settings="clip_param { min: -1 max: 2 }")
    y, diff = run(text, [-3, -1, 0.5, 2, 5, NAN], device)
    assert_close(y, [-1, -1, 0.5, 2, 2, -1])
    assert_close(diff, [0, 1, 1, 1, 0, 0])


def test_swish(device):
    x = np.array([-2, 0, 0.5, 3])
    gate = 1 / (1 + np.exp(-1.5 * x))
    y, diff = run(layer("Swish", settings="swish_param { beta: 1.5 }"), x, device)
    assert_close(y, x * gate)
    assert_close(diff, gate + 1.5 * x * gate * (1 - gate))


def test_relu_gives_no_negative_zero(device):
    y, _ = run(layer("ReLU"), [-1.0, 0.0], device)
    assert not y.signbit().any()


@needs_caffe
def test_values_that_are_not_finite(tmp_path):
    kinds = ["ReLU", "PReLU", "ELU", "Sigmoid", "TanH", "BNLL", "AbsVal", "Exp", "Log", "Power"]
    layers = [layer(kind, f"x{i}", kind) for i, kind in enumerate(kinds)]
    layers.append(layer("ReLU", f"x{len(kinds)}", "leaky", "relu_param { negative_slope: 0.1 }"))
    values = {f"x{i}": [[NAN, INF, -INF, 0, -100, 80]] for i in range(len(layers))}
    prototxt = write(tmp_path, FORCE, inputs(**dict.fromkeys(values, (1, 6))), *layers)
    np.savez(tmp_path / "in.npz", **values)
    path = record(tmp_path, prototxt=prototxt, inputs=tmp_path / "in.npz", backward=True)
    Recording(prototxt, path).replay_net()


def test_dropout_in_training(device):
    text = layer("Dropout", settings="dropout_param { dropout_ratio: 0.75 }")
    y, diff = run(text, np.full((100, 100), 2), device, "train")
    assert set(y.unique().tolist()) == {0, 8}
    assert abs((y == 0).float().mean() - 0.75) < 0.02
    assert_close(diff, y / 2)


def test_a_layers_own_phase_overrides_the_nets(device):
    y, _ = run(layer("Dropout", settings="phase: TRAIN"), np.ones(200), device)
    assert set(y.unique().tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("settings", "scores", "labels", "expected"),
    [
        ("", [[1, 1], [2, 1]], [1, 0], 0.5),  # a tie is wrong
        ("top_k: 2", [[1, 1, 0], [1, 1, 1]], [1, 0], 0.5),
        ("", [[NAN, 1], [0, 1]], [0, 0], 0.5),  # a NaN true score is right
        ("ignore_label: 1", [[1, 0], [1, 0]], [1, 1], 0),
    ],
)
def test_accuracy_follows_master(settings, scores, labels, expected, device):
    text = layer("Accuracy", "x t", "y", f"accuracy_param {{ {settings} }}")
    net = torchcaffe.Net(define(inputs(x=np.shape(scores), t=(2,)), text), device=device)
    assert net.forward(x=scores, t=labels)["y"].item() == expected


@pytest.mark.parametrize(
    "first", [layer("Scale"), layer("Scale", settings="scale_param { axis: 0 }")]
)
def test_scale_accumulates_at_batch_1(first, device):
    net = torchcaffe.Net(define(FORCE, inputs(x=(1, 1, 2)), first), device=device)
    for _ in range(2):
        net.forward(x=[[[1, 2]]])
        net.backward(y=[[[1, 1]]])
    assert net.params["y"][0].diff.tolist() == [6]


def test_parameter_accumulates(device):
    parameter = layer("Parameter", "", "w", f"parameter_param {{ {shape((2,))} }}")
    double = layer("Power", "w", "y", "power_param { scale: 2 } loss_weight: 1")
    net = torchcaffe.Net(define(parameter, double), device=device)
    net.forward_backward()
    net.forward_backward()
    assert net.params["w"][0].diff.tolist() == [4, 4]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("kind", "extra", "settings"),
    [
        ("Eltwise", " z", ""),
        ("Eltwise", " z", "eltwise_param { operation: MAX }"),
        ("Eltwise", " z", "eltwise_param { operation: PROD }"),
        ("Power", "", "power_param { power: 3 scale: 3 shift: 1 }"),
        ("Log", "", "log_param { shift: 2 }"),
        ("MVN", "", ""),
        ("LRN", "", ""),
        (
            "Convolution",
            "",
            "convolution_param { num_output: 3 kernel_size: 3 pad: 1 weight_filler { value: 1 } }",
        ),
    ],
)
def test_in_place_is_computed_as_if_it_were_not(kind, extra, settings, pinned, device):
    """The out-of-place form of each is checked against Caffe in the cases."""
    x, z, g = torch.rand(3, 2, 3, 4, 4)
    results = []
    for top in ("h", "y"):
        layers = layer("Power", "x", "h"), layer(kind, f"h{extra}", top, settings, name="it")
        net = torchcaffe.Net(define(FORCE, inputs(x=x.shape, z=x.shape), *layers), device=device)
        if pinned:
            net.blobs["h"].data, net.blobs["h"].diff
        y = net.forward(x=x, z=z)[top]
        diffs = net.backward({top: g})
        results.append((y, diffs["x"], diffs["z"] * bool(extra)))
    torch.testing.assert_close(*results)


def test_softmax_loss_gives_its_probabilities(device):
    text = layer("SoftmaxWithLoss", "x t", "loss p")
    net = torchcaffe.Net(define(FORCE, inputs(x=(1, 2), t=(1,)), text), device=device)
    results = net.forward(x=[[0, np.log(3)]], t=[1])
    assert net.blob_loss_weights == {"x": 0, "t": 0, "loss": 1, "p": 0}
    assert_close(results["p"], [[0.25, 0.75]])
    assert_close(net.loss, -np.log(0.75))
    assert_close(net.backward()["x"], [[0.25, -0.25]])


def test_hinge_backward_can_be_repeated(device):
    text = layer("HingeLoss", "x t", "loss")
    net = torchcaffe.Net(define(FORCE, inputs(x=(1, 3), t=(1,)), text), device=device)
    net.forward(x=[[0.5, 0, -2]], t=[0])
    assert not net.blobs["x"].diff.any()
    assert [net.backward()["x"].tolist() for _ in range(2)] == [[[-1, 1, 0]]] * 2


def test_batch_norm_on_one_axis(device):
    y, diff = run(layer("BatchNorm"), [1.0, 3.0], device, "train")
    assert_close(y, [-1, 1])
    assert_close(diff, [0, 0])


def test_infogain_reads_its_matrix_from_a_file(tmp_path, device):
    torchcaffe.formats.write_blob(tmp_path / "h", [[[[1, 2], [0, 1]]]])
    text = layer("InfogainLoss", "x t", "y", f'infogain_loss_param {{ source: "{tmp_path}/h" }}')
    net = torchcaffe.Net(define(inputs(x=(1, 2), t=(1,)), text), device=device)
    assert_close(net.forward(x=[[0, np.log(3)]], t=[0])["y"], -np.log(0.25) - 2 * np.log(0.75))


INDEXED = [
    layer("SoftmaxWithLoss", "x t"),
    layer("HingeLoss", "x t"),
    layer("MultinomialLogisticLoss", "x t"),
    layer("Accuracy", "x t"),
    layer("BatchReindex", "x t"),
    layer("Embed", "t", "y", "embed_param { input_dim: 3 num_output: 2 }"),
]


@pytest.mark.parametrize("bad", [3, -1, NAN])
@pytest.mark.parametrize("text", INDEXED)
def test_labels_out_of_range(text, bad, device):
    net = torchcaffe.Net(define(inputs(x=(3, 3), t=(3,)), text), device=device)
    values = {"x": torch.rand(3, 3), "t": [0, bad, 1]}
    if device == "cpu":
        with pytest.raises(torchcaffe.UsageError, match=rf"layer 'y'.* {bad} is out of range"):
            net.forward(values)
    else:
        assert net.forward(values)["y"].isnan().all()


@pytest.mark.slow
def test_a_compiled_loss_is_nan_for_a_label_out_of_range():
    model = torchcaffe.load(define(inputs(x=(2, 3), t=(2,)), INDEXED[0]))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert compiled(torch.zeros(2, 3), torch.tensor([0, 7])).isnan()


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
@pytest.mark.parametrize("driver", ["net", "module"])
def test_recurrent_state_carries_over(kind, driver, device):
    settings = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } }'
    definition = define(inputs(x=(4, 2, 5), cont=(4, 2)), layer(kind, "x cont", "y", settings))
    built = (torchcaffe.Net if driver == "net" else torchcaffe.load)(definition, device=device)
    call = (lambda **given: built.forward(given)["y"]) if driver == "net" else built
    x, cont = torch.randn(4, 2, 5, device=device), torch.ones(4, 2, device=device)
    cont[0] = 0
    whole = call(x=x, cont=cont)
    halves = [call(x=x[part], cont=cont[part]) for part in (slice(2), slice(2, 4))]
    torch.testing.assert_close(torch.cat(halves), whole)
    if driver == "module":
        halves[1].sum().backward()  # no gradient crosses calls
        halves[0].sum().backward()


@needs_caffe
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_recurrent_state_carries_over_as_in_caffe(kind, tmp_path):
    settings = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } }'
    prototxt = write(
        tmp_path, inputs(x=(2, 2, 4), cont=(2, 2)), layer(kind, "x cont", "y", settings)
    )
    weights, net = tmp_path / "w", torchcaffe.Net(prototxt)
    net.save(weights)
    script = f"""import caffe
net = caffe.Net({str(prototxt)!r}, caffe.TEST, weights={str(weights)!r})
net.blobs["x"].data[...], net.blobs["cont"].data[...] = 0.5, 1
print([net.forward()["y"].tolist() for _ in range(3)])"""
    model, given = (
        torchcaffe.load(prototxt, weights),
        {"x": torch.full((2, 2, 4), 0.5), "cont": torch.ones(2, 2)},
    )
    for want in json.loads(run_caffe_python("-c", script).stdout):
        assert_close(net.forward(given)["y"], want)
        assert_close(model(**given), want)


def test_dummy_data_refills_all_but_constants(device):
    fillers = 'data_filler { value: 3 } data_filler { type: "uniform" }'
    text = layer("DummyData", "", "a b", f"dummy_data_param {{ {shape((2, 2))} {fillers} }}")
    net = torchcaffe.Net(define(text), device=device)
    assert net.inputs == []
    net.blobs["a"].data[0, 0] = 7
    first, second = net.forward(), net.forward()
    assert second["a"].tolist() == [[7, 3], [3, 3]]
    assert not torch.equal(first["b"], second["b"])


def test_filter_may_keep_nothing(device):
    layers = layer("Filter", "x keep", "kept", "propagate_down: true propagate_down: false")
    text = inputs(x=(3, 2), keep=(3,)), layers, fc("kept", settings="loss_weight: 1")
    net = torchcaffe.Net(define(*text), device=device)
    assert net.forward(x=torch.ones(3, 2), keep=[0, 0, 0])["y"].shape == (0, 2)
    net.backward()
    assert net.forward(keep=[1, 0, 1])["y"].shape == (2, 2)
    net.backward()
    assert net.params["y"][1].diff.tolist() == [2, 2]


def test_a_kernel_may_overshoot_at_a_later_size():
    model = torchcaffe.load(
        define(inputs(x=(2, 1, 4, 4)), conv(settings="num_output: 1 kernel_size: 3 stride: 2"))
    )
    x = torch.randn(2, 1, 2, 7)
    padded = torch.nn.functional.pad(x, (0, 0, 0, 1))
    torch.testing.assert_close(model(x), torch.conv2d(padded, model.y.weight, stride=2))


@pytest.mark.slow
def test_the_cuda_convolution_call_is_a_convolution_and_compiles():
    call = torch.compile(convolve_without_tf32, fullgraph=True, backend="aot_eager")
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(4, 1, 3, 3)
    got = call(x, weight, None, Sliding((2, 2), (1, 1), (1, 1), 2, False))
    torch.testing.assert_close(got, torch.conv2d(x, weight, None, 2, 1, 1, 2))


def test_exact_restores_the_users_setting():
    settings = torch.backends.cudnn.conv
    before = settings.fp32_precision
    with exact(torch.device("cuda")):
        assert settings.fp32_precision == "ieee"
    assert settings.fp32_precision == before
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", CASE_NAMES)
def test_every_layer_that_computes_is_an_autograd_function(name):
    case = Recording.of_case(name)
    model, seen = case.module(), []
    for child in model.children():
        child.register_forward_hook(lambda module, _, tops: seen.append((module.layer, tops)))
    model(*case.inputs(model, requires_grad=True))
    for definition, tops in seen:
        computes = not (definition.shares_data or definition.passes_through(model.training))
        if isinstance(tops, torch.Tensor) and tops.requires_grad and computes:
            made = tops.grad_fn  # a hook gets a copy of what is not in row order
            made = made.next_functions[0][0] if made.name() == "CloneBackward0" else made
            assert made.name() == f"{definition.type}Backward"
