"""Scale and Bias."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...core.fillers import Filler
from ...core.shapes import Shape, canonical_axis, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ...kernels import elementwise
from ...kernels.onednn import Kernel
from ..base import Diffs, Layer, Param
from ..context import Context
from ..forms import Form, holding, with_trailing_axes
from ..helpers import shape_from_axis
from ..plain import affine as plain
from ..registry import stock_layer


class _Broadcast(Layer):
    """Lines an operand up with the bottom, starting at `axis`. Size-1 axes do not stretch."""

    bottom_count = (1, 2)
    mixed_precision = "any"

    def _read(self, spec: Message, settings: Message) -> None:
        self._has_operand = len(spec.bottom) == 2
        self.axis: int = settings.axis
        self.num_axes: int = settings.num_axes
        self._learned_shape: Shape | None = None

    def _span(self, x: Shape, num_axes: int) -> Shape:
        if num_axes < -1:
            raise DefinitionError("num_axes must be -1 or more")
        axis = canonical_axis(self.axis, x)
        if axis + num_axes > len(x):
            raise ShapeError(f"{num_axes} axes from axis {axis} on do not fit in {show(x)}")
        self._learned_shape = x[axis:] if num_axes == -1 else x[axis : axis + num_axes]
        return self._learned_shape

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        operand = stored.get(0, (1,))
        if self.num_axes >= 0 and not self._has_operand:
            operand = (*shape_from_axis(self.num_axes, ()), *operand)[len(operand) :]
        return [shape_from_axis(self.axis, operand or (1,)), operand][: 1 + self._has_operand]

    def reshape(self, x: Shape, *operands: Shape) -> list[Shape]:
        if operands and self._learned_shape not in (None, operands[0]):
            raise ShapeError(
                f"the second bottom has shape {show(operands[0])}, but the bias has "
                f"{show(self._learned_shape or ())}"
            )
        operand = operands[0] if operands else self._learned_shape or ()
        axis = self._start(x, operand)
        if x[axis : axis + len(operand)] != operand:
            raise ShapeError(
                f"an operand of shape {show(operand)} does not match the bottom {show(x)} from "
                f"axis {axis} on"
            )
        return [x]

    def _start(self, x: Shape, operand: Shape) -> int:
        return canonical_axis(self.axis, x) if len(operand) else 0

    def _aligned_shape(self, operand: Shape, x: Shape) -> Shape:
        return (*operand, *[1] * (len(x) - self._start(x, operand) - len(operand)))

    def _align(self, operand: Tensor, x: Shape) -> Tensor:
        return operand.reshape(self._aligned_shape(operand.shape, x))

    def _goes_by_channel(self) -> bool:
        """Whether it has one learned value for all, or one for each channel."""
        shape = self._learned_shape or ()
        return not self._has_operand and (not shape or (self.axis == 1 and len(shape) == 1))

    def _sum_to(self, g: Tensor, operand: Shape) -> Tensor:
        start = self._start(g.shape, operand)
        axes = [*range(start), *range(start + len(operand), g.dim())]
        return g.sum(axes) if axes else g

    def _trailing(self, x: Shape, operand: Shape) -> int:
        return len(x) - self._start(x, operand) - len(operand) if operand else 0


@stock_layer("Scale")
class Scale(_Broadcast):
    """Multiplies by a learned factor or a second bottom, then adds an optional bias."""

    keeps_positions = True
    reads_inputs = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        settings = spec.scale_param
        self._read(spec, settings)
        self.bias_term: bool = settings.bias_term
        given = settings.HasField("filler")
        self._filler = Filler.from_message(settings.filler) if given else Filler(value=1)
        self._bias_filler = Filler.from_message(settings.bias_filler)

    def setup(self, x: Shape, factor: Shape | None = None) -> list[Param]:
        params = []
        if factor is None:
            params.append(Param("weight", self._span(x, self.num_axes), self._filler))
        if self.bias_term:
            shape = self._span(x, self.num_axes if factor is None else len(factor))
            params.append(Param("bias", shape, self._bias_filler))
        return params

    def forward(
        self, ctx: Context, x: Tensor, factor: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        factor = self._align(factor, x.shape)
        return x * factor if bias is None else self._align(bias, x.shape).addcmul(x, factor)

    def kernel(self, ctx: Context, x: Tensor, factor: Tensor, *bias: Tensor) -> Kernel | None:
        if 0 not in ctx.spare or x.dtype != factor.dtype:
            return None
        return elementwise.scaling_in_place(self._aligned_shape(factor.shape, x.shape))

    def affine(self, training: bool, *params: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self._goes_by_channel():
            return None
        return params[0], params[1] if self.bias_term else torch.zeros_like(params[0])

    def scales_channels(self) -> bool:
        return self._goes_by_channel() and bool(self._learned_shape)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, factor = ctx.inputs[:2]
        return (
            g * self._align(factor, g.shape) if ctx.needs[0] else None,
            self._sum_to(g * x, factor.shape) if ctx.needs[1] else None,
            self._sum_to(g, factor.shape) if self.bias_term and ctx.needs[2] else None,
        )

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form:
        shape = bottoms[1] if self._has_operand else tuple(params[0].shape)
        trailing = self._trailing(bottoms[0], shape)
        if not self._has_operand:
            tensors = dict(zip(("weight", "bias"), params, strict=False))
            return holding(plain.Scale(shape, trailing, self.bias_term), **tensors)
        offsets = [holding(plain.Bias(shape, trailing), bias=bias) for bias in params]
        return [lambda x, factor: x * with_trailing_axes(factor, trailing), *offsets]


@stock_layer("Bias")
class Bias(_Broadcast):
    """Adds a learned bias or a second bottom."""

    keeps_positions = True
    makes_new_top = True

    def __init__(self, spec: Message) -> None:
        self._read(spec, spec.bias_param)
        self._filler = Filler.from_message(spec.bias_param.filler)

    def setup(self, x: Shape, bias: Shape | None = None) -> list[Param]:
        return [Param("bias", self._span(x, self.num_axes), self._filler)] if bias is None else []

    def forward(self, ctx: Context, x: Tensor, bias: Tensor) -> Tensor:
        return x + self._align(bias, x.shape)

    def affine(self, training: bool, *params: Tensor) -> tuple[Tensor, Tensor] | None:
        return (torch.ones_like(params[0]), params[0]) if self._goes_by_channel() else None

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return g, self._sum_to(g, ctx.shapes[1]) if ctx.needs[1] else None

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form:
        shape = bottoms[1] if self._has_operand else tuple(params[0].shape)
        trailing = self._trailing(bottoms[0], shape)
        if self._has_operand:
            return lambda x, bias: x + with_trailing_axes(bias, trailing)
        return holding(plain.Bias(shape, trailing), bias=params[0])
