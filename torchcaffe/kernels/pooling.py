"""Kernels for pooling, on windows that are the same in torch as in Caffe."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.shapes import Shape
from .modes import is_eager_on_cpu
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
    if not (is_eager_on_cpu(g) and g.numel() and int(index.amin()) >= 0):
        return None
    x = laid_out_like(index, shape, g.dtype)
    settings = _arguments(window)
    return torch.ops.aten.max_pool2d_with_indices_backward(g, x, *settings, index)


def laid_out_like(top: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A stand-in for the bottom, from which torch's backward kernels take shape and layout."""
    last = is_eager_on_cpu(top) and (top.stride(1) == 1 or top.shape[2:] == (1, 1))
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=top.device, memory_format=layout)
