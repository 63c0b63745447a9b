"""Pooling, against real Caffe and against plain loops written from its rules."""

import itertools
import math

import numpy as np
import pytest
import torch

import torchcaffe

from ..support.nets import FORCE, define, inputs, layer, write
from ..support.recording import Recording, assert_close, exported_module
from ..support.reference import needs_caffe, record

pytestmark = pytest.mark.filterwarnings("ignore:.*last window is empty")

FLT_MAX = np.finfo(np.float32).max
SETTINGS = [(k, s, p) for k in range(1, 6) for s in range(1, 5) for p in range(k)]


def pooling(settings, tops="y"):
    return layer("Pooling", "x", tops, f"pooling_param {{ {settings} }}")


def window_starts(size, kernel, stride, pad, rounding):
    length = rounding((size + 2 * pad - kernel) / stride) + 1
    if pad and (length - 1) * stride >= size + pad:
        length -= 1
    return [index * stride - pad for index in range(length)]


def pool_by_loop(plane, method, kernel, stride, pad, rounding):
    """The top, and the bottom's diff for a top diff of ones."""
    rows, columns = (window_starts(size, kernel, stride, pad, rounding) for size in plane.shape)
    top, diff = np.zeros((len(rows), len(columns))), np.zeros(plane.shape)
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        span = np.s_[max(row, 0) : row + kernel, max(column, 0) : column + kernel]
        window = plane[span]
        if method == "MAX":
            top[i, j] = window.max(initial=-FLT_MAX)
            if window.size:
                diff[span][np.unravel_index(window.argmax(), window.shape)] += 1
        else:
            height = min(kernel, plane.shape[0] + pad - row)
            area = height * min(kernel, plane.shape[1] + pad - column)
            top[i, j] = window.sum() / area if area else np.nan
            diff[span] += 1 / area if window.size else 0
    return top, diff


@pytest.mark.parametrize("mode", ["CEIL", "FLOOR"])
@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_every_small_geometry(method, mode, device):
    rng, rounding = np.random.default_rng(0), getattr(math, mode.lower())
    for kernel, stride, pad in SETTINGS:
        settings = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}"
        definition = define(
            FORCE, inputs(x=(1, 1, 9, 9)), pooling(f"{settings} round_mode: {mode}")
        )
        net = torchcaffe.Net(definition, device=device)
        for size in range(kernel, kernel + 4):
            plane = rng.integers(-3, 4, (size, size + 1)).astype(np.float32)  # with ties
            top, diff = pool_by_loop(plane, method, kernel, stride, pad, rounding)
            assert_close(net.forward(x=plane[None, None])["y"][0, 0], top, settings)
            assert_close(net.backward(y=np.ones((1, 1, *top.shape)))["x"][0, 0], diff, settings)


@needs_caffe
@pytest.mark.parametrize("size", [(3, 4), (6, 5), (7, 8)])
def test_every_small_geometry_in_caffe(tmp_path, size):
    """With different settings on the two axes, kernels past the input, and the mask."""
    rng, layers = np.random.default_rng(1), []
    for index, row in enumerate(SETTINGS * 2):
        column = SETTINGS[rng.integers(len(SETTINGS))]
        if any(n + 2 * p - k <= -s for n, (k, s, p) in zip(size, (row, column), strict=True)):
            continue
        fields = " ".join(
            f"kernel_{axis}: {k} stride_{axis}: {s} pad_{axis}: {p}"
            for axis, (k, s, p) in zip("hw", (row, column), strict=True)
        )
        layers.append(pooling(f"pool: AVE {fields}", f"mean{index}"))
        layers.append(pooling(f"pool: MAX {fields}", f"max{index} mask{index}"))
    prototxt = write(tmp_path, inputs(x=(2, 2, *size)), *layers)
    recording = Recording(prototxt, record(tmp_path, prototxt=prototxt))
    recording.replay_net()
    recording.replay_module_blobs()


