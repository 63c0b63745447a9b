"""oneDNN's private operators, for the CPU. They have no gradients; each use has a plain path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.shapes import Shape
from .modes import is_eager_on_cpu

Kernel = Callable[..., Any]

# Below this many multiply-adds, setting a oneDNN kernel up takes longer than the work.
LEAST_WORK = 2**20
_FEW_CHANNELS = 4  # a copy whose inner loop is over so few takes thrice as long
_OPERATORS = (
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_linear_pointwise",
    "_reorder_convolution_weight",
    "_reorder_linear_weight",
)
_ops = torch.ops.mkldnn
DTYPES: tuple[torch.dtype, ...] = ()
if torch.backends.mkldnn.is_available() and all(hasattr(_ops, name) for name in _OPERATORS):
    DTYPES = (torch.float32, torch.bfloat16)[: 1 + _ops._is_mkldnn_bf16_supported()]


class Rectifier(NamedTuple):
    """x above 0, else slope * x; then no more than `ceiling`."""

    slope: float = 0.0
    ceiling: float | None = None


def is_enabled() -> bool:
    return torch.compiler.is_compiling() or torch._C._get_mkldnn_enabled()


def serves(weight: Tensor, work: int) -> bool:
    return work >= LEAST_WORK and weight.is_cpu and weight.dtype in DTYPES and is_enabled()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On AMD processors, MKL's product is half as fast as oneDNN's."""
    plain = not (is_eager_on_cpu(x) and is_eager_on_cpu(weight) and x.dtype == weight.dtype)
    if plain or not serves(weight, x.numel() * weight.shape[0]):
        return F.linear(x, weight, bias)
    return fused_linear(x, weight, bias)


def fused_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, ending: Rectifier | None = None
) -> Tensor:
    """An ending turns NaN into 0."""
    return _ops._linear_pointwise.default(x, weight, bias, *_in_onednns_words(ending))


def packed_linear(weight: Tensor, bias: Tensor | None, ending: Rectifier | None) -> Kernel:
    """For weights that never change: they are laid out once, not on each call."""
    packed = _ops._reorder_linear_weight(weight)
    return lambda _, x, *unused: fused_linear(x.flatten(1), packed, bias, ending)


def packed_pixels(weight: Tensor, bias: Tensor, bottom: Shape, ending: Rectifier | None) -> Kernel:
    """A 1x1 convolution as a matrix product, which takes half as long to set up."""
    (batch, channels, height, width), outputs = bottom, len(weight)
    rows = (batch * height * width, channels), (channels, 1)
    strides = (height * width * outputs, 1, width * outputs, outputs)
    top = (batch, outputs, height, width), strides
    packed = _ops._reorder_linear_weight(weight.flatten(1).contiguous(), rows[0][0])
    multiply, arguments = _ops._linear_pointwise.default, (packed, bias, *_in_onednns_words(ending))
    return lambda _, x, *unused: multiply(
        channels_last(x).as_strided(*rows), *arguments
    ).as_strided(*top)


def packed_convolution(
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Shape, Shape, Shape, int],
    bottom: Shape,
    ending: Rectifier | None,
    adds: bool,
    may_overwrite: bool,
) -> Kernel:
    """`ending(convolution(x) + other)`, for bottoms of one shape, on which the layout depends.

    The settings are pad, stride, dilation and groups. After a sum, only a plain ReLU can end it.
    """
    weight = weight.contiguous(memory_format=torch.channels_last)
    arguments = (_ops._reorder_convolution_weight(weight, *settings, bottom), bias, *settings)
    words = _in_onednns_words(ending)
    if not adds:
        convolve = _ops._convolution_pointwise.default
        return lambda _, x, *unused: convolve(channels_last(x), *arguments, *words)
    # The form that is not in place fails on packed weights in torch 2.11.
    add_to = _ops._convolution_pointwise_.binary
    rest = (*arguments, "add", 1.0, *(words if ending else (None, [], None)))
    return lambda _, x, other, *unused: add_to(
        channels_last(other, copy=not may_overwrite), channels_last(x), *rest
    )


def channels_last(x: Tensor, copy: bool = False) -> Tensor:
    if x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last) and not copy:
        return x
    y = torch.empty_like(x, memory_format=torch.channels_last)
    if x.shape[1] > _FEW_CHANNELS or x.stride(1) == 1:
        return y.copy_(x)
    for place, plane in zip(y.unbind(1), x.unbind(1), strict=True):
        place.copy_(plane)
    return y


def _in_onednns_words(ending: Rectifier | None) -> tuple[str, list[float], str]:
    if ending is None:
        return "none", [], ""
    if ending.ceiling is not None:
        return "hardtanh", [0.0, ending.ceiling], ""
    return ("leaky_relu", [ending.slope], "") if ending.slope else ("relu", [], "")
