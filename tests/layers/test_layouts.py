"""Inside, blobs may be channels_last and overwritten. No user's code may notice."""

import pytest
import torch

import torchcaffe
from torchcaffe.layers import registry

from ..support.nets import FORCE, conv, define, inputs, layer

NET = [FORCE, inputs(x=(2, 3, 6, 6)), conv("x", "a"), layer("ReLU", "a", "a", name="relu")]


def test_results_hooks_and_replacements_get_rows():
    model, x, seen = torchcaffe.load(define(*NET, conv("a", "b"))), torch.randn(2, 3, 6, 6), []
    with torch.no_grad():
        want = model(x)
        assert want.is_contiguous() and model.a(x).is_contiguous()
        model.b.register_forward_pre_hook(lambda _, bottoms: seen.append(bottoms[0].view(2, -1)))
        model.a.register_forward_hook(lambda _, bottoms, top: seen.append(top))
        torch.testing.assert_close(model(x), want)
    assert seen[0].min() < 0  # the ReLU did not write into what the hook kept
    assert torch.equal(seen[1], seen[0].relu().flatten(1))


def test_global_hooks_see_every_layer():
    model, seen = torchcaffe.load(define(*NET)), []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(torch.randn(2, 3, 6, 6))
    assert seen == [model.a, model.relu, model]


def test_a_users_layer_gets_rows(monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))

    @torchcaffe.register_layer("Viewer")
    class Viewer(torchcaffe.Layer):
        def forward(self, ctx, x):
            return (x.view(-1) * 2).view(x.shape)

        def backward(self, ctx, g):
            return (g.view(-1) * 2).view(g.shape)

    definition, x = define(*NET, layer("Viewer", "a", "v"), conv("v", "b")), torch.randn(2, 3, 6, 6)
    net, model = torchcaffe.Net(definition), torchcaffe.load(definition)
    net.forward(x=x)
    net.backward(b=torch.ones(2, 2, 2, 2))
    assert torch.equal(net.blobs["v"].data, 2 * net.blobs["a"].data)
    model(x).sum().backward()
    assert model.a.weight.grad.is_contiguous()


@pytest.mark.parametrize("kind", ["ReLU", "Scale", "BatchNorm"])
def test_an_output_is_not_overwritten_by_its_reader(kind):
    definition = define(inputs(x=(2, 3, 6, 6)), conv("x", "a"), layer(kind, "a", "b"))
    model, x = torchcaffe.load(definition, outputs=["a", "b"]), torch.randn(2, 3, 6, 6)
    if kind == "Scale":
        model.b.weight.data.fill_(3)
    with torch.no_grad():
        torch.testing.assert_close(model(x)["a"], model.a(x))


def test_running_an_in_place_layer_again_leaves_other_blobs_alone():
    doubling = layer("Scale", "a", "a", "scale_param { filler { value: 2 } }", "double")
    net = torchcaffe.Net(define(*NET[1:3], doubling, layer("Dropout", "a", "b")))
    first = net.forward(x=torch.randn(2, 3, 6, 6))["b"]
    assert torch.equal(net.forward(start="double", end="double")["a"], 2 * first)
    assert torch.equal(net.blobs["b"].data, first)


@pytest.mark.parametrize("shape", [(1, 4, 6, 3), (2, 4, 1, 5), (1, 4, 5, 1), (2, 4, 3, 3)])
@pytest.mark.parametrize("x_last", [False, True])
def test_batch_norm_backward_whatever_the_strides_of_axes_of_one(shape, x_last):
    def with_odd_strides(values):
        _, channels, height, width = shape
        strides = (channels * height * width, 1, width * channels, channels)
        strides = [stride if size > 1 else 1 for size, stride in zip(shape, strides, strict=True)]
        return torch.empty_strided(shape, strides).copy_(values)

    x, g = torch.randn(shape), torch.randn(shape)
    exact = x.double().requires_grad_()
    variance, mean = torch.var_mean(exact, (0, 2, 3), correction=0, keepdim=True)
    ((exact - mean) / (variance + 1e-5).sqrt()).backward(g.double())
    x = (with_odd_strides(x) if x_last else x).requires_grad_()
    model = torchcaffe.load(define(inputs(x=shape), layer("BatchNorm")), phase="train")
    model(x).backward(with_odd_strides(g))
    torch.testing.assert_close(x.grad, exact.grad.float())
