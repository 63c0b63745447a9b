"""Reduction."""

from collections.abc import Sequence

from torch import Tensor

from ...core.shapes import Shape, canonical_axis, count
from ...formats.schema import Message, enum_name
from ..base import Layer
from ..context import Context
from ..forms import Form
from ..registry import stock_layer


@stock_layer("Reduction")
class Reduction(Layer):
    """SUM, ASUM, SUMSQ or MEAN over every axis from `axis` on, times `coeff`."""

    def __init__(self, spec: Message) -> None:
        self.operation = enum_name(spec.reduction_param, "operation")
        self.axis: int = spec.reduction_param.axis
        self.coeff: float = spec.reduction_param.coeff
        self.reads_inputs = self.operation in ("ASUM", "SUMSQ")

    def reshape(self, x: Shape) -> list[Shape]:
        return [x[: canonical_axis(self.axis, x)]]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        x = x.flatten(self.axis)
        if self.reads_inputs:
            x = x.abs() if self.operation == "ASUM" else x.square()
        return (x.mean(-1) if self.operation == "MEAN" else x.sum(-1)) * self.coeff

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        reduced = ctx.shapes[0][g.dim() :]
        g = g.reshape((*g.shape, *[1] * len(reduced))) * self.coeff
        if self.reads_inputs:
            x = ctx.inputs[0]
            return g * (x.sign() if self.operation == "ASUM" else 2 * x)
        return (g / count(reduced) if self.operation == "MEAN" else g).expand(ctx.shapes[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        axes = list(range(canonical_axis(self.axis, bottoms[0]), len(bottoms[0])))

        def reduce(x: Tensor) -> Tensor:
            if self.reads_inputs:
                x = x.abs() if self.operation == "ASUM" else x.square()
            x = x.mean(axes) if self.operation == "MEAN" else x.sum(axes)
            return x if self.coeff == 1 else x * self.coeff

        return reduce
