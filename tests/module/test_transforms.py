"""torch.func and derivatives of derivatives, on every recorded case and on whole nets."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import torchcaffe
from torchcaffe import UsageError, load
from torchcaffe.layers import registry

from ..layers.test_gradients import NO_GRADIENT, as_function, smooth_case
from ..support.nets import conv, define, fc, inputs, layer
from ..support.recording import CASE_NAMES, IGNORE_FALSE_GRADIENTS

pytestmark = pytest.mark.filterwarnings(IGNORE_FALSE_GRADIENTS, "ignore:.*last window is empty")


def stacked(rows):
    return [torch.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("name", sorted(set(CASE_NAMES) - {"shape/filter"}))
def test_vmap_is_a_loop_and_grad_is_backward(name):
    model, values, varied = smooth_case(name)
    run, start = as_function(model, values, varied or list(values))
    items = [[x.detach() * (scale if varied else 1) for x in start] for scale in (1, 1.1)]

    def total(*tensors):
        return sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in run(*tensors))

    def by_backward(item):
        leaves = [x.clone().requires_grad_() for x in item]
        return torch.autograd.grad(total(*leaves), leaves, materialize_grads=True)

    got = func.vmap(run, randomness="same")(*stacked(items))
    torch.testing.assert_close(list(got), stacked(run(*item) for item in items), equal_nan=True)
    if name not in NO_GRADIENT:
        each = func.grad(total, tuple(range(len(start))))
        got = func.vmap(each, randomness="same")(*stacked(items))
        torch.testing.assert_close(list(got), stacked(map(by_backward, items)), equal_nan=True)


def test_vmap_refuses_a_size_that_depends_on_values():
    model = load(define(inputs(x=(2, 3), keep=(2,)), layer("Filter", "x keep")))
    with pytest.raises(UsageError, match="layer 'y' .Filter.: torch.func cannot"):
        func.vmap(model)(torch.ones(2, 2, 3), torch.ones(2, 2))


def twins(training=False):
    """A net with the usual in-place layers, and the same in torch.nn."""
    model = load(
        define(
            inputs(x=(3, 2, 6, 6)),
            conv("x", "a", "num_output: 4 kernel_size: 3 pad: 1"),
            layer("BatchNorm", "a", "a", name="norm"),
            layer("Scale", "a", "a", "scale_param { bias_term: true }", "scale"),
            layer("ReLU", "a", "a", name="relu"),
            layer("Dropout", "a", "a", "dropout_param { dropout_ratio: 0 }", "drop"),
            layer("Pooling", "a", "p", "pooling_param { kernel_size: 2 stride: 2 }"),
            conv("p", "b", "num_output: 4 kernel_size: 1 stride: 2"),
            layer("TanH", "b", "b", name="tanh"),
            layer("LRN", "b", "n", "lrn_param { local_size: 3 }"),
            fc("n", "f", 3),
            layer("Softmax", "f", "y"),
        ),
        dtype=torch.float64,
    )
    stock = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 1, 2), nn.Tanh(), nn.LocalResponseNorm(3, 1), nn.Flatten()),
        *(nn.Linear(16, 3), nn.Softmax(1)),
    ).double()
    model.norm.variance_sum.fill_(1), model.norm.weight_sum.fill_(1)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        ours.data.copy_(theirs)
    return model.train(training), stock.train(training)


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x)[:, 0].sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(model.parameters()))


def maml(model, x):
    params = dict(model.named_parameters())
    grads = torch.autograd.grad(model(x)[:, 0].sum(), list(params.values()), create_graph=True)
    stepped = {name: p - 0.5 * g for (name, p), g in zip(params.items(), grads, strict=True)}
    loss = func.functional_call(model, stepped, (x.flip(3),))[:, 1].sum()
    return torch.autograd.grad(loss, list(params.values()))


def vectorized_jacobian(model, x):
    return torch.autograd.functional.jacobian(model, x, vectorize=True)


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def third(model, x):
    x = x.clone().requires_grad_()
    y = model(x)[:, 0]
    for _ in range(3):
        (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y


def along(model, x):
    return lambda t: model(x * t[0] + t[1] * x.cos())[:, 0].sum()


AT = torch.tensor([1, 0.3], dtype=torch.float64)
WITH_FUNC = {
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(along(model, x))(AT),
    "hessian": lambda model, x: func.hessian(along(model, x))(AT),
    "jacrev twice": lambda model, x: func.jacrev(func.jacrev(along(model, x)))(AT),
    "reverse over forward": lambda model, x: func.jacrev(func.jacfwd(along(model, x)))(AT),
    "backward through vmap": lambda model, x: torch.autograd.grad(
        func.vmap(model)(x[:, None])[..., 0].sum(), list(model.parameters())
    ),
    "third": third,
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("idiom", [gradient_penalty, maml, vectorized_jacobian, dual])
def test_autograd_agrees_with_stock_modules(idiom, training):
    x = torch.randn(3, 2, 6, 6, dtype=torch.float64)
    torch.testing.assert_close(*(idiom(model, x) for model in twins(training)))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", WITH_FUNC)
def test_func_agrees_with_stock_modules(name, frozen):
    x, learns = torch.randn(3, 2, 6, 6, dtype=torch.float64), not frozen or "backward" in name
    models = [model.requires_grad_(learns) for model in twins()]
    torch.testing.assert_close(*(WITH_FUNC[name](model, x) for model in models))


def test_second_derivatives_in_float32_meet_no_private_kernel(kernels):
    x, (model, stock) = torch.randn(3, 2, 6, 6), twins(training=True)
    want = [g.float() for g in gradient_penalty(stock, x.double())]
    torch.testing.assert_close(list(gradient_penalty(model.float(), x)), want)


def test_nested_forward_mode_is_refused():
    model, _ = twins()
    with pytest.raises(UsageError, match="layer 'a'.*cannot be nested"):
        func.jacfwd(func.jacfwd(along(model, torch.randn(3, 2, 6, 6).double())))(AT)


def test_statistics_that_torch_func_may_not_update_are_refused():
    model, _ = twins(training=True)
    with pytest.raises(UsageError, match="layer 'norm'.*Use eval mode"):
        func.vmap(model)(torch.randn(2, 3, 2, 6, 6).double())


def test_a_stacked_ensemble():
    models, x = [twins()[0] for _ in range(2)], torch.randn(3, 2, 6, 6).double()
    models.append(copy.deepcopy(models[0]))
    base = copy.deepcopy(models[0]).to("meta")
    state = func.stack_module_state(models)
    got = func.vmap(lambda *state: func.functional_call(base, state, (x,)))(*state)
    torch.testing.assert_close(got, torch.stack([model(x) for model in models]))


class Cube(torchcaffe.Layer):
    def forward(self, ctx, x):
        ctx.save(x * x)
        return x**3

    def backward(self, ctx, g):
        return 3 * g * ctx.saved[0]


class CubeInNumpy(Cube):
    def backward(self, ctx, g):
        return torch.from_numpy(3 * g.numpy() * ctx.saved[0].numpy())


class CubeDetached(Cube):
    def backward(self, ctx, g):
        return torch.from_numpy(3 * (g * ctx.saved[0]).numpy(force=True))


class Noisy(Cube):
    def forward(self, ctx, x):
        ctx.save(x * x * torch.rand_like(x))
        return ctx.saved[0] * x


@pytest.mark.parametrize("kind", [Cube, CubeInNumpy, CubeDetached, Noisy])
def test_a_users_layer_has_its_second_derivative_or_says_why_not(kind, monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    torchcaffe.register_layer("Mine")(kind)
    x = torch.tensor([1.0, 2, 3], requires_grad=True)
    y = load(define(inputs(x=(3,)), layer("Mine")))(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(slope, 3 * y / x)
    if kind is Cube:
        assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [6, 12, 18]
    else:
        with pytest.raises(UsageError, match="layer 'y' .Mine.: it has no second derivative"):
            (slope.sum() + F.softplus(x).sum()).backward()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="any graph break makes its jacrev zero")
@pytest.mark.parametrize("name", ["jvp", "jacrev"])
def test_a_compiled_transform_is_right(name):
    torch.compiler.reset()
    (model, stock), x = twins(), torch.randn(3, 2, 6, 6, dtype=torch.float64)
    got = torch.compile(WITH_FUNC[name], backend="aot_eager")(model, x)
    torch.testing.assert_close(got, WITH_FUNC[name](stock, x))
