"""Python layers outside `import caffe`: who may run them, and how they work in the module."""

import copy
import sys

import numpy as np
import pytest
import torch

import caffe
import torchcaffe
from torchcaffe import converters, dnn

from ..support.nets import fc, inputs, layer, write
from ..support.pycaffe_training import KEEPERS
from ..support.reference import full_only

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


@pytest.mark.slow
@full_only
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


def test_only_a_subclass_of_layer_is_called(prototxt):
    write(prototxt.parent, inputs(x=(1, 3)), python(name="print", module="builtins"))
    with pytest.raises(torchcaffe.DefinitionError, match="subclass of caffe.Layer"):
        torchcaffe.Net(prototxt, allow_python=True)


def test_the_module_sets_them_up_on_constants_too(tmp_path):
    model = torchcaffe.load(write(tmp_path, KEEPERS), allow_python=True)
    assert [found.flat[0] for found in model.one.layer.instance.found] == [1, 2, 0, 0]
    twin = copy.deepcopy(model)
    with torch.no_grad():
        twin.one.blob0.fill_(6)
        assert (twin().tolist(), model().tolist()) == ([[3, 3]], [[0.25, 0.25]])


OWN_PROPOSAL = """
import caffe

class ProposalLayer(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(1, 5)

    def forward(self, bottom, top):
        rows = {"TRAIN": 2000, "TEST": 300}[str(self.phase)]
        top[0].data[...] = [rows, self.phase, self.phase == caffe.TEST, len(self.param_str_), 0]
"""


@pytest.fixture
def rpn(tmp_path, monkeypatch):
    """A project's package, still without a proposal layer, beside a net that names one."""
    (tmp_path / "rpn").mkdir()
    (tmp_path / "rpn/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    block = 'module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "feat_stride: 16"'
    proposal = layer("Python", "s d info", "y", f"python_param {{ {block} }}")
    write(tmp_path, inputs(s=(1, 18, 1, 1), d=(1, 36, 1, 1), info=(1, 3)), proposal)
    yield tmp_path / "rpn/proposal_layer.py"
    for name in ("rpn", "rpn.proposal_layer"):
        sys.modules.pop(name, None)


def test_a_projects_own_proposal_layer_runs_where_python_may(rpn, tmp_path):
    rpn.write_text(OWN_PROPOSAL)
    prototxt, want = tmp_path / "net.prototxt", [[300, 1, 1, 15, 0]]
    for opener in (torchcaffe.Net, torchcaffe.load):
        with pytest.warns(torchcaffe.CaffeWarning, match="proposal_layer.py instead.*allow_python"):
            opener(prototxt)
    assert "rpn" not in sys.modules
    assert caffe.Net(prototxt, caffe.TEST).forward()["y"].tolist() == want
    solver = caffe.SGDSolver(write(tmp_path, f'net: "{prototxt}"', name="solver"))
    assert solver.net.forward()["y"].tolist() == [[2000, 0, 0, 15, 0]]
    given = [torch.zeros(1, 18, 1, 1), torch.zeros(1, 36, 1, 1), torch.zeros(1, 3)]
    assert torchcaffe.load(prototxt, allow_python=True)(*given).tolist() == want


def test_without_one_the_built_in_proposal_layer_runs(rpn, tmp_path):
    net = caffe.Net(tmp_path / "net.prototxt", caffe.TEST)
    net.blobs["info"].data[...] = [20, 20, 1]  # every anchor covers so small a picture
    assert net.forward()["y"].tolist() == [[0, 0, 0, 19, 19]]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("import absent_nms", ModuleNotFoundError, "absent_nms.*built-in layer"),
        ("from . import absent", ImportError, "absent.*built-in layer"),
        ("print 'two'", SyntaxError, "print"),
    ],
)
@pytest.mark.parametrize("file", ["proposal_layer.py", "__init__.py"])
def test_a_proposal_layer_that_cannot_be_imported_is_an_error(rpn, file, code, error, message):
    rpn.write_text(OWN_PROPOSAL)
    rpn.with_name(file).write_text(code)
    with pytest.raises(error, match=message):
        caffe.Net(rpn.parents[1] / "net.prototxt", caffe.TEST)
