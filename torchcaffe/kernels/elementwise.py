"""Kernels for layers that work on each value by itself."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .onednn import Kernel


def rectifier(like: Tensor, slope: float, in_place: bool, finite: bool, any_zero: bool) -> Kernel:
    """Caffe's ReLU. It multiplies even by a slope of 0, so -inf gives NaN. It never gives -0."""
    if finite and not slope:
        relu = torch.relu_ if in_place else torch.relu
        return lambda _, x: relu(x)
    leaky: Callable[..., Tensor] = F.leaky_relu_ if in_place else torch._C._nn.leaky_relu
    if slope or any_zero:
        return lambda _, x: leaky(x, slope)
    zero = like.new_zeros(())  # a Python number would be made into a tensor on each call
    return lambda _, x: leaky(x, 0.0).add_(zero)


def fixed_prelu(x: Tensor, slope: Tensor) -> Kernel:
    aligned = slope.reshape(1, -1, *[1] * (x.dim() - 2))
    return lambda _, x, unused: torch._prelu_kernel(x, aligned)


def dropout(ratio: float, save: Callable[..., None]) -> Kernel:
    """Torch's own, for CUDA. On the CPU it draws five times more slowly than `rand`."""

    def drop(ctx: object, x: Tensor) -> Tensor:
        y, kept = torch.native_dropout(x, ratio, True)
        save(ctx, kept)
        return y

    return drop


def scaling_in_place(aligned: tuple[int, ...]) -> Kernel:
    """x * factor + bias, with both operands reshaped to `aligned`."""

    def scale(_: object, x: Tensor, factor: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None:
            return x.mul_(factor.reshape(aligned))
        return torch.addcmul(bias.reshape(aligned), x, factor.reshape(aligned), out=x)

    return scale


def sum_into(spare: int) -> Kernel:
    """The sum of two bottoms, in the memory of the one at that position."""
    return (lambda _, a, b: b.add_(a)) if spare else (lambda _, a, b: a.add_(b))
