"""Convolutions over one to three spatial axes, and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.precision import NARROW_TYPES, is_tf32_allowed
from ..core.shapes import Shape, count
from . import onednn
from .modes import is_eager_on_cpu, is_eager_on_gpu, is_on_gpu
from .onednn import Kernel

# In channels_last, each call lays the weights out anew. That pays unless they dwarf the input.
_MOST_WEIGHTS_PER_VALUE = 16
_by_im2col = torch._C._nn.thnn_conv2d  # type: ignore[attr-defined]


class Sliding(NamedTuple):
    """How a kernel moves over a bottom."""

    stride: Shape
    pad: Shape
    dilation: Shape
    groups: int
    transposed: bool

    def fits(self, weight: Shape, x: Shape) -> bool:
        """Whether the kernel lies within the padded input, as torch requires."""
        axes = zip(weight[2:], self.dilation, x[2:], self.pad, strict=True)
        return self.transposed or all((k - 1) * d < size + 2 * pad for k, d, size, pad in axes)

    def is_pointwise(self, weight: Shape) -> bool:
        """Whether it multiplies each pixel by one matrix."""
        return count([*weight[2:], *self.stride, self.groups]) == 1 and not any(self.pad)

    def work(self, weight: Shape, x: Shape) -> int:
        """About how many multiply-adds it takes."""
        positions = count(x[2:]) if self.transposed else -(-count(x[2:]) // count(self.stride))
        return x[0] * positions * count(weight)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, how: Sliding) -> Tensor:
    """Torch's own convolution. On CUDA it is kept from TF32, which costs about three digits."""
    stride, pad, dilation, groups, transposed = how
    if x.is_cuda and not is_tf32_allowed():
        return convolve_without_tf32(x, weight, bias, how)
    if transposed:
        spread = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(stride) - 1]
        return spread(x, weight, bias, stride, pad, 0, groups, dilation)
    gather = (F.conv1d, F.conv2d, F.conv3d)[len(stride) - 1]
    return gather(x, weight, bias, stride, pad, dilation, groups)


def convolve_without_tf32(x: Tensor, weight: Tensor, bias: Tensor | None, how: Sliding) -> Tensor:
    stride, pad, dilation, groups, transposed = how
    cudnn = torch.backends.cudnn
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    flags = (cudnn.benchmark, repeatable, cudnn.enabled, False)
    no_output_pad = (0,) * len(stride)
    return torch._convolution(
        x, weight, bias, stride, pad, dilation, transposed, no_output_pad, groups, *flags
    )


def quickest(x: Tensor, weight: Tensor, how: Sliding) -> Kernel | None:
    """A kernel of the bottom, the weight and any bias, for these shapes and this device."""
    if _suits_tensor_cores(x):
        last = torch.channels_last
        return lambda _, x, weight, bias=None: convolve(_laid_out(x, last), weight, bias, how)
    if not x.is_cpu or x.dim() != 4 or x.dtype != weight.dtype:
        return None
    stride, pad, dilation, groups, transposed = how
    size, work = tuple(weight.shape[2:]), how.work(weight.shape, x.shape)
    if _is_small(x, weight, how):
        if _is_one_window(x, weight, how):
            return _one_window
        return lambda _, x, weight, bias=None: _by_im2col(x, weight, size, bias, stride, pad)
    in_onednn = not transposed and onednn.serves(weight, work * count(stride))
    if in_onednn and groups == 1 and size == (1, 1) and pad == (0, 0):
        return lambda _, x, weight, bias=None: _each_pixel(x, weight, bias, stride)
    layout = _best_layout(x, weight)
    if in_onednn:  # left to choose, torch passes oneDNN over for a single small picture
        return lambda _, x, weight, bias=None: torch.mkldnn_convolution(
            _laid_out(x, layout), weight, bias, pad, stride, dilation, groups
        )
    return lambda _, x, weight, bias=None: convolve(_laid_out(x, layout), weight, bias, how)


def with_fixed_weights(x: Tensor, weight: Tensor, bias: Tensor, how: Sliding) -> Kernel:
    """A kernel of the bottom alone."""
    kernel, size, (stride, pad, *_) = quickest(x, weight, how), tuple(weight.shape[2:]), how
    if kernel is None:
        return lambda _, x, *unused: convolve(x, weight, bias, how)
    if not _is_small(x, weight, how):
        return lambda ctx, x, *unused: kernel(ctx, x, weight, bias)
    if _is_one_window(x, weight, how):
        rows = weight.flatten(1)
        return lambda _, x, *unused: bias.addmv(rows, x.flatten()).view(1, -1, 1, 1)
    return lambda _, x, *unused: _by_im2col(x, weight, size, bias, stride, pad)


