import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import Filler, Layer, Param, register_layer
from torchcaffe.layers import registry

from ..support.nets import FORCE, define, inputs, layer, write
from ..support.reference import needs_caffe, record

BLOCKS = {"gain_param": {"factor": 1.0, "note": "", "on": True, "sizes": [int]}}


class Gain(Layer):
    reads_inputs = True

    def __init__(self, spec):
        self.factor = spec.gain_param.factor * sum(spec.gain_param.sizes)

    def setup(self, x):
        return [Param("weight", (), Filler(value=2))]

    def forward(self, ctx, x, weight):
        return self.factor * weight * x

    def backward(self, ctx, g):
        x, weight = ctx.inputs
        return -g * weight, (g * x).sum()  # not the derivative, to show whose backward runs


GAIN = layer("Gain", settings="gain_param { factor: 0.5 sizes: [2, 4] }")


@pytest.fixture(autouse=True)
def gain(monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    register_layer("Gain", blocks=BLOCKS)(Gain)


def test_one_definition_serves_both_drivers():
    definition = define(FORCE, inputs(x=(2,)), GAIN)
    net = torchcaffe.Net(definition)
    assert net.forward(x=[1, 2])["y"].tolist() == [6, 12]
    assert net.backward(y=[1, 1])["x"].tolist() == [-2, -2]
    assert net.params["y"][0].diff == 3

    model, x = torchcaffe.load(definition), torch.tensor([1.0, 2.0], requires_grad=True)
    torch.compile(model, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert (x.grad.tolist(), model.y.weight.grad) == ([-2, -2], 3)
    assert "Gain(factor=3)" in str(model)


def test_its_block_is_checked_like_any_other():
    with pytest.raises(torchcaffe.UnsupportedError, match="did you mean 'factor'"):
        torchcaffe.load(define(inputs(x=(2,)), layer("Gain", settings="gain_param { facter: 1 }")))


@needs_caffe
def test_its_weights_load_in_real_caffe(tmp_path):
    torchcaffe.Net(define(inputs(x=(1, 2)), GAIN)).save(tmp_path / "w")
    scalar = layer("Scale", settings="scale_param { num_axes: 0 }")
    path = record(
        tmp_path, prototxt=write(tmp_path, inputs(x=(1, 2)), scalar), weights=tmp_path / "w"
    )
    assert np.load(path)["param/y/0"] == 2


def test_a_wrong_shape_is_caught():
    @register_layer("Liar")
    class Liar(Layer):
        def forward(self, ctx, x):
            return x.sum()

    with pytest.raises(torchcaffe.ShapeError, match=r"reshape gave \(2\), but its forward \(\)"):
        torchcaffe.Net(define(inputs(x=(2,)), layer("Liar"))).forward()


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: register_layer("ReLU")(Gain), "replace=True"),
        (lambda: register_layer("New")(object), "subclass"),
        (lambda: register_layer(Gain), "name"),
        (lambda: register_layer("New", blocks={"relu_param": {}})(Gain), "already a field"),
        (lambda: register_layer("New", blocks={"new_param": {"a": None}})(Gain), "default"),
    ],
)
def test_bad_registrations(register, message):
    with pytest.raises(torchcaffe.UsageError, match=message):
        register()
