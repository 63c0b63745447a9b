"""`hed_crop` aligns through any layer that says where its top lies."""

import pytest
import torch
import torch.nn.functional as F

import torchcaffe
from torchcaffe.layers import registry
from torchcaffe.layers.base import Placement

from ..support.nets import define, inputs, layer

X = torch.arange(12.0).reshape(1, 1, 3, 4)


class Frame(torchcaffe.Layer):
    def reshape(self, x):
        return [(*x[:2], x[2] + 2, x[3] + 4)]

    def forward(self, ctx, x):
        return F.pad(x, (2, 2, 1, 1))

    def placements(self):
        return [Placement.of_window(1, 1, pad) for pad in (1, 2)]


class Negate(torchcaffe.Layer):
    keeps_positions = True

    def forward(self, ctx, x):
        return -x


class Mirror(Negate):
    def forward(self, ctx, x):
        return x.flip(3)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    for kind in (Frame, Negate, Mirror):
        torchcaffe.register_layer(kind.__name__)(kind)


def cropped(*parts):
    net = define(inputs(x=X.shape), *parts, layer("Crop", "b x", "y"))
    return torchcaffe.load(net, fork_options="hed_crop")(X)


def test_through_a_users_layers():
    assert torch.equal(cropped(layer("Frame", "x", "a"), layer("Negate", "a", "b")), -X)


def test_through_a_forks_convolution():
    block = "convolution_param { kernel_size: 1 pad: 2 weight_filler { value: 1 } }"
    assert torch.equal(cropped(layer("ConvolutionDepthwise", "x", "b", block)), X)


def test_a_subclass_with_its_own_forward_must_promise_again():
    with pytest.raises(torchcaffe.DefinitionError, match="no whole offset"):
        cropped(layer("Frame", "x", "a"), layer("Mirror", "a", "b"))
