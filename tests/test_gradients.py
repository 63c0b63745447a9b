"""float64 gradient checks, wherever Caffe's backward is the true derivative."""

import pytest
import torch

import torchcaffe

from .support.nets import define, inputs, layer
from .support.recording import CASE_NAMES, Recording, as_dict

NOT_THE_DERIVATIVE = {
    "inplace/bnll": "reads its own result",
    "inplace/mvn_then_relu": "reads an overwritten top",
    "inplace/relu_slope_below_zero": "reads its own result",
    "inplace/tanh_then_bias": "reads an overwritten top",
    "inplace/through_reshape": "one reader's gradient skips the in-place layer",
    "loss/contrastive": "divides by d + 1e-4",
    "loss/softmax_clamp": "the loss is capped, and its gradient is not",
    "norm/mvn_eps": "eps is left out",
    "pooling/ave_empty_window": "the top holds NaN",
    "recurrent/lstm_expose_hidden": "no gradient through the states",
    "recurrent/lstm_unit": "a fractional cont",
}
NO_GRADIENT = {"metric/accuracy", "metric/argmax_axis", "metric/argmax_flat", "neuron/threshold"}
# Bottoms that hold labels, indices or sequence markers, by layer type.
DISCRETE = {"ContrastiveLoss": (2,), "Embed": (0,), "Filter": (-1,)}

pytestmark = pytest.mark.filterwarnings("ignore:.*last window is empty")


def check(model, values, varied, fast=False):
    """Check the gradients of the varied inputs and all parameters; if `fast`, in one direction."""
    params = dict(model.named_parameters())
    start = [values[name] for name in varied] + list(params.values())

    def run(*tensors):
        torch.manual_seed(0)  # the same Dropout mask every time
        for child in model.children():
            child._state = ()  # and the same recurrent state
        given = values | dict(zip(varied, tensors, strict=False))
        weights = dict(zip(params, tensors[len(varied) :], strict=True))
        results = torch.func.functional_call(model, weights, (), given)
        return tuple(as_dict(model, results)[name] for name in model.output_names)

    start = [tensor.detach().clone().requires_grad_() for tensor in start]
    assert any(result.requires_grad for result in run(*start))
    assert torch.autograd.gradcheck(run, start, nondet_tol=1e-12, fast_mode=fast)


@pytest.mark.parametrize("name", sorted(set(CASE_NAMES) - set(NOT_THE_DERIVATIVE) - NO_GRADIENT))
def test_cases(name, device):
    case = Recording.of_case(name)
    model = case.module(dtype=torch.float64, device=device)
    fixed = set()
    for node in torchcaffe.graph.resolve(case.prototxt, phase=case.phase).nodes:
        for index in (*node.layer.refused_bottoms, *DISCRETE.get(node.type, ())):
            fixed.add(node.bottoms[index].memory.name)
    tensors = case.inputs(model, dtype=torch.float64, device=device)
    values = dict(zip(model.input_names, tensors, strict=True))
    varied = [name for name in values if name not in fixed]
    for name in varied:  # off the kinks and ties that the cases are about
        values[name] = (
            values[name].nan_to_num(0, 1, -1) + 0.01 + 0.05 * torch.rand_like(values[name])
        )
        values[name] = values[name].abs() if "Log" in str(model) else values[name]
    check(model, values, varied)


def test_lstm_unit_with_whole_cont(device):
    definition = define(
        inputs(c=(1, 2, 3), x=(1, 2, 12), cont=(1, 2)), layer("LSTMUnit", "c x cont", "a b")
    )
    model = torchcaffe.load(definition)
    options = {"dtype": torch.float64, "device": device}
    values = {name: torch.randn(sizes, **options) for name, sizes in model.input_shapes.items()}
    check(model, values | {"cont": torch.tensor([[0, 1]], **options)}, ["c", "x"])


@pytest.mark.parametrize(
    ("kind", "settings", "phase"),
    [
        ("Clip", "clip_param { min: 0.3 max: 0.9 }", "test"),
        ("Swish", "swish_param { beta: 1.7 }", "test"),
        ("Dropout", "dropout_param { dropout_ratio: 0.4 }", "train"),
        ("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 }", "train"),
        ("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 }", "test"),
        ("Pooling", "pooling_param { pool: STOCHASTIC global_pooling: true }", "test"),
        ("Pooling", "pooling_param { pool: AVE kernel_size: 3 pad: 2 round_mode: FLOOR }", "test"),
        ("SPP", "spp_param { pool: STOCHASTIC pyramid_height: 2 }", "train"),
        ("MVN", "", "test"),
        ("LRN", "lrn_param { local_size: 3 beta: 0.6 norm_region: WITHIN_CHANNEL }", "test"),
        (
            "Deconvolution",
            'convolution_param { num_output: 2 axis: 3 weight_filler { type: "msra" } }',
            "test",
        ),
    ],
)
def test_layers_without_a_case(kind, settings, phase, device):
    definition = define(inputs(x=(2, 2, 4, 6)), layer(kind, settings=settings))
    model = torchcaffe.load(definition, phase=phase, dtype=torch.float64, device=device)
    check(model, {"x": 0.1 + torch.rand(2, 2, 4, 6, dtype=torch.float64, device=device)}, ["x"])


def test_second_derivatives_are_refused():
    model = torchcaffe.load(define(inputs(x=(2, 3)), layer("Swish")))
    x = torch.randn(2, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()
