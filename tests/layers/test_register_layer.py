import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import Filler, Layer, Param, register_layer
from torchcaffe.layers import registry

from ..runtime.support import graph_counts
from ..support.nets import FORCE, define, fc, inputs, layer, write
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


@pytest.mark.slow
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


def through_net(definition):
    net = torchcaffe.Net(definition)
    net.forward()
    net.backward()


def through_module(definition):
    torchcaffe.load(definition)(torch.ones(2, requires_grad=True)).sum().backward()


class Liar(Layer):
    def forward(self, ctx, x):
        return x.sum()


class Twins(Layer):
    def forward(self, ctx, x):
        return x, x


class Forgetful(Layer):
    def forward(self, ctx, x):
        return x * x

    def backward(self, ctx, g):
        return 2 * g * ctx.inputs[0]


class ForgetfulOfTops(Forgetful):
    def backward(self, ctx, g):
        (y,) = ctx.tops
        return g * y


class WrongDiff(Forgetful):
    def backward(self, ctx, g):
        return g.sum()


class ViewAndNew(Forgetful):
    def __init__(self, spec):
        self.shares_data = self.makes_new_top = True


@pytest.mark.parametrize("run", [through_net, through_module])
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Liar, r"reshape gave \(2\), but its forward \(\)"),
        (Twins, r"reshape gave \(2\), but its forward \(2\) and \(2\)"),
        (Forgetful, "reads_inputs = True"),
        (ForgetfulOfTops, "reads_tops = True"),
        (WrongDiff, r"backward gave \(\) for an input of shape \(2\)"),
        (ViewAndNew, "shares_data and makes_new_top contradict"),
    ],
)
def test_a_layer_that_breaks_the_contract_is_named(kind, message, run):
    register_layer("Mine")(kind)
    with pytest.raises(torchcaffe.CaffeError, match=f"layer 'y' .Mine.: .*{message}"):
        run(define(FORCE, inputs(x=(2,)), layer("Mine")))


def test_a_second_name_renames_nothing():
    relu = torchcaffe.layer_types()["ReLU"]
    register_layer("Rectifier")(relu)
    model = torchcaffe.load(define(inputs(x=(2,)), layer("ReLU"), layer("Rectifier", "y", "z")))
    assert (relu.type, str(model.y), str(model.z)) == ("ReLU", "ReLU()", "Rectifier()")
    assert model(torch.tensor([-1.0, 2])).tolist() == [0, 2]


def test_a_subclass_inherits_no_promise_about_other_arithmetic():
    @register_layer("Shifted")
    class Shifted(torchcaffe.layer_types()["ReLU"]):
        def forward(self, ctx, x):
            return super().forward(ctx, x) + 1

    model = torchcaffe.load(define(inputs(x=(1, 2)), fc("x", "a"), layer("Shifted", "a")))
    x = torch.randn(9, 2)
    with torch.no_grad():
        want = torch.nn.functional.linear(x, model.a.weight, model.a.bias).relu() + 1
        torch.testing.assert_close([model(x), torchcaffe.optimize(model)(x)], [want, want])


def test_settings_may_have_the_names_of_optional_methods():
    @register_layer("Mine")
    class Mine(Layer):
        def __init__(self, spec):
            self.kernel, self.affine = 3, True

        def forward(self, ctx, x):
            return x * self.kernel

    model = torchcaffe.load(define(inputs(x=(2,)), layer("Mine")))
    assert torchcaffe.optimize(model)(torch.ones(2)).tolist() == [3, 3]
    assert str(model.y) == "Mine(kernel=3, affine=True)"


class Doubling(Layer):
    def forward(self, ctx, x):
        return 2 * x + 1

    def affine(self, training):
        return torch.tensor(2.0), torch.tensor(1.0)


class ByNumpy(Layer):
    def forward(self, ctx, x):
        return torch.from_numpy(np.frombuffer((2 * x + 1).numpy().tobytes(), "f").copy()).view_as(x)


def test_it_is_folded_like_ours():
    register_layer("Mine")(Doubling)
    parts = [inputs(x=(1, 2)), fc("x", "a"), layer("Mine", "a", "b"), layer("ReLU", "b")]
    model, x = torchcaffe.load(define(*parts)), torch.randn(9, 2)
    fast = torchcaffe.optimize(model)
    assert [str(step) for step in fast.steps] == ["InnerProduct + Mine + ReLU()"]
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.slow
def test_it_compiles_like_ours_or_says_why_not(compiler):
    register_layer("Mine")(ByNumpy)
    parts = [inputs(x=(2,)), GAIN, layer("TanH", "y", "t"), layer("Mine", "t", "z")]
    fast, x = torchcaffe.optimize(torchcaffe.load(define(*parts)), compile=True), torch.randn(2)
    with pytest.warns(torchcaffe.CaffeWarning, match="'z'.* runs uncompiled"):
        torch.testing.assert_close(fast(x), 2 * (6 * x).tanh() + 1)
    assert graph_counts(fast) == [1, 1, 0]


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: register_layer("ReLU")(Gain), "replace=True"),
        (lambda: register_layer("New")(object), "subclass"),
        (lambda: register_layer(Gain), "name"),
        (
            lambda: register_layer("New")(type("A", (Layer,), {"shares_diff": "from reshape"})),
            "needs",
        ),
        (lambda: register_layer("New", blocks={"relu_param": {}})(Gain), "already a field"),
        (lambda: register_layer("New", blocks={"new_param": {"a": None}})(Gain), "default"),
    ],
)
def test_bad_registrations(register, message):
    with pytest.raises(torchcaffe.UsageError, match=message):
        register()
