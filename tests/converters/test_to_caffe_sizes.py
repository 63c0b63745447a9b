"""A net from `to_caffe` matches its module at every size that it takes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchcaffe
from torchcaffe import CaffeWarning, ShapeError
from torchcaffe.converters import to_caffe

from ..support.recording import relative_error
from ..support.reference import needs_caffe, record_all
from ..support.torch_models import Calls

pytestmark = pytest.mark.slow

EXAMPLE = (2, 3, 8, 8)
OTHER_SIZES = [(2, 3, 9, 8), (2, 3, 8, 7), (2, 3, 16, 4), (2, 3, 8, 300)]


def converted(step, folder, shape=EXAMPLE):
    module = step if isinstance(step, nn.Module) else Calls(lambda _, x: step(x))
    check = to_caffe(module, torch.randn(shape), folder / "net", folder / "w")
    return module.eval(), torchcaffe.load(folder / "net", folder / "w"), check


def assert_agrees(module, net, shape):
    x = torch.randn(shape)
    with torch.no_grad():
        assert relative_error(net(x), module(x).numpy()) <= 1e-4


SIZE_BOUND = {
    "rounds_down": nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveMaxPool2d(1)),
    "window_is_the_picture": nn.AvgPool2d(8),
    "adaptive": nn.AdaptiveAvgPool2d(2),
    "sum": lambda x: x.sum((2, 3)),
    "to_a_size": lambda x: F.interpolate(x, size=(16, 16)),
    "cuts_nothing_yet": lambda x: x[..., :200, :200].relu(),
    "branches": lambda x: x.relu() if max(x.shape[2:]) < 200 else -x,
}


@pytest.mark.parametrize("name", SIZE_BOUND)
def test_a_net_for_one_size_rejects_the_others(name, tmp_path):
    module, net, _ = converted(SIZE_BOUND[name], tmp_path)
    assert_agrees(module, net, (5, *EXAMPLE[1:]))
    for shape in OTHER_SIZES:
        with pytest.raises(ShapeError, match="data_fixed_axis_[23]"):
            net(torch.randn(shape))


def test_a_net_that_follows_sizes_stays_free(tmp_path):
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        Calls(lambda _, x: torch.cat([x[:, 1:], torch.ones_like(x)], 1)),
        nn.Upsample(scale_factor=2),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.AvgPool2d(3, 1, 1),
        nn.AdaptiveAvgPool2d(1),
        Calls(lambda _, x: x.view(x.size(0), -1)),
    )
    with torch.autocast("cpu"):  # which must not get into the trace
        module, net, check = converted(module, tmp_path)
    assert check.compared == "data (2, 3, 8, 8) and data (3, 3, 9, 9)"
    for shape in (*OTHER_SIZES, (1, 3, 5, 6)):
        assert_agrees(module, net, shape)


BATCH_BOUND = {
    "scales": lambda x: x / len(x),
    "branches": lambda x: x if len(x) < 5 else -x,
    "centres": lambda x: x - x.mean(0, keepdim=True),
    "cuts_nothing_yet": lambda x: x[:4].relu(),
    "squeezes": lambda x: x.mean((2, 3), keepdim=True).squeeze(),
    "joins_a_token": lambda x: torch.cat([x, torch.ones(1, 1, 8, 8).expand(len(x), -1, -1, -1)], 1),
}


@pytest.mark.parametrize("name", BATCH_BOUND)
def test_a_net_for_one_batch_size_says_so_and_rejects_the_others(name, tmp_path):
    with pytest.warns(CaffeWarning, match="another batch size"):
        module, net, _ = converted(BATCH_BOUND[name], tmp_path, (1, 3, 8, 8))
    assert_agrees(module, net, (1, 3, 8, 8))
    with pytest.raises(ShapeError, match="data_fixed_axis_0"):
        net(torch.randn(6, 3, 8, 8))


def test_an_input_that_only_lends_its_size(tmp_path):
    class Like(nn.Module):
        def forward(self, x, like):
            return F.interpolate(x, size=like.shape[2:])

    x, files = torch.randn(1, 1, 2, 2), (tmp_path / "net", tmp_path / "w")
    to_caffe(Like(), (x, torch.zeros(1, 1, 4, 4)), *files, verify=False)
    with pytest.raises(ShapeError, match="like_fixed_axis_2"):
        torchcaffe.load(*files)(x, torch.zeros(1, 1, 6, 4))


@needs_caffe
def test_real_caffe_rejects_other_sizes(tmp_path):
    stem = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1))
    converted(stem, tmp_path)
    given, jobs = [torch.randn(shape) for shape in ((3, 3, 8, 8), (2, 3, 16, 16))], []
    for index, x in enumerate(given):
        np.savez(inputs := tmp_path / f"in{index}.npz", data=x.numpy())
        jobs.append({"prototxt": tmp_path / "net", "weights": tmp_path / "w", "inputs": inputs})
    same, larger = record_all(tmp_path, jobs)
    assert relative_error(stem(given[0]), np.load(same)["data/output"]) <= 1e-4
    assert not larger.exists()
    assert "reshape_layer" in larger.with_suffix(".npz.log").read_text()
