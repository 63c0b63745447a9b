"""Kernels for BatchNorm, LRN and Softmax."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .modes import is_eager_on_cpu, is_transforming


def normalise_in_place(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    out = (x, x.new_empty(0), x.new_empty(0))
    return torch.native_batch_norm(x, None, None, mean, variance, False, 0.0, eps, out=out)[0]


def batch_gradients(
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    scale: Tensor | None,
    needs: Sequence[bool],
) -> Sequence[Any]:
    """The diffs of the bottom, the scale and the bias, under the batch's own statistics."""
    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or is_transforming()):
        return differentiable_gradients(g, x, mean, inverse_std, scale)
    # Given channels_last and an axis of size 1, torch's kernel mixes the layouts up, silently.
    last = is_eager_on_cpu(g) and g.dim() == 4 and 1 not in g.shape and x.stride(1) == 1
    layout = torch.channels_last if last else torch.contiguous_format
    g, x = (tensor.contiguous(memory_format=layout) for tensor in (g, x))
    return torch.ops.aten.native_batch_norm_backward(
        g, x, scale, None, None, mean, inverse_std, True, 0.0, needs
    )


def differentiable_gradients(
    g: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, scale: Tensor | None
) -> Sequence[Tensor]:
    """Torch's kernel has no derivative by the statistics that it is given."""
    axes, by_channel = [0, *range(2, g.dim())], (-1, *[1] * (g.dim() - 2))
    normal = (x - mean.view(by_channel)) * inverse_std.view(by_channel)
    factor = inverse_std if scale is None else inverse_std * scale
    within = g - g.mean(axes, keepdim=True) - normal * (g * normal).mean(axes, keepdim=True)
    return within * factor.view(by_channel), (g * normal).sum(axes), g.sum(axes)


def channel_sums(x: Tensor, size: int) -> Tensor:
    """For each channel, the sum over the `size` channels around it."""
    half, channels = size // 2, x.shape[1]
    if not is_eager_on_cpu(x):
        padded = F.pad(x, (0, 0, 0, 0, half, half))
        parts = [padded.narrow(1, start, channels) for start in range(size)]
        return sum(parts[1:], parts[0])
    total = x.clone()
    for shift in range(1, min(half + 1, channels)):
        total[:, shift:].add_(x[:, :-shift])
        total[:, :-shift].add_(x[:, shift:])
    return total


def inverse_power(base: Tensor, beta: float) -> Tensor:
    """base^-beta. The usual beta needs only square roots, which are far faster."""
    if beta != 0.75:
        return base.pow(-beta)
    root = base.rsqrt()
    return root.sqrt().mul_(root) if is_eager_on_cpu(root) else root.sqrt() * root


def softmax_gradient(g: Tensor, y: Tensor, axis: int) -> Tensor:
    return torch.ops.aten._softmax_backward_data(g, y, axis, g.dtype)
