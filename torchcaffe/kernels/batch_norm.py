"""BatchNorm and the Scale after it, as one native call each way. On CUDA, that is cuDNN's."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .modes import is_plain, is_tracing, is_transforming
from .normalisation import differentiable_gradients

_aten = torch.ops.aten
_NATIVE = 0  # among torch's back ends

# With the channels last, the CPU adds a channel's values one by one in float32. At a million of
# them the variance has three digits left.
_MOST_SAMPLES_IN_ONE_SUM = 2**14
_MOST_PARTS = 128


class Trace(NamedTuple):
    """What backward needs of a forward. Under the batch's statistics it has no stored ones."""

    x: Tensor
    stored_mean: Tensor | None
    stored_variance: Tensor | None
    mean: Tensor
    inverse_std: Tensor
    reserve: Tensor
    back_end: int
    eps: float


def normalise(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    eps: float,
    from_batch: bool,
) -> tuple[Tensor, Trace]:
    """With `from_batch`, `mean` and `variance` must be zeros, and get the batch's, unbiased."""
    dense = _dense(x, _layout_of(x))
    stored: tuple[Tensor | None, Tensor | None] = (None, None) if from_batch else (mean, variance)
    is_long = x.numel() > _MOST_SAMPLES_IN_ONE_SUM * x.shape[1]
    if from_batch and is_long and x.is_cpu and dense.stride(1) == 1:
        own_mean, own_variance = _statistics_in_parts(dense, mean, variance)
        y = torch.native_batch_norm(dense, scale, bias, own_mean, own_variance, False, 0.0, eps)[0]
        inverse_std = (own_variance + eps).rsqrt_()
        return y, Trace(x, *stored, own_mean, inverse_std, x.new_empty(0), _NATIVE, eps)
    y, *saved, back_end = torch._batch_norm_impl_index(
        dense, scale, bias, mean, variance, from_batch, 1.0, eps, torch.backends.cudnn.enabled
    )
    return y, Trace(x, *stored, saved[0], saved[1], saved[2], back_end, eps)


def gradients(
    g: Tensor, trace: Trace, scale: Tensor | None, needs: Sequence[bool]
) -> Sequence[Any]:
    """The diffs of the bottom, the scale and the bias; None for those that are not needed."""
    x, stored_mean, stored_variance, mean, inverse_std, reserve, back_end, eps = trace
    if torch.is_grad_enabled() or is_transforming() or is_tracing() or not is_plain(g):
        diffs = _in_plain_operators(g, trace, scale)
    else:
        layout = _layout_of(x)
        diffs = _aten._batch_norm_impl_index_backward.default(
            back_end,
            *(_dense(x, layout), _dense(g.to(x.dtype), layout), scale),
            *(stored_mean, stored_variance, mean, inverse_std),
            *(stored_mean is None, eps, list(needs), reserve),
        )
    return [diff if need else None for diff, need in zip(diffs, needs, strict=True)]


def unscaled(trace: Trace) -> Tensor:
    """BatchNorm's own top, which the call passed over."""
    mean, inverse_std = (_by_channel(values, trace.x) for values in _statistics_of(trace))
    return ((trace.x - mean) * inverse_std).to(trace.x.dtype)


def _statistics_of(trace: Trace) -> tuple[Tensor, Tensor]:
    if trace.stored_mean is None or trace.stored_variance is None:
        return trace.mean, trace.inverse_std
    return trace.stored_mean, (trace.stored_variance + trace.eps).rsqrt()


def _in_plain_operators(g: Tensor, trace: Trace, scale: Tensor | None) -> Sequence[Tensor]:
    """These have a derivative of their own, and take any kind of tensor."""
    mean, inverse_std = _statistics_of(trace)
    g, x, axes = g.to(mean.dtype), trace.x.to(mean.dtype), [0, *range(2, g.dim())]
    if trace.stored_mean is None:
        variance, mean = torch.var_mean(x, axes, correction=0)
        return differentiable_gradients(g, x, mean, (variance + trace.eps).rsqrt(), scale)
    factor = inverse_std if scale is None else inverse_std * scale
    centred = x - _by_channel(mean, x)
    return g * _by_channel(factor, g), (g * centred).sum(axes) * inverse_std, g.sum(axes)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _statistics_in_parts(x: Tensor, mean: Tensor, unbiased: Tensor) -> tuple[Tensor, Tensor]:
    """Of a bottom with its channels last. Neighbouring pixels count as channels of their own."""
    channels, samples = x.shape[1], x.numel() // x.shape[1]
    parts = _part_count(samples)
    rows = x.movedim(1, -1).view(-1, parts * channels)
    unused = mean.new_zeros(2, parts * channels)  # but for their type, which the results take
    means, variances = torch.batch_norm_update_stats(rows, unused[0], unused[1], 0.0)
    between, own_mean = torch.var_mean(means.view(parts, channels), 0, correction=0)
    variance = variances.view(parts, channels).mean(0).add_(between)
    mean.copy_(own_mean)
    torch.mul(variance, samples / (samples - 1), out=unbiased)
    return own_mean, variance


@cache
def _part_count(samples: int) -> int:
    return max(parts for parts in range(1, _MOST_PARTS + 1) if samples % parts == 0)


def _layout_of(x: Tensor) -> torch.memory_format:
    is_last = x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()
    return torch.channels_last if is_last else torch.contiguous_format


def _dense(x: Tensor, layout: torch.memory_format) -> Tensor:
    """An axis of size 1 may have any stride. From an odd one, torch silently misreads it all."""
    x = x.contiguous(memory_format=layout)
    if 1 not in x.shape:
        return x
    if layout == torch.channels_last:
        _, channels, height, width = x.shape
        return x.as_strided(x.shape, (height * width * channels, 1, width * channels, channels))
    return x.view(-1).view(x.shape)
