"""What each of the scenes must do once it is unpickled. Values are real Caffe's or plain sums."""

import io
import pickle
import sys
import zipfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from torchcaffe.formats import schema
from torchcaffe.layers import registry
from torchcaffe.module.model import files_of

HERE = Path(__file__).parent
PUBLIC = {f"torchcaffe.{name}" for name in ("restore", "optimize", "Filler", "Param")}
CHECKS = {}


@pytest.fixture(scope="module")
def scenes():
    """The user's program, whose layer types are forgotten afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_types", dict(registry._types))
        patch.setattr(schema, "_custom_blocks", dict(schema._custom_blocks))
        patch.syspath_prepend(HERE)
        yield import_module("scenes")
        del sys.modules["scenes"]
    schema.text.cache_clear()


def our_names(data):
    """The globals of ours that unpickling those bytes looks up."""
    names = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    if zipfile.is_zipfile(io.BytesIO(data)):
        module = SimpleNamespace(__name__="pickle", Unpickler=Listing)
        torch.load(io.BytesIO(data), pickle_module=module, weights_only=False)
    else:
        Listing(io.BytesIO(data)).load()
    return {name for name in names if name.startswith(("torchcaffe", "caffe", "google"))}


def check(function):
    CHECKS[function.__name__] = function
    return function


def ramp(*shape, start=0):
    return torch.tensor(np.sin(np.arange(np.prod(shape)) + start)).float().view(shape)


def weight(*shape):
    return ramp(*shape, start=1)


def linear(x, outputs):
    return x @ weight(outputs, x.shape[1]).to(x).T + weight(outputs).to(x)


def channels(values):
    return values.view(1, -1, 1, 1)


def normalised(x):
    stored = channels(weight(2) + 2) / (weight(1) + 2)
    return (x - stored) / (stored + 1e-5).sqrt()


def pooled(x):
    return normalised(F.max_pool2d(x, 3, 2)) * channels(weight(2)) + channels(weight(2))


def residual(x):
    y = F.leaky_relu(normalised(F.conv2d(x, weight(2, 2, 3, 3), padding=1)), 0.25)
    y = (F.conv2d(y, weight(2, 1, 3, 3), weight(2), 1, 2, 2, 2) + x).relu()
    up = F.conv_transpose2d(pooled(y), weight(2, 2, 2, 2), weight(2), 2)
    return {"up": up, "fc": up.flatten(1) @ weight(32, 3) + weight(3), "drop": up}


@check
def checkpoint(saved):
    model, optimizer, real = saved["model"], saved["optimizer"], np.load(HERE / "0.1/expected.npz")
    assert saved["epoch"] == 3
    assert saved["layer"] is model.fc
    assert model.tied.weight is model.layer_slope.weight
    assert files_of(model) == [Path("net.prototxt")]
    assert_close(model.state_dict(), torch.load(HERE / "0.1/net.pt"), rtol=0, atol=0)
    loss = model(real["data"], real["label"])
    assert_close(loss, torch.tensor(real["loss"]))
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    loss.backward()
    for parameter in model.parameters():
        assert parameter.grad.shape == parameter.shape
        assert (optimizer.state[parameter]["momentum_buffer"] == 1).all()


@check
def edited(wrapper):
    net, x = wrapper.net, ramp(2, 3).double()
    y = (2 * linear(x, 3)).tanh() * weight(3, 3).diag() + weight(3)
    assert_close(wrapper(x), linear(y, 2))
    assert (net.training, net.a.training, net.d.training) == (True, True, False)
    assert [net.a.weight.requires_grad, net.d.weight.requires_grad] == [True, False]
    assert (net.labels, net.d.note, net.mean.tolist()) == (["cat", "dog"], "head", [1, 1, 1])
    wrapper(x).sum().backward()
    assert (net.c.weight_orig.grad != 0).tolist() == torch.eye(3).bool().tolist()
    prune.remove(net.c, "weight")
    assert_close(wrapper(x), linear(y, 2))


@check
def optimized(fast):
    for x in (ramp(1, 2, 6, 6), ramp(3, 2, 5, 5)):
        assert list(fast(x=x)) == ["up", "fc", "drop"]
        assert_close(fast(x), residual(x), rtol=1e-4, atol=1e-4)
    assert {"conv/1", "conv.2", "pool", "up", "fc"} <= set(fast.step_names)


@check
def bfloat16(fast):
    got, want = fast(ramp(1, 2, 6, 6))["up"], residual(ramp(1, 2, 6, 6))["up"]
    assert_close(got, want, rtol=0, atol=0.03 * want.abs().max().item())
    assert_close(got, got.bfloat16().float(), rtol=0, atol=0)


@check
def compiled(fast):
    assert fast.__reduce__()[0].keywords == {"compile": True, "dtype": None}
    x = ramp(1, 2, 6, 6)
    assert_close(fast.model(x), residual(x), rtol=1e-4, atol=1e-4)


@check
def optimized_edits(fast):
    x = ramp(5, 3)
    y = (-linear(linear(x, 2).tanh(), 4)).tanh().relu()
    assert_close(fast(x, torch.zeros(5)), -(y * weight(4) + 5))


@check
def optimized_hook(fast):
    assert_close(fast(ramp(2, 3)), -linear(ramp(2, 3), 2))
    assert fast.labels == ["cat", "dog"]


@check
def layers(sequence):
    assert_close(sequence(ramp(1, 2, 6, 6)), pooled(ramp(1, 2, 6, 6)))
    assert isinstance(sequence[1], nn.BatchNorm2d)


@check
def recurrent(model):
    x, h, c = ramp(1, 1, 3), torch.zeros(1, 2), torch.zeros(1, 2)
    for _ in range(2):  # one step before it was pickled
        i, f, o, g = (linear(x[0], 8) + h @ weight(8, 2).T).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    assert_close(model(x, torch.ones(1, 1))[0], h)


@check
def permissive(model):
    assert model.a.weight is model.b.weight
    assert_close(model(ramp(2, 3)), ramp(2, 3) @ weight(2, 3).T @ weight(3, 2).T)


@check
def chosen(model):
    x = ramp(2, 3).double()
    assert (model.training, model.input_shapes) == (True, {"x": (2, 3)})
    assert_close(model(x), {"ones": torch.ones(3).double(), "a": x + 1})
    assert model.float()(x.float())["ones"].dtype == torch.float32
    assert not model.state_dict()


def _forks(model, offset):
    x, stored = ramp(1, 2, 4, 4), channels(weight(2) + 2)
    padded = F.conv2d(x, weight(2, 2, 1, 1), weight(2), padding=1)
    loss = F.smooth_l1_loss(
        x, padded[..., offset : offset + 4, offset : offset + 4], reduction="sum"
    )
    assert_close(model(x), {"loss": loss, "norm": (x - stored) * stored * stored + stored})


@check
def bvlc_crop(model):
    _forks(model, 0)


@check
def hed_crop(model):
    _forks(model, 1)


@check
def users(model):
    x = ramp(1, 2, 2, 2)
    assert_close(model(x), (F.conv2d(x, weight(2, 2, 1, 1), weight(2)) + 7) * weight(2) + 5)
    assert model.b.layer.setups == [(1, 2, 2, 2)]


@check
def python(model):
    x = ramp(4, 3)
    assert_close(model(x), x * weight(1) + 2)
    model.y.blob0.data.fill_(3)
    assert_close(model(x), x * 3 + 3)


@check
def infogain(model):
    x = ramp(2, 2)
    want = -(torch.tensor([[3, 4], [1, 2]]) * x.log_softmax(1)).sum() / 2
    assert_close(model(x, torch.tensor([1, 0])), want)
