"""A Net keeps each layer prepared. What changes between two calls must count all the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torchcaffe
from torchcaffe.layers import registry

from ..support.nets import conv, define, inputs, layer


@pytest.fixture
def net():
    """It has run once, on one window, for which the convolution has a kernel of its own."""
    parts = inputs(x=(1, 3, 3, 3)), conv(), layer("ReLU", "y", "y", name="relu")
    net = torchcaffe.Net(define(*parts))
    net.forward(x=torch.randn(1, 3, 3, 3))
    return net


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))


def expected(net, x):
    return F.conv2d(x, *(blob.data for blob in net.params["y"])).relu()


def test_a_new_input_shape(net):
    for shape in [(2, 3, 5, 4), (1, 3, 3, 3), (0, 3, 3, 3), (1, 3, 4, 4)]:
        x = torch.randn(shape)
        torch.testing.assert_close(net.forward(x=x)["y"], expected(net, x))


def test_a_reshaped_top_gets_its_shape_back(net):
    net.blobs["y"].reshape(7)
    torch.testing.assert_close(net.forward()["y"], expected(net, net.blobs["x"].data))


def test_a_reshaped_parameter_is_refused_each_time(net):
    net.params["y"][1].reshape(1, 2)
    for _ in range(2):
        with pytest.raises(torchcaffe.ShapeError, match="its bias went from shape"):
            net.forward()


def test_a_callback_that_reshapes(net):
    x = torch.randn(2, 3, 4, 4)

    def replace_input(index):
        if index == 1:
            net.blobs["x"].reshape(x.shape)
            net.blobs["x"].data = x

    net.before_forward(replace_input)
    torch.testing.assert_close(net.forward()["y"], expected(net, x))


def test_a_flop_counter_sees_the_convolution(net):
    with FlopCounterMode(display=False) as counter:
        net.forward()
    assert counter.get_total_flops() == 2 * 2 * 27


def test_a_bottom_that_was_read_is_not_overwritten(net):
    seen = []
    net.params["y"][1].data = -100.0
    net.after_forward(
        lambda i: i == 1 and seen.append(net.blobs["y"].data_memory.read((1, 2, 1, 1)))
    )
    assert not net.forward()["y"].any()
    assert (seen[0] < 0).all()


def test_a_copy_runs(net):
    x = torch.randn(1, 3, 3, 3)
    torch.testing.assert_close(copy.deepcopy(net).forward(x=x)["y"], expected(net, x))


@pytest.mark.usefixtures("own_registry")
def test_a_forward_that_disagrees_with_its_shapes_is_reported():
    @torchcaffe.register_layer("LosesARow")
    class LosesARow(torchcaffe.Layer):
        def forward(self, ctx, x):
            return x[x[:, 0] >= 0]

    net = torchcaffe.Net(define(inputs(x=(2, 3)), layer("LosesARow", name="mine")))
    net.forward(x=torch.ones(2, 3))
    with pytest.raises(torchcaffe.ShapeError, match=r"'mine'.*\(2, 3\), but its forward \(1, 3\)"):
        net.forward(x=torch.tensor([[1.0] * 3, [-1.0] * 3]))


@pytest.mark.parametrize("member", ["inputs", "tops"])
@pytest.mark.usefixtures("own_registry")
def test_a_backward_that_reads_what_it_did_not_ask_for_is_reported(member):
    @torchcaffe.register_layer("Forgets")
    class Forgets(torchcaffe.Layer):
        def forward(self, ctx, x):
            return x.exp()

        def backward(self, ctx, g):
            return g * getattr(ctx, member)[0]

    parts = "force_backward: true\n", inputs(x=(2, 3)), layer("Forgets", name="mine")
    net = torchcaffe.Net(define(*parts))
    net.forward()
    with pytest.raises(torchcaffe.UsageError, match=f"'mine'.*reads_{member} = True"):
        net.backward()
