"""Normalisations, variances and vector norms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaffe.core.shapes import count

from .arithmetic import clamp, divide, multiply, power, subtract
from .draft import Blob, Draft, Inexpressible
from .pooling import axes_of, reduced, summed
from .rules import require_constant, rule
from .shaping import reshape, tile_to, with_channels

Axes = Sequence[int] | None


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    net: Draft,
    x: Blob,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> list[Blob]:
    require_constant(mean, variance)
    statistics = [mean, variance, torch.ones(1)]
    y = net.add("BatchNorm", [x], None, statistics, True, batch_norm_param={"eps": eps})
    return [_affine(net, y, gamma, beta)]


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_by_the_batch(
    net: Draft,
    x: Blob,
    gamma: Tensor | None,
    beta: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Blob]:
    unread = [torch.zeros(x.shape[1]), torch.zeros(x.shape[1]), torch.zeros(1)]
    settings = {"eps": eps, "use_global_stats": False}
    y = net.add("BatchNorm", [x], None, unread, True, batch_norm_param=settings)
    return [_affine(net, y, gamma, beta)]


@rule("instance_norm")
def _instance_norm(
    net: Draft,
    x: Blob,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    uses_own_statistics: bool,
    momentum: float,
    eps: float,
    *options: Any,
) -> Blob:
    if not uses_own_statistics:
        return _batch_norm(net, x, gamma, beta, mean, variance, momentum, eps)[0]
    return _affine(net, _standardised(net, x, 2, eps), gamma, beta)


@rule("group_norm")
def _group_norm(
    net: Draft,
    x: Blob,
    groups: int,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    *options: Any,
) -> Blob:
    if groups == 1:
        y = _standardised(net, x, 1, eps)
    elif len(x.shape) == 2:
        grouped = reshape(net, x, (x.shape[0], groups, x.shape[1] // groups))
        y = reshape(net, _standardised(net, grouped, 2, eps), x.shape)
    else:
        net.assume(x, [1])
        y = _standardised(net, with_channels(net, x, groups), 2, eps)
        y = with_channels(net, y, x.shape[1])
    return _affine(net, y, gamma, beta)


@rule("layer_norm")
def _layer_norm(
    net: Draft,
    x: Blob,
    shape: Sequence[int],
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    *options: Any,
) -> Blob:
    first = len(x.shape) - len(shape)
    net.assume(x, range(first, len(x.shape)))
    return _affine(net, _standardised(net, x, first, eps), gamma, beta, first)


@rule("rms_norm")
def _rms_norm(
    net: Draft, x: Blob, shape: Sequence[int], gamma: Tensor | None, eps: float | None
) -> Blob:
    first = len(x.shape) - len(shape)
    net.assume(x, range(first, len(x.shape)))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(net, _over_root_mean_square(net, x, first, eps), gamma, None, first)


def _standardised(net: Draft, x: Blob, first: int, eps: float) -> Blob:
    """Over the axes from `first` on. MVN would add eps outside the root."""
    minus_mean = _trailing_mean(net, x, first, coeff=-1)
    centred = net.add("Bias", [x, minus_mean], bias_param={"axis": 0})
    return _over_root_mean_square(net, centred, first, eps)


def _over_root_mean_square(net: Draft, x: Blob, first: int, eps: float) -> Blob:
    factor = power(net, _trailing_mean(net, power(net, x, 2), first), -0.5, shift=eps)
    return net.add("Scale", [x, factor], scale_param={"axis": 0})


def _trailing_mean(net: Draft, x: Blob, first: int, **options: float) -> Blob:
    settings = {"operation": "MEAN", "axis": first, **options}
    return net.add("Reduction", [x], x.shape[:first], reduction_param=settings)


def _affine(net: Draft, x: Blob, gamma: Tensor | None, beta: Tensor | None, axis: int = 1) -> Blob:
    require_constant(gamma, beta)
    if gamma is None:
        if beta is None:
            return x
        gamma = torch.ones_like(beta)
    settings: dict[str, object] = {"bias_term": beta is not None}
    settings |= {} if (axis, gamma.dim()) == (1, 1) else {"axis": axis, "num_axes": gamma.dim()}
    weights = [gamma] if beta is None else [gamma, beta]
    return net.add("Scale", [x], None, weights, scale_param=settings)


def _norm(net: Draft, x: Blob, order: float, axes: Axes) -> Blob:
    if order == 0:
        raise Inexpressible("a norm of order 0 counts values, for which to_caffe has no layers")
    sizes = x if order == 2 else net.add("AbsVal", [x])
    if math.isinf(order):
        sign = math.copysign(1, order)
        return power(net, reduced(net, power(net, sizes, scale=sign), "MAX", axes), scale=sign)
    return power(net, summed(net, power(net, sizes, order), axes), 1 / order)


@rule("linalg_vector_norm")
def _vector_norm(net: Draft, x: Blob, order: float, axes: Axes, *options: Any) -> Blob:
    return reshape(net, _norm(net, x, order, axes), net.expected)


@rule("cosine_similarity")
def _cosine(net: Draft, a: Blob | Tensor, b: Blob | Tensor, axis: int, eps: float) -> Blob:
    shape = tuple(torch.broadcast_shapes(a.shape, b.shape))

    def unit(x: Blob | Tensor) -> Blob | Tensor:
        if isinstance(x, Tensor):
            return F.normalize(x.expand(shape), dim=axis, eps=eps)
        x = tile_to(net, x, shape)
        return divide(net, x, clamp(net, _norm(net, x, 2, [axis]), eps, None))

    return reshape(net, summed(net, multiply(net, unit(a), unit(b)), axis), net.expected)


def _spread_and_mean(
    exponent: float, net: Draft, x: Blob, axes: Axes, correction: float | None, *options: Any
) -> list[Blob]:
    """The variance to that power. `unbiased` is a correction of 1."""
    correction = 1 if correction is None else correction
    mean = reduced(net, x, "AVE", axes)
    values = count(x.shape) // count(mean.shape)
    if values <= correction:
        raise Inexpressible("it has too few values for its correction, and gives NaN")
    if correction:
        net.assume(x, axes_of(x, axes))
    biased = reduced(net, power(net, subtract(net, x, mean), 2), "AVE", axes)
    spread = power(net, biased, exponent, scale=values / (values - correction))
    return [reshape(net, result, net.expected) for result in (spread, mean)]


def _spread(exponent: float, *arguments: Any) -> Blob:
    return _spread_and_mean(exponent, *arguments)[0]


for _name, _exponent in {"var": 1, "std": 0.5}.items():
    _functions: dict[str, Any] = {_name: _spread, f"{_name}_mean": _spread_and_mean}
    for _operator, _function in _functions.items():
        _rule = rule(_operator)(partial(_function, _exponent))
        rule(f"{_operator}.default")(lambda net, x, unbiased, f=_rule: f(net, x, None, unbiased))
