"""Pooling and reductions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from torchcaffe.core.shapes import count, with_size
from torchcaffe.layers.stock.pooling_window import Window

from .arithmetic import multiply, power, subtract
from .draft import Blob, Draft, Inexpressible
from .learned import mix, per_axis
from .rules import rule
from .shaping import join, merged, narrow, reshape

Sizes = Sequence[int]


def pool_planes(
    net: Draft, x: Blob, method: str, window: Window, size: Sizes, rounds_alike: bool = False
) -> Blob:
    """Pool (N, C, H, W) to that size, which may be less than Caffe 1.0's rounding up gives.

    The windows start in the same places either way, so what Caffe adds can be cropped off. With
    `rounds_alike`, it adds nothing at any input size.
    """
    kernel, stride, pad, _ = window
    if not rounds_alike:
        net.assume(x, (2, 3))
        if kernel == x.shape[2:] and not any(pad) and tuple(size) == (1, 1):
            return _pool_whole_planes(net, x, method)
    for i in (0, 1):
        if not pad[i]:  # cropping first avoids Caffe's empty windows
            x = narrow(net, x, 2 + i, 0, min(x.shape[2 + i], (size[i] - 1) * stride[i] + kernel[i]))
    settings: dict[str, object] = {"pool": method}
    for name, (h, w) in {"kernel": kernel, "stride": stride, "pad": pad}.items():
        square = "kernel_size" if name == "kernel" else name
        settings |= {square: h} if h == w else {f"{name}_h": h, f"{name}_w": w}
    shape = (*x.shape[:2], *Window(kernel, stride, pad).output_size(x.shape[2:]))
    y = net.add("Pooling", [x], shape, main=True, pooling_param=settings)
    return narrow(net, narrow(net, y, 2, 0, size[0]), 3, 0, size[1])


def _pool_whole_planes(net: Draft, x: Blob, method: str) -> Blob:
    settings = {"pool": method, "global_pooling": True}
    return net.add("Pooling", [x], (*x.shape[:2], 1, 1), main=True, pooling_param=settings)


def _pool_axis(
    net: Draft, x: Blob, method: str, axis: int, geometry: tuple[int, int, int], size: int
) -> Blob:
    """Pool one axis of a blob of any rank, by its kernel, stride and pad."""
    net.assume(x, [axis])
    if geometry == (1, 1, 0):
        return x
    planes = merged(net, x, min(axis, 1), axis, axis + 1)
    window = Window((geometry[0], 1), (geometry[1], 1), (geometry[2], 0))
    y = pool_planes(net, planes, method, window, (size, planes.shape[3]), geometry[1] == 1)
    return reshape(net, y, with_size(x.shape, axis, size), x.batch)


def _pool(
    net: Draft, x: Blob, method: str, kernel: Sizes, stride: Sizes, pad: Sizes, ceil_mode: bool
) -> Blob:
    size, first = net.expected[-len(kernel) :], len(x.shape) - len(kernel)
    if (first, len(kernel)) == (2, 2):
        window = Window((kernel[0], kernel[1]), (stride[0], stride[1]), (pad[0], pad[1]))
        rounds_alike = window.stride == (1, 1) or (ceil_mode and window.is_native())
        return pool_planes(net, x, method, window, size, rounds_alike)
    for i, geometry in enumerate(zip(kernel, stride, pad, strict=True)):  # both kinds are separable
        x = _pool_axis(net, x, method, first + i, geometry, size[i])
    return x


def _max_pool(
    axes: int,
    net: Draft,
    x: Blob,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Blob:
    if set(dilation) != {1}:
        raise Inexpressible("Caffe's pooling has no dilation")
    kernel, stride, pad = (per_axis(values, axes) for values in (kernel, stride or kernel, pad))
    return _pool(net, x, "MAX", kernel, stride, pad, ceil_mode)


def _avg_pool(
    axes: int,
    net: Draft,
    x: Blob,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    ceil_mode: bool,
    *divisor_options: Any,
) -> Blob:
    kernel, stride, pad = (per_axis(values, axes) for values in (kernel, stride or kernel, pad))
    y = _pool(net, x, "AVE", kernel, stride, pad, ceil_mode)
    counts_padding, *divisor = divisor_options
    if any(divisor) or (any(pad) and not counts_padding):
        net.assume(x, range(-axes, 0))
    # Caffe's divisor is that of count_include_pad=True. Any other is a factor for each position.
    on_ones = partial(getattr(F, f"avg_pool{axes}d"), torch.ones(1, *x.shape[-axes:]).double())
    wanted = on_ones(kernel, stride, pad, ceil_mode, *divisor_options)
    factor = (wanted / on_ones(kernel, stride, pad, ceil_mode, True))[0]
    return y if (factor == 1).all() else multiply(net, y, factor)


def _adaptive_pool(method: str, axes: int, net: Draft, x: Blob, *size: Any) -> Blob:
    first = len(x.shape) - axes
    if (first, net.expected[first:]) == (2, (1, 1)):
        return _pool_whole_planes(net, x, method)
    net.assume(x, range(-axes, 0))
    bins = [
        [(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]
        for n, m in zip(x.shape[first:], net.expected[first:], strict=True)
    ]
    kernel = [spans[0][1] for spans in bins]
    stride = [spans[1][0] if len(spans) > 1 else 1 for spans in bins]
    even = [
        stride[a] > 0
        and spans == [(i * stride[a], i * stride[a] + kernel[a]) for i in range(len(spans))]
        for a, spans in enumerate(bins)
    ]
    if all(even):
        if x.shape == net.expected:
            return x
        return _pool(net, x, method, kernel, stride, [0] * axes, ceil_mode=False)
    for a, spans in enumerate(bins):
        axis = first + a
        if even[a]:
            x = _pool_axis(net, x, method, axis, (kernel[a], stride[a], 0), len(spans))
        else:
            pooled = {
                (start, end): _pool_axis(
                    net, narrow(net, x, axis, start, end), method, axis, (end - start, 1, 0), 1
                )
                for start, end in dict.fromkeys(spans)
            }
            x = join(net, [pooled[span] for span in spans], axis)
    return x


def _values_only(function: Callable[..., Blob]) -> Callable[..., list[Blob]]:
    """For operators that also return indices. Using those is refused."""
    return lambda *arguments: [function(*arguments)]


for _axes in (1, 2, 3):
    rule(f"max_pool{_axes}d")(partial(_max_pool, _axes))
    rule(f"max_pool{_axes}d_with_indices")(_values_only(partial(_max_pool, _axes)))
    rule(f"avg_pool{_axes}d")(partial(_avg_pool, _axes))
    rule(f"adaptive_avg_pool{_axes}d", f"_adaptive_avg_pool{_axes}d")(
        partial(_adaptive_pool, "AVE", _axes)
    )
    rule(f"adaptive_max_pool{_axes}d")(_values_only(partial(_adaptive_pool, "MAX", _axes)))


def axes_of(x: Blob, axes: Sizes | int | None) -> list[int]:
    """None and an empty list mean all."""
    axes = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return sorted(axis % len(x.shape) for axis in axes) if x.shape else []


def reduced(net: Draft, x: Blob, method: str, axes: Sizes | int | None) -> Blob:
    """The mean or maximum over those axes, keeping them with size 1."""
    chosen = axes_of(x, axes)
    if chosen == [2, 3] and len(x.shape) == 4:
        return _pool_whole_planes(net, x, method)
    if chosen == [1] and len(x.shape) == 4 and method == "AVE":  # at any height and width
        return mix(net, x, 1, torch.full((1, x.shape[1]), 1 / x.shape[1]))
    for axis in chosen:
        x = _pool_axis(net, x, method, axis, (x.shape[axis], 1, 0), 1)
    return x


def summed(net: Draft, x: Blob, axes: Sizes | int | None) -> Blob:
    net.assume(x, axes_of(x, axes))
    mean = reduced(net, x, "AVE", axes)
    return power(net, mean, scale=count(x.shape) // count(mean.shape))


@rule("mean")
def _mean(net: Draft, x: Blob, axes: Sizes | None = None, *options: Any) -> Blob:
    return reshape(
        net, reduced(net, x, "AVE", axes if isinstance(axes, list) else None), net.expected
    )


@rule("sum")
def _sum(net: Draft, x: Blob, axes: Sizes | None = None, *options: Any) -> Blob:
    return reshape(net, summed(net, x, axes if isinstance(axes, list) else None), net.expected)


@rule("amax", "max.default")
def _amax(net: Draft, x: Blob, axes: Sizes | int | None = None, keep: bool = False) -> Blob:
    return reshape(net, reduced(net, x, "MAX", axes), net.expected)


rule("max.dim")(_values_only(_amax))


@rule("softmax", "_softmax")
def _softmax(net: Draft, x: Blob, axis: int, *options: Any) -> Blob:
    return net.add("Softmax", [x], softmax_param={"axis": axis % len(x.shape)})


@rule("log_softmax", "_log_softmax")
def _log_softmax(net: Draft, x: Blob, axis: int, *options: Any) -> Blob:
    # Softmax then Log would give -inf where a probability underflows.
    shifted = subtract(net, x, reduced(net, x, "MAX", axis))
    mean = reduced(net, net.add("Exp", [shifted]), "AVE", axis)
    return subtract(net, shifted, net.add("Log", [mean], log_param={"scale": x.shape[axis]}))
