"""A changed model goes back under the names that its deployed prototxt and scripts use."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torchcaffe
from torchcaffe.converters import to_caffe
from torchcaffe.formats import read_definition

from ..support.nets import conv, define, fc, inputs, layer, shape, write
from ..support.recording import relative_error
from ..support.reference import needs_caffe, record_all, require_recorded
from ..support.torch_models import Calls

pytestmark = pytest.mark.slow

NET = (
    inputs(x=(2, 1, 5, 5)),
    conv("x", "features", name="class"),
    layer("ReLU", "features", "features", name="relu1"),
    layer("Flatten", "features", "flat"),
    fc("flat", "hidden", 6, name="fc.1"),
    layer("ReLU", "hidden", "hidden", name="relu2"),
    layer("Dropout", "hidden", "hidden", name="drop"),
    fc("hidden", "score", 3),
)
X = torch.linspace(-1, 1, 50).view(2, 1, 5, 5)


def wiring(definition):
    return [(n.name, n.type, n.bottom[:], n.top[:]) for n in definition.message.layer]


def written(model, folder):
    to_caffe(model, X, folder / "new", folder / "w")
    return wiring(read_definition(folder / "new"))


@needs_caffe
def test_a_tuned_model_runs_under_its_old_prototxt(tmp_path):
    old = write(tmp_path, *NET)
    model = torchcaffe.load(old)
    model.score = nn.Sequential(nn.Identity(), nn.Linear(6, 3))
    model.fc_1 = nn.Linear(18, 6)
    model.relu1 = model.relu2 = nn.ReLU()
    prune.l1_unstructured(getattr(model, "class"), "weight", 0.5)
    model(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    keys = list(model.state_dict())

    assert written(model, tmp_path) == wiring(define(*NET))
    assert list(model.state_dict()) == keys
    np.savez(tmp_path / "in.npz", x=X.numpy())
    job = {"prototxt": old, "weights": tmp_path / "w", "inputs": tmp_path / "in.npz"}
    (recording,) = record_all(tmp_path, [job])
    assert relative_error(model(X), np.load(require_recorded(recording))["data/score"]) <= 1e-4


def test_a_blob_keeps_its_last_value_where_layers_cannot_stay_in_place(tmp_path):
    model = torchcaffe.load(define(*NET))
    model.relu2 = nn.SiLU()
    seen = []
    with model.drop.register_forward_hook(lambda _, bottoms, top: seen.append(top)):
        model(X)
    written(nn.Sequential(model, nn.Softmax(1)), tmp_path)
    hidden = torchcaffe.load(tmp_path / "new", tmp_path / "w", outputs="hidden")
    torch.testing.assert_close(hidden(X), seen[0])


@pytest.mark.parametrize("first", ["data", "flat"])
def test_a_layer_in_place_spares_what_the_outer_module_reads(first, tmp_path):
    layers = [layer("Flatten", "data", "flat")] * (first == "flat")
    inner = torchcaffe.load(
        define(inputs(data=X.shape), *layers, layer("ReLU", first, first, name="relu"))
    )
    written(Calls(lambda m, x: m.inner(x).flatten(1) + (2 * x).flatten(1), inner=inner), tmp_path)
    (got,) = torchcaffe.Net(tmp_path / "new", tmp_path / "w").forward(data=X).values()
    torch.testing.assert_close(got, (X.relu() + 2 * X).flatten(1))


def test_stock_modules_give_weights_as_the_old_layers_store_them(tmp_path):
    parts = (
        inputs(x=X.shape),
        layer("BatchNorm", "x", "a", name="norm"),
        layer("Scale", "a", "a", "scale_param { bias_term: true }", "gain"),
        layer("InnerProduct", "a", "y", "inner_product_param { num_output: 25 transpose: true }"),
    )
    model = torchcaffe.load(define(*parts))
    model.norm, model.gain = nn.BatchNorm2d(1), nn.Identity()
    model.y = nn.Sequential(nn.Flatten(), nn.Linear(25, 25))
    nn.init.constant_(model.norm.weight, 3)
    written(model, tmp_path)
    torch.testing.assert_close(torchcaffe.load(define(*parts), tmp_path / "w")(X), model.eval()(X))


def test_a_parameter_layer_keeps_its_name_and_values(tmp_path):
    gain = layer("Parameter", "", "g", f"parameter_param {{ {shape(())} }}", "gain")
    parts = inputs(x=X.shape), gain, layer("Scale", "x g", "a"), layer("TanH", "a", "y")
    model = torchcaffe.load(define(*parts))
    nn.init.constant_(model.gain.weight, 3)
    model.y = nn.Tanh()
    assert written(model, tmp_path) == wiring(define(*parts))
    torch.testing.assert_close(torchcaffe.load(define(*parts), tmp_path / "w")(X), (3 * X).tanh())
