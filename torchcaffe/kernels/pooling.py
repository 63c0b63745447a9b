"""Kernels for pooling, on windows that are the same in torch as in Caffe."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.shapes import Shape
from .modes import is_eager_on_cpu, is_eager_on_gpu
from .onednn import Kernel

FEW_VALUES = 2**11
NativeWindow = tuple[Shape, Shape, Shape, bool]  # kernel, stride, pad, and whether sizes round up


def _arguments(window: NativeWindow) -> tuple[Shape, Shape, Shape, Shape, bool]:
    """As torch's max pooling takes them, with a dilation of 1."""
    kernel, stride, pad, round_up = window
    return kernel, stride, pad, (1, 1), round_up


def maxima(window: NativeWindow) -> Kernel:
    settings = _arguments(window)
    return lambda _, x: torch.max_pool2d(x, *settings)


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
    window: NativeWindow, lowest: float, exact: Kernel, save: Callable[..., None] | None
) -> Kernel:
    """Torch's maxima, unless one is NaN or `lowest`, where Caffe's differ and `exact` must run.

    Torch passes NaN on, so a look at the top saves a pass over the larger bottom. `save` is given
    the context and the indices.
    """
    settings = _arguments(window)

    def values(ctx: object, x: Tensor) -> Tensor:
        y = torch.max_pool2d(x, *settings)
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