def _suits_tensor_cores(x: Tensor) -> bool:
    """They work with the channels last, and cuDNN would transpose any other layout on each call."""
    return x.dim() == 4 and x.dtype in NARROW_TYPES and is_on_gpu(x)


def _is_small(x: Tensor, weight: Tensor, how: Sliding) -> bool:
    """Whether Caffe's own way, im2col and a product, is the quickest."""
    is_dense = how.groups == 1 and how.dilation == (1, 1) and not how.transposed
    return is_dense and how.work(weight.shape, x.shape) < onednn.LEAST_WORK


def _is_one_window(x: Tensor, weight: Tensor, how: Sliding) -> bool:
    return x.shape[0] == 1 and weight.shape[2:] == x.shape[2:] and how.pad == (0, 0)


def _one_window(_: object, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, values = weight.flatten(1), x.flatten()
    return (rows.mv(values) if bias is None else bias.addmv(rows, values)).view(1, -1, 1, 1)


def _each_pixel(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape) -> Tensor:
    """Multiplies each pixel by one matrix, which then needs no new layout."""
    pixels = x if stride == (1, 1) else x[:, :, :: stride[0], :: stride[1]]
    y = onednn.fused_linear(pixels.permute(0, 2, 3, 1), weight.flatten(1), bias)
    return y.permute(0, 3, 1, 2)


def _best_layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    dwarfed = weight.numel() > _MOST_WEIGHTS_PER_VALUE * x.numel()
    return torch.contiguous_format if dwarfed else torch.channels_last


def _laid_out(x: Tensor, layout: torch.memory_format) -> Tensor:
    # `contiguous` would leave one channel as it is, and the top would not be channels_last.
    return x.to(memory_format=layout) if layout == torch.channels_last else x.contiguous()


def gradients(
    g: Tensor, x: Tensor, weight: Tensor, how: Sliding, mask: Sequence[bool]
) -> Sequence[Tensor]:
    """The diffs of the bottom, the weight and the bias; valid where `mask` is set."""
    if x.is_cpu and count(weight.shape[2:]) == 1 and max(how.stride) > 1:
        return _strided_point_gradients(g, x, weight, how, mask)
    stride, pad, dilation, groups, transposed = how
    if x.dim() == 4 and is_eager_on_cpu(g):
        x = _laid_out(x, _best_layout(x, weight))
    elif is_eager_on_gpu(g) and _suits_tensor_cores(x):
        x = _laid_out(x, torch.channels_last)
    elif x.is_cpu and torch.is_grad_enabled():
        # A second derivative swaps stride and dilation, and so could meet the fault below.
        g, x, weight = g.contiguous(), x.contiguous(), weight.contiguous()
    # For a transposed one, oneDNN adds the bias's terms one by one, and loses three digits.
    sums_bias = mask[2] and transposed
    wanted = (*mask[:2], mask[2] and not transposed)
    arguments = (stride, pad, dilation, transposed, (0,) * len(stride), groups, wanted)
    dx, dw, db = torch.ops.aten.convolution_backward(g, x, weight, [g.shape[1]], *arguments)
    return dx, dw, g.sum([0, *range(2, g.dim())]) if sums_bias else db


def _strided_point_gradients(
    g: Tensor, x: Tensor, weight: Tensor, how: Sliding, mask: Sequence[bool]
) -> Sequence[Tensor]:
    """Picks the cells that a 1x1 kernel meets, and then takes no strides.

    Given such strides in channels_last, oneDNN's weight gradient writes past its buffer.
    """
    ones = (1,) * len(how.stride)
    unstrided = how._replace(stride=ones, pad=(0,) * len(ones), dilation=ones)
    wide = g if how.transposed else x
    margins = [n for pad in reversed(how.pad) for n in (pad, pad)]
    padded = F.pad(wide, margins) if any(margins) else wide
    met = tuple(slice(None, None, stride) for stride in (1, 1, *how.stride))
    if how.transposed:
        dx, dw, _ = gradients(padded[met], x, weight, unstrided, (*mask[:2], False))
        return dx, dw, g.sum([0, *range(2, g.dim())]) if mask[2] else g
    dx, dw, db = gradients(g, padded[met], weight, unstrided, mask)
    if mask[0]:
        spread = dx.new_empty(padded.shape)
        if dx.dim() == 4 and is_eager_on_cpu(dx) and dx.stride(1) == 1:
            spread = torch.empty_like(spread, memory_format=torch.channels_last)
        spread.zero_()[met] = dx
        dx = F.pad(spread, [-n for n in margins]) if any(margins) else spread
    return dx, dw, db
