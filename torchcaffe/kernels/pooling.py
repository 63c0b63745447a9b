"""Kernels for pooling, on windows that are the same in torch as in Caffe."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.shapes import Shape
from .modes import is_eager_on_cpu, is_eager_on_gpu
from .onednn import Kernel

FEW_VALUES = 2**11
MANY_VALUES = 2**16
_CACHED_VALUES = 2**20
NativeWindow = tuple[Shape, Shape, Shape, bool]  # kernel, stride, pad, and whether sizes round up


def _arguments(window: NativeWindow) -> tuple[Shape, Shape, Shape, Shape, bool]:
    """As torch's max pooling takes them, with a dilation of 1."""
    kernel, stride, pad, round_up = window
    return kernel, stride, pad, (1, 1), round_up


def maxima(window: NativeWindow, x: Tensor, any_zero: bool) -> Kernel:
    """They pass NaN on. Torch's kernel finds the indices too, and meets each cell often.

    One axis after the other is quicker, but of 0 and -0 it may take either, and Caffe the first.
    """
    settings, is_small = _arguments(window), 1 < min(window[0]) <= max(window[0]) <= 3
    if not (any_zero and is_small and x.is_cpu and x.numel() >= MANY_VALUES):
        return lambda _, x: torch.max_pool2d(x, *settings)
    top = torch.max_pool2d(x.new_empty(x.shape, device="meta"), *settings).shape
    down, across = (
        _along(axis, x.shape[axis], top[axis], *(setting[axis - 2] for setting in window[:3]))
        for axis in (2, 3)
    )
    items = max(1, _CACHED_VALUES // x[0].numel())

    def pool(_: object, x: Tensor) -> Tensor:
        if x.stride(1) != 1:
            return torch.max_pool2d(x, *settings)
        y = _empty(x, top)
        rows = _empty(x, (min(items, len(x)), *top[1:3], x.shape[3]))
        if len(x) <= items:
            return across(down(x, rows), y)
        for part, place in zip(x.split(items), y.split(items), strict=True):
            across(down(part, rows[: len(part)]), place)
        return y

    return pool


def _empty(like: Tensor, shape: Shape) -> Tensor:
    last = torch.channels_last
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=last)


def _along(
    axis: int, size: int, top: int, kernel: int, stride: int, pad: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Writes the maxima along one axis into its second argument."""
    whole, partial, before = [], [], (slice(None),) * axis
    for shift in range(-pad, kernel - pad):
        first, end = max(0, -(shift // stride)), min(top, (size - 1 - shift) // stride + 1)
        cells = (*before, slice(first * stride + shift, (end - 1) * stride + shift + 1, stride))
        if (first, end) == (0, top):
            whole.append(cells)
        elif first < end:
            partial.append((cells, (*before, slice(first, end))))

    def pool(x: Tensor, y: Tensor) -> Tensor:
        if len(whole) > 1:
            torch.maximum(x[whole[0]], x[whole[1]], out=y)
        elif whole:
            y.copy_(x[whole[0]])
        else:
            y.fill_(-torch.inf)
        for cells in whole[2:]:
            torch.maximum(y, x[cells], out=y)
        for cells, windows in partial:
            place = y[windows]
            torch.maximum(place, x[cells], out=place)
        return y

    return pool


def cleaned_maxima(window: NativeWindow, lowest: float) -> Kernel:
    """For a small bottom, where a pass over it costs less than a look at the top."""
    settings = _arguments(window)
    return lambda _, x: torch.max_pool2d(x.nan_to_num(lowest, torch.inf, lowest), *settings)


def cleaned_maxima_and_indices(
    window: NativeWindow, lowest: float, save: Callable[..., None]
) -> Kernel:
    """For a GPU, where a look at the top would wait. The indices keep the bottom's layout."""
    settings = _arguments(window)

    def pool(ctx: object, x: Tensor) -> Tensor:
        cleaned = x.nan_to_num(lowest, torch.inf, lowest)
        y, index = torch.ops.aten.max_pool2d_with_indices.default(cleaned, *settings)
        save(ctx, index.masked_fill_(y == lowest, -1))
        return y

    return pool


def hopeful_maxima(
    window: NativeWindow,
    pool: Kernel,
    lowest: float,
    exact: Kernel,
    save: Callable[..., None] | None,
) -> Kernel:
    """`pool`'s maxima, unless one is NaN or `lowest`, where Caffe's differ and `exact` must run.

    Torch passes NaN on, so a look at the top saves a pass over the larger bottom. `save` is given
    the context and the indices.
    """
    settings = _arguments(window)

    def values(ctx: object, x: Tensor) -> Tensor:
        y = pool(ctx, x)
        return y if y.amin().item() > lowest else exact(ctx, x)

    def values_and_indices(ctx: object, x: Tensor) -> Tensor:
        y, index = torch.ops.aten.max_pool2d_with_indices.default(x, *settings)
        if save and y.amin().item() > lowest:
            save(ctx, index)
            return y
        return exact(ctx, x)

    return values_and_indices if save else values


def max_gradient(g: Tensor, index: Tensor, window: NativeWindow, shape: Shape) -> Tensor | None:
    """The bottom's diff, where torch's kernel can give it."""
    if not g.numel():
        return None
    # On CUDA each cell looks for the windows that chose it, so an index of -1 does no harm.
    if is_eager_on_gpu(g):
        index = index.contiguous(memory_format=_layout_after(index))
    elif not (is_eager_on_cpu(g) and int(index.amin()) >= 0):
        return None
    x = laid_out_like(index, shape, g.dtype)
    settings = _arguments(window)
    return torch.ops.aten.max_pool2d_with_indices_backward(g, x, *settings, index)


def laid_out_like(top: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A stand-in for the bottom, from which torch's backward kernels take shape and layout."""
    return torch.empty(shape, dtype=dtype, device=top.device, memory_format=_layout_after(top))


def _layout_after(top: Tensor) -> torch.memory_format:
    if is_eager_on_cpu(top):
        last = top.stride(1) == 1 or top.shape[2:] == (1, 1)
    else:
        last = is_eager_on_gpu(top) and top.stride(1) == 1 and not top.is_contiguous()
    return torch.channels_last if last else torch.contiguous_format
