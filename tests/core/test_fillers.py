"""Caffe draws from another generator, so these test distributions."""

import math

import pytest
import torch

import torchcaffe
from torchcaffe import Filler

from ..support.nets import define, inputs, layer
from ..support.recording import assert_close

SHAPE = (200, 50, 3, 2)
FANS = {"FAN_IN": 300, "FAN_OUT": 1200, "AVERAGE": 750}


def filled(sizes=SHAPE, device="cpu", **settings):
    return Filler(**settings).fill(torch.empty(sizes, device=device)).cpu()


def test_constant_uniform_and_gaussian(device):
    assert filled(device=device, value=2.5).unique().tolist() == [2.5]
    uniform = filled(device=device, type="uniform", min=-1, max=3)
    assert (uniform.min(), uniform.max(), uniform.mean()) == pytest.approx((-1, 3, 1), abs=0.03)
    gaussian = filled(device=device, type="gaussian", mean=2, std=0.5)
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((2, 0.5), abs=0.01)


def test_sparse_keeps_a_share_of_axis_0():
    assert (filled(type="gaussian", sparse=50) != 0).float().mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("norm", FANS)
def test_xavier_and_msra(norm):
    xavier = filled(type="xavier", variance_norm=norm)
    assert xavier.abs().max() == pytest.approx(math.sqrt(3 / FANS[norm]), rel=1e-3)
    msra = filled(type="msra", variance_norm=norm)
    assert msra.std() == pytest.approx(math.sqrt(2 / FANS[norm]), rel=0.02)


def test_fans_of_one_and_of_five_axes():
    assert filled((9000,), type="xavier").max() == pytest.approx(math.sqrt(3), rel=0.01)
    assert filled((40, 6, 4, 4, 2), type="xavier").max() == pytest.approx(1 / 8, rel=0.01)


def test_positive_unitball():
    values = filled(type="positive_unitball")
    assert values.min() >= 0
    assert_close(values.sum((1, 2, 3)), [1] * 200)


@pytest.mark.parametrize("profile", [[0.5, 0.5], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear_is_masters(profile, device):
    sizes, line = (2, 3, len(profile), len(profile)), torch.tensor(profile)
    assert_close(filled(sizes, device, type="bilinear"), torch.outer(line, line).expand(sizes))


def test_one_seed_gives_one_net():
    filler = 'weight_filler { type: "msra" variance_norm: FAN_OUT }'
    settings = f"inner_product_param {{ num_output: 4 {filler} }}"
    definition = define(inputs(x=(1, 5000)), layer("InnerProduct", settings=settings))
    torch.manual_seed(3)
    weight = torchcaffe.load(definition).y.weight.detach()
    torch.manual_seed(3)
    assert torch.equal(weight, torchcaffe.Net(definition).params["y"][0].data)
    assert weight.std() == pytest.approx(math.sqrt(2 / 4), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "xaviar"}, "did you mean 'xavier'"),
        ({"type": "uniform", "sparse": 1}, "only the gaussian"),
        ({"type": "gaussian", "sparse": 201}, "exceeds axis 0"),
        ({"type": "gaussian", "std": 0}, "std"),
        ({"type": "uniform", "min": 2}, "min"),
        ({"type": "bilinear"}, "square"),
    ],
)
def test_bad_fillers(settings, message):
    with pytest.raises(torchcaffe.DefinitionError, match=message):
        filled(**settings)
