"""Transpose, Reverse and ReverseTime, from CTPN and caffe_ocr."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...helpers import copied
from ...registry import fork_layer
from ...stock.labels import read_indices


@fork_layer("Transpose", block="transpose_param")
class Transpose(Layer):
    """CTPN's and caffe_ocr's. Axis i of the top is axis `dim[i]` of the bottom."""

    allows_in_place = False
    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.dim: tuple[int, ...] = tuple(spec.transpose_param.dim)
        if not self.dim or sorted(self.dim) != list(range(len(self.dim))):
            raise DefinitionError(f"dim must name each axis once, from 0, but is {show(self.dim)}")

    def reshape(self, x: Shape) -> list[Shape]:
        if len(x) != len(self.dim):
            raise ShapeError(f"dim {show(self.dim)} must name each axis of shape {show(x)}")
        return [tuple(x[axis] for axis in self.dim)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return copied(x.permute(self.dim))

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g.permute([self.dim.index(axis) for axis in range(g.dim())])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: x.permute(*self.dim).contiguous()


@fork_layer("Reverse", block="reverse_param")
class Reverse(Layer):
    """CTPN's and caffe_ocr's. Flips one axis, by default the first."""

    allows_in_place = False
    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.axis: int = spec.reverse_param.axis
        if self.axis < 0:
            raise DefinitionError("axis must be 0 or more")

    def reshape(self, x: Shape) -> list[Shape]:
        if self.axis >= len(x):
            raise ShapeError(f"shape {show(x)} has no axis {self.axis}")
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.flip(self.axis)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g.flip(self.axis)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: x.flip(self.axis)


@fork_layer("ReverseTime", block="reverse_time_param")
class ReverseTime(Layer):
    """caffe_ocr's. Flips each stream of (T, N, ...) within its length; the rest is copied, or 0."""

    bottom_count = (2, 2)
    allows_in_place = False
    reads_inputs = True
    refused_bottoms = unforced_bottoms = (1,)

    def __init__(self, spec: Message) -> None:
        self.copy_remaining: bool = spec.reverse_time_param.copy_remaining

    def reshape(self, x: Shape, lengths: Shape) -> list[Shape]:
        if len(x) < 2 or lengths != x[1:2]:
            raise ShapeError(f"the bottoms must be (T, N, ...) and (N): {show(x)}, {show(lengths)}")
        return [x]

    def forward(self, ctx: Context, x: Tensor, lengths: Tensor) -> Tensor:
        length = read_indices(lengths, x.shape[0] + 1, noun="length")
        steps = torch.arange(x.shape[0], device=x.device)[:, None]
        spread = (*x.shape[:2], *[1] * (x.dim() - 2))
        inside = steps < length.safe
        sources = torch.where(inside, length.safe - 1 - steps, steps).view(spread)
        y = x.gather(0, sources.expand(x.shape))
        return length.flag(y if self.copy_remaining else torch.where(inside.view(spread), y, 0))

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return self.forward(ctx, g, ctx.inputs[1])
