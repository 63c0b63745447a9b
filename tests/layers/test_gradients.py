"""float64 gradient checks, wherever Caffe's backward is the true derivative."""

import pytest
import torch

import torchcaffe
from torchcaffe import CaffeWarning, UsageError

from ..support.nets import define, inputs, layer
from ..support.recording import CASE_NAMES, FALSE_IN_PLACE, Recording, as_dict
from ..support.reference import FULL

NOT_THE_DERIVATIVE = {
    "inplace/bnll": "reads its own result",
    "inplace/mvn_then_relu": "reads an overwritten top",
    "inplace/relu_slope_below_zero": "reads its own result",
    "inplace/tanh_then_bias": "reads an overwritten top",
    "inplace/through_reshape": "one reader's gradient skips the in-place layer",
    "loss/contrastive": "divides by d + 1e-4",
    "loss/softmax_clamp": "the loss is capped, and its gradient is not",
    "net/propagate_down_false": "one bottom is shielded",
    "norm/mvn_eps": "eps is left out",
    "pooling/ave_empty_window": "the top holds NaN",
    "recurrent/lstm_expose_hidden": "no gradient through the states",
    "recurrent/lstm_unit": "a fractional cont",
}
# What Caffe's gradient depends on here passes none itself, or is NaN.
NOT_SMOOTH = {"net/propagate_down_false", "pooling/ave_empty_window"}
NO_GRADIENT = {"metric/accuracy", "metric/argmax_axis", "metric/argmax_flat", "neuron/threshold"}
# Bottoms that hold labels, indices or sequence markers, by layer type.
DISCRETE = {"ContrastiveLoss": (2,), "Embed": (0,), "Filter": (-1,)}

pytestmark = pytest.mark.filterwarnings("ignore:.*last window is empty")


def as_function(model, values, varied):
    """The model as a pure function of the varied inputs and all parameters, and their values."""
    params = dict(model.named_parameters())

    def run(*tensors):
        torch.manual_seed(0)  # the same Dropout mask every time
        for child in model.children():
            child.carried = ()  # and the same recurrent state
        given = values | dict(zip(varied, tensors, strict=False))
        weights = dict(zip(params, tensors[len(varied) :], strict=True))
        # Made inside, so that torch.func lets them be updated.
        weights |= {name: tensors[0].new_zeros(()) + x for name, x in model.named_buffers()}
        results = torch.func.functional_call(model, weights, (), given)
        return tuple(as_dict(model, results)[name] for name in model.output_names)

    start = [values[name] for name in varied] + list(params.values())
    return run, [tensor.detach().clone().requires_grad_() for tensor in start]


def check(model, values, varied, fast=False):
    """Check first and second derivatives, and forward mode; if `fast`, in one direction."""
    run, start = as_function(model, values, varied)
    kept = [index for index, result in enumerate(run(*start)) if result.requires_grad]
    assert kept

    def checked(*tensors):  # torch's fast mode loses its place after a result without a gradient
        results = run(*tensors)
        return tuple(results[index] for index in kept) if fast else results

    assert torch.autograd.gradcheck(checked, start, nondet_tol=1e-12, fast_mode=fast)
    assert torch.autograd.gradcheck(
        run, start, check_backward_ad=False, check_forward_ad=True, fast_mode=True
    )
    assert check_second(run, start)


def check_second(run, start):
    def differentiable(*tensors):
        return tuple(y for y in run(*tensors) if y.requires_grad)

    return torch.autograd.gradgradcheck(differentiable, start, nondet_tol=1e-12, fast_mode=True)


def smooth_case(name, device="cpu"):
    """A case's module in float64, its inputs off kinks and ties, and those that may be varied."""
    case = Recording.of_case(name)
    model = case.module(dtype=torch.float64, device=device)
    fixed = set()
    for node in torchcaffe.graph.resolve(case.prototxt, phase=case.phase).nodes:
        for index in (*node.layer.refused_bottoms, *DISCRETE.get(node.type, ())):
            fixed.add(node.bottoms[index].memory.name)
    tensors = case.inputs(model, dtype=torch.float64, device=device)
    values = dict(zip(model.input_names, tensors, strict=True))
    varied = [name for name in values if name not in fixed]
    for name in varied:
        values[name] = (
            values[name].nan_to_num(0, 1, -1) + 0.01 + 0.05 * torch.rand_like(values[name])
        )
        values[name] = values[name].abs() if "Log" in str(model) else values[name]
    return model, values, varied


@pytest.mark.parametrize("name", sorted(set(CASE_NAMES) - set(NOT_THE_DERIVATIVE) - NO_GRADIENT))
@pytest.mark.slow
def test_cases(name, device):
    check(*smooth_case(name, device), fast=device == "cpu" and not FULL)


@pytest.mark.parametrize("name", sorted(FALSE_IN_PLACE))
def test_a_gradient_that_is_false_has_no_derivative(name):
    run, start = as_function(*smooth_case(name))
    place = f"{name}.prototxt: (layer|blob) '.*'.*: it has no"
    with pytest.warns(CaffeWarning, match="not the true derivative"):
        grads = torch.autograd.grad(sum(y.sum() for y in run(*start)), start, create_graph=True)
    with pytest.raises(UsageError, match=f"{place} second derivative"):
        torch.autograd.grad(sum(g.square().sum() for g in grads), start, allow_unused=True)
    with pytest.raises(UsageError, match=f"{place} forward-mode derivative"):
        torch.func.jvp(run, tuple(start), tuple(start))


@pytest.mark.parametrize("name", sorted(set(NOT_THE_DERIVATIVE) - FALSE_IN_PLACE - NOT_SMOOTH))
def test_second_derivatives_are_those_of_caffes_gradient(name):
    assert check_second(*as_function(*smooth_case(name)))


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
@pytest.mark.slow
def test_layers_without_a_case(kind, settings, phase, device):
    definition = define(inputs(x=(2, 2, 4, 6)), layer(kind, settings=settings))
    model = torchcaffe.load(definition, phase=phase, dtype=torch.float64, device=device)
    check(model, {"x": 0.1 + torch.rand(2, 2, 4, 6, dtype=torch.float64, device=device)}, ["x"])
