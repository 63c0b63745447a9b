"""The kernels of the optimized copy, against torch's own operators in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

import torchcaffe
from torchcaffe.kernels import onednn, pooling, winograd
from torchcaffe.kernels.convolution import Sliding
from torchcaffe.kernels.onednn import Rectifier

from ..runtime.support import assert_alike, drawn, norm, relu
from ..support.nets import conv, define, inputs, layer

needs_onednn = pytest.mark.skipif(not onednn.DTYPES, reason="needs oneDNN")
ENDINGS = {
    None: lambda y: y,
    Rectifier(): F.relu,
    Rectifier(0.1): lambda y: F.leaky_relu(y, 0.1),
    Rectifier(0, 6): F.relu6,
}


@needs_onednn
@pytest.mark.parametrize("seed", range(40))
@torch.no_grad()
def test_winograd_with_any_tile_band_and_padding(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(winograd, "_VALUES_AT_ONCE", pick([1, 2**20]))
    monkeypatch.setattr(winograd, "_LEAST_TILES", pick([1, 7, 96]))
    taps, groups = [pick([1, 2, 3, 3, 5, 7]), pick([3, 3, 5])], pick([1, 1, 2])
    pad = tuple(pick([0, n // 2, n + 3]) for n in taps)
    x = torch.randn(pick([1, 2, 3, 6]), 8 * groups, *(n + pick([0, 1, 6, 22]) for n in taps))
    weight = torch.randn(pick([8, 24]) * groups, 8, *taps)
    bias, ending = torch.randn(len(weight)), pick(list(ENDINGS))
    how = Sliding(pad=pad, stride=(1, 1), dilation=(1, 1), groups=groups, transposed=False)
    tile = tuple(pick(winograd._axes(n)) for n in taps)
    got = winograd.convolution(weight, bias, how, x.shape, tile, ending)(None, x)
    want = F.conv2d(x.double(), weight.double(), bias.double(), 1, pad, 1, groups)
    assert (got - ENDINGS[ending](want)).abs().max() <= 1e-5 * want.abs().max()


@needs_onednn
@pytest.mark.skipif(not winograd._has_fast_sums(), reason="needs AVX2")
def test_a_residual_block_takes_winograd_and_hides_no_nan(monkeypatch):
    made, original = [], winograd.convolution
    monkeypatch.setattr(winograd, "convolution", lambda *a: made.append(a) or original(*a))
    same = "num_output: 128 kernel_size: 3 pad: 1"
    parts = [conv("x", "a", same), norm("a"), relu("a"), conv("a", "b", same), norm("b")]
    model = drawn(inputs(x=(1, 128, 28, 28)), *parts, layer("Eltwise", "x b"), relu("y"))
    fast = torchcaffe.optimize(model)
    assert_alike(fast, model, tolerance=1e-5)
    assert len(made) == 2
    x = torch.randn(1, 128, 28, 28)
    x[0, 0, 5, 5] = torch.nan
    assert fast(x).isnan().sum() == 128 * 5 * 5


@pytest.mark.parametrize("seed", range(30))
def test_maxima_one_axis_after_the_other(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(pooling, "MANY_VALUES", 0)
    monkeypatch.setattr(pooling, "_CACHED_VALUES", pick([1, 500, 2**20]))
    kernel, stride, pad = ((pick(x), pick(x)) for x in ([2, 3], [1, 2], [0, 1]))
    x = torch.randn(pick([1, 3]), pick([1, 4]), pick([3, 4, 9]), pick([3, 8]))
    x[0, 0, 1, 1] = pick([torch.nan, -torch.inf, 0])
    x, round_up = x.to(memory_format=torch.channels_last), pick([False, True])
    got = pooling.maxima((kernel, stride, pad, round_up), x, True)(None, x)
    want = F.max_pool2d(x, kernel, stride, pad, ceil_mode=round_up)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_of_two_zeros_the_first_is_the_maximum_where_that_shows(kernels):
    pool = layer("Pooling", "x", "y", "pooling_param { kernel_size: 2 stride: 2 }")
    model = torchcaffe.load(define(inputs(x=(1, 32, 4, 4)), pool))
    x = (torch.randn(1, 32, 4, 4) * 0).to(memory_format=torch.channels_last)
    assert torch.equal(model(x).signbit(), x[..., ::2, ::2].signbit())
