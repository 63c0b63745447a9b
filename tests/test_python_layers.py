"""Python layers outside `import caffe`: who may run them, and how they work in the module."""

import sys

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import converters, dnn

from .support.nets import fc, inputs, layer, write

CODE = """
import caffe

class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data * bottom[0].data ** 2

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data ** 2).sum()
        if propagate_down[0]:
            bottom[0].diff[...] = 2 * self.blobs[0].data * bottom[0].data * top[0].diff

class Counter(caffe.Layer):
    def setup(self, bottom, top):
        self.calls = 0
        top[0].reshape(1, 2)

    def forward(self, bottom, top):
        self.calls += 1
        top[0].data[...] = self.calls
"""
X = torch.tensor([[1.0, -2.0, 3.0]])


def python(bottom="x", name="Gain", module="users_layers"):
    block = f'python_param {{ module: "{module}" layer: "{name}" param_str: "3" }}'
    return layer("Python", bottom, "y", block)


@pytest.fixture
def prototxt(tmp_path, monkeypatch):
    (tmp_path / "users_layers.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield write(tmp_path, inputs(x=(1, 3)), python())
    sys.modules.pop("users_layers", None)


@pytest.mark.parametrize("bottom", ["x", ""])
@pytest.mark.parametrize("opener", [torchcaffe.load, torchcaffe.Net, dnn.readNetFromCaffe])
def test_they_are_refused_unless_allowed(prototxt, opener, bottom):
    write(prototxt.parent, inputs(x=(1, 3)), python(bottom))
    with pytest.raises(torchcaffe.CaffeError, match="'y'.*'users_layers'.*allow_python=True"):
        opener(prototxt)
    assert "users_layers" not in sys.modules


def test_commands_import_them_only_when_allowed(prototxt, run):
    torchcaffe.Net(prototxt, allow_python=True).save("net.caffemodel")
    del sys.modules["users_layers"]
    np.save("x.npy", X.numpy())
    predict = "predict net.prototxt net.caffemodel x.npy -o y.npy"
    convert = "convert net.prototxt net.caffemodel -o net.pt"
    for command in (predict, convert, "inspect net.prototxt"):
        assert "--allow-python" in run(command, expect=1)
    run("draw net.prototxt -o net.dot")
    assert "users_layers" not in sys.modules
    run(f"{predict} --allow-python")
    run(f"{convert} --allow-python")
    assert np.load("y.npy").tolist() == [[3, 12, 27]]
    assert torch.load("net.pt")["y.blob0"].tolist() == [3]


def test_the_module_runs_both_passes_at_any_size(prototxt, device):
    model = torchcaffe.load(prototxt, allow_python=True, device=device)
    x = torch.cat([X, 2 * X]).to(device).requires_grad_()
    y = model(x)
    y.sum().backward()
    assert torch.equal(y, 3 * x**2)
    assert torch.equal(x.grad, 6 * x)
    assert model.y.blob0.grad.tolist() == [70]


def test_stored_parameters_reach_every_way_in(prototxt):
    write(prototxt.parent, inputs(x=(1, 3)), python(), fc("y", "z"))
    net, weights = torchcaffe.Net(prototxt, allow_python=True), prototxt.with_name("w.caffemodel")
    net.params["y"][0].data = 5
    net.save(weights)
    want = (5 * X**2) @ net.params["z"][0].data.T + net.params["z"][1].data
    torch.testing.assert_close(torchcaffe.load(prototxt, weights, allow_python=True)(X), want)
    net = dnn.readNetFromCaffe(prototxt, weights, allow_python=True)
    net.setInput(X.numpy())
    torch.testing.assert_close(torch.from_numpy(net.forward()), want)


def test_a_data_layer_feeds_the_module_or_gives_way_to_inputs(prototxt):
    write(prototxt.parent, python("", "Counter"))
    assert torchcaffe.load(prototxt, input_shapes={"y": (1, 2)}).input_names == ["y"]
    assert "users_layers" not in sys.modules
    model = torchcaffe.load(prototxt, allow_python=True)
    assert [model().tolist() for _ in range(2)] == [[[1, 1]], [[2, 2]]]


def test_backward_after_a_later_forward_is_refused(prototxt):
    model = torchcaffe.load(prototxt, allow_python=True)
    first, _ = model(X), model(X)
    with pytest.raises(torchcaffe.UsageError, match="latest forward"):
        first.sum().backward()


def test_they_compile_but_do_not_export(prototxt):
    model = torchcaffe.load(prototxt, allow_python=True)
    with torch.no_grad():
        assert torch.compile(model, backend="eager")(X).tolist() == [[3, 12, 27]]
    with pytest.raises(torchcaffe.ConversionError, match="cannot be exported"):
        converters.to_pt2(model, prototxt.with_name("net.pt2"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"module": "absent"}, "no module 'absent'.*PYTHONPATH"), ({"name": "Gainn"}, "mean 'Gain'")],
)
def test_a_missing_module_or_class_is_named(prototxt, settings, message):
    write(prototxt.parent, inputs(x=(1, 3)), python(**settings))
    with pytest.raises(torchcaffe.DefinitionError, match=message):
        torchcaffe.load(prototxt, allow_python=True)
