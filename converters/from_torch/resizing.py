"""Interpolation. Torch itself is asked where each output comes from, so its rounding is kept."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaffe.core.shapes import with_size

from .draft import Blob, Draft
from .learned import mix
from .rules import rule
from .shaping import spread, take, tile_to

# Torch finds positions in float32, so that its weights stray from a fixed kernel's on a long axis.
_STRAY = 2e-5


def _interpolate(
    operator: Any,
    net: Draft,
    x: Blob,
    size: Sequence[int] | None,
    aligned: bool,
    *scales: Any,
) -> Blob:
    axes = range(2, len(x.shape))
    net.assume(x, axes)
    if operator is torch.ops.aten.upsample_bilinear2d and aligned and "Interp" in net.fork_types:
        height, width = net.expected[2:]
        return net.add("Interp", [x], net.expected, interp_param={"height": height, "width": width})
    if len(scales) == 1 and not isinstance(scales[0], float):  # the overload that takes a list
        scales = tuple(scales[0] or [None] * len(axes))
    matrices = {
        axis: _weights(operator, x, axis, net.expected[axis], aligned, scale)
        for axis, scale in zip(axes, scales, strict=True)
    }
    if all(map(_is_whole_factor, matrices.values())) and min(x.shape[2:]) > 1:
        return _enlarged(net, x, [net.expected[axis] // x.shape[axis] for axis in axes])
    # Shrinking first leaves less to compute.
    for axis in sorted(axes, key=lambda axis: net.expected[axis] / x.shape[axis]):
        matrix = matrices[axis]
        if x.shape[axis] == 1:
            x = tile_to(net, x, with_size(x.shape, axis, len(matrix)))
        elif not torch.equal(matrix, torch.eye(x.shape[axis])):
            x = mix(net, x, axis, matrix)
    return x


def _weights(
    operator: Any, x: Blob, axis: int, size: int, aligned: bool, scale: float | None
) -> Tensor:
    """The matrix that takes one axis to its new size."""
    length, axes = x.shape[axis], len(x.shape) - 2
    # Torch's antialiasing goes wrong on a plane that is 1 wide, so the other axes have size 2.
    impulses = torch.eye(length).view(1, length, *with_size((1,) * axes, axis - 2, length))
    impulses = impulses.expand(1, length, *with_size((2,) * axes, axis - 2, length)).contiguous()
    scales = [scale if other == axis - 2 else None for other in range(axes)]
    responses = operator.default(impulses, with_size((2,) * axes, axis - 2, size), aligned, *scales)
    return responses[0].movedim(axis - 1, 0).reshape(size, length, -1)[..., 0]


def _triangle(factor: int) -> Tensor:
    taps = 2 * factor - factor % 2
    return 1 - (torch.arange(taps) - (taps - 1) / 2).abs() / factor


def _is_whole_factor(matrix: Tensor) -> bool:
    """Whether `_enlarged` computes it."""
    factor, rest = divmod(matrix.shape[0], matrix.shape[1])
    if rest:
        return False
    impulses = F.pad(torch.eye(matrix.shape[1])[:, None], (1, 1), "replicate")
    kernel = _triangle(factor)[None, None]
    responses = F.conv_transpose1d(impulses, kernel, stride=factor, padding=factor + factor // 2)
    return bool((responses[:, 0].T - matrix).abs().max() <= _STRAY)


def _enlarged(net: Draft, x: Blob, factors: Sequence[int]) -> Blob:
    """The usual bilinear Deconvolution would fade at the edges, so those are repeated first."""
    kernel, pad = torch.ones(()), []
    for axis, factor in enumerate(factors, 2):
        if factor > 1:
            x = take(net, x, axis, [0, *range(x.shape[axis]), x.shape[axis] - 1])
        kernel = kernel[..., None] * _triangle(factor)
        pad.append(factor + factor // 2 if factor > 1 else 0)
    return spread(net, x, kernel, factors, pad) if max(factors) > 1 else x


for _name in (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
):
    rule(_name)(partial(_interpolate, getattr(torch.ops.aten, _name)))


def _nearest(operator: Any) -> Any:
    def upsample(net: Draft, x: Blob, *options: Any) -> Blob:
        size, scales = options[:2]
        if size is not None or any(scale % 1 for scale in scales):
            net.assume(x, range(2, len(x.shape)))
        sources = []
        for axis in range(2, len(x.shape)):
            line = (
                torch.arange(x.shape[axis]).float().view(with_size((1,) * len(x.shape), axis, -1))
            )
            picked = operator(line.expand(1, 1, *x.shape[2:]).contiguous(), *options)
            sources.append(picked.movedim(axis, 0).flatten(1)[:, 0].long().tolist())
        factors = []
        for axis, indices in enumerate(sources, 2):
            factor = max(len(indices) // x.shape[axis], 1)
            is_whole = indices == [i // factor for i in range(x.shape[axis] * factor)]
            factors.append(factor if is_whole else 1)
            x = x if is_whole else take(net, x, axis, indices)
        return spread(net, x, torch.ones(factors), factors) if max(factors) > 1 else x

    return upsample


for _name in [
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]:
    rule(_name)(_nearest(getattr(torch.ops.aten, _name)))