def test_windows_without_a_maximum_drop_their_gradient(device):
    net = torchcaffe.Net(
        define(
            FORCE, inputs(x=(1, 2, 1, 4)), pooling("kernel_h: 1 kernel_w: 2 stride: 2", "y mask")
        ),
        device=device,
    )
    x = torch.tensor([[1, 2, 3, torch.inf], [torch.nan, -torch.inf, torch.nan, 0]]).view(1, 2, 1, 4)
    results = net.forward(x=x)
    assert results["y"].flatten().tolist() == [2, torch.inf, -FLT_MAX, 0]
    assert results["mask"].flatten().tolist() == [1, 3, -1, 3]
    assert net.backward(y=torch.ones(1, 2, 1, 2))["x"].flatten().tolist() == [
        0,
        1,
        0,
        1,
        0,
        0,
        0,
        1,
    ]


def test_empty_windows_are_warned_of():
    with pytest.warns(torchcaffe.CaffeWarning, match="'y'.*last window is empty"):
        torchcaffe.load(define(inputs(x=(1, 1, 4, 4)), pooling("kernel_size: 1 stride: 2")))


def test_a_kernel_just_past_the_input_gives_an_empty_top():
    definition = define(FORCE, inputs(x=(1, 2, 2, 5)), pooling("kernel_size: 3"))
    net = torchcaffe.Net(definition)
    assert net.forward()["y"].shape == (1, 2, 0, 3)
    assert not net.backward()["x"].any()
    assert torchcaffe.load(definition)(torch.ones(1, 2, 2, 5)).shape == (1, 2, 0, 3)
    with pytest.raises(
        torchcaffe.ShapeError, match=r"kernel \(3, 3\) is too large for size \(1, 5\)"
    ):
        net.forward(x=torch.ones(1, 2, 1, 5))


def test_stochastic_draws_in_proportion(device):
    settings = "pool: STOCHASTIC kernel_size: 2 stride: 2"
    net = torchcaffe.Net(
        define(FORCE, inputs(x=(4000, 1, 2, 3)), pooling(settings)), phase="train", device=device
    )
    x = torch.tensor([[1.0, 0, 4], [2, 5, 12]]).expand(4000, 1, 2, 3)
    y = net.forward(x=x)["y"].cpu()
    diff = net.backward(y=torch.ones_like(y))["x"].cpu()
    shares = np.array([[1 / 8, 0, 1 / 4], [2 / 8, 5 / 8, 3 / 4]])
    np.testing.assert_allclose(diff.mean(0)[0], shares, atol=0.03)
    assert diff[:, 0, 0, 1].sum() == 0
    assert_close((diff * x).sum((1, 2, 3)), y.sum((1, 2, 3)).numpy())  # it goes to what was drawn


def test_stochastic_in_test_is_the_expectation(device):
    settings = "pool: STOCHASTIC kernel_size: 2 stride: 2"
    model = torchcaffe.load(define(inputs(x=(1, 1, 2, 5)), pooling(settings)), device=device)
    x = torch.tensor([[[[1.0, 0, -1, 0, 4], [2, 5, 0, 0, 12]]]], device=device)
    assert_close(model(x), [[[[30 / 8, 0, 160 / 16]]]])


@pytest.mark.parametrize("mode", ["CEIL", "FLOOR"])
@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("geometry", [(3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 3, 2), (1, 2, 0)])
@pytest.mark.slow
def test_an_export_holds_at_other_sizes(geometry, method, mode):
    settings = "kernel_size: {} stride: {} pad: {}".format(*geometry)
    model = torchcaffe.load(
        define(inputs(x=(2, 1, 9, 9)), pooling(f"{settings} pool: {method} round_mode: {mode}"))
    )
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (torch.ones(2, 1, 9, 9),), dynamic_shapes={"x": free})
    for size in (10, 11, 12):
        x = torch.randn(3, 1, size, size + 1)
        want, _ = pool_by_loop(x[0, 0].numpy(), method, *geometry, getattr(math, mode.lower()))
        assert_close(exported_module(program)(x)[0, 0], want)
