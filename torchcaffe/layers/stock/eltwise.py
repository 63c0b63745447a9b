"""Eltwise."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ...core.shapes import Shape, require_same
from ...errors import DefinitionError
from ...formats.schema import Message, enum_name
from ...kernels import elementwise
from ...kernels.onednn import Kernel
from ..base import MANY, Diffs, Layer
from ..context import Context
from ..forms import Form
from ..registry import stock_layer


@stock_layer("Eltwise")
class Eltwise(Layer):
    """SUM with coefficients, PROD with either gradient, and MAX. No broadcasting."""

    keeps_positions = True
    bottom_count = (2, MANY)
    makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        settings = spec.eltwise_param
        self.operation = enum_name(settings, "operation")
        if len(settings.coeff) not in (0, len(spec.bottom)):
            raise DefinitionError("give one coeff for each bottom, or none")
        if settings.coeff and self.operation == "PROD":
            raise DefinitionError("PROD takes no coeff")
        self.coeff = tuple(settings.coeff) or (1.0,) * len(spec.bottom)
        self.stable_prod_grad = settings.stable_prod_grad
        self.reads_inputs = self.operation == "PROD"
        self.reads_tops = self.reads_inputs and not self.stable_prod_grad

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        require_same(bottoms)
        return [bottoms[0]]

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        if self.operation == "PROD":
            return reduce(torch.mul, bottoms)
        if self.operation == "MAX":
            return _maximum(ctx, bottoms)
        total = bottoms[0] if self.coeff[0] == 1 else bottoms[0] * self.coeff[0]
        for x, coeff in zip(bottoms[1:], self.coeff[1:], strict=True):
            total = total + x if coeff == 1 else total.add(x, alpha=coeff)
        return total

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return [self._diff(ctx, g, i) if need else None for i, need in enumerate(ctx.needs)]

    def kernel(self, ctx: Context, *bottoms: Tensor) -> Kernel | None:
        in_place = ctx.spare and self.adds_two_bottoms() and bottoms[0].dtype == bottoms[1].dtype
        return elementwise.sum_into(ctx.spare[-1]) if in_place else None

    def adds_two_bottoms(self) -> bool:
        return self.operation == "SUM" and self.coeff == (1, 1)

    def top_bound(self, largest: float) -> float:
        if self.operation == "PROD":
            return math.inf
        return largest * sum(map(abs, self.coeff)) if self.operation == "SUM" else largest

    def _diff(self, ctx: Context, g: Tensor, index: int) -> Tensor:
        if self.operation == "SUM":
            return g if self.coeff[index] == 1 else g * self.coeff[index]
        if self.operation == "MAX":
            return torch.where(ctx.saved[0] == index, g, 0)
        if self.stable_prod_grad:
            return reduce(torch.mul, [x for i, x in enumerate(ctx.inputs) if i != index]) * g
        return ctx.tops[0] / ctx.inputs[index] * g

    def describe(self) -> dict[str, object]:
        weighted = self.operation == "SUM" and set(self.coeff) != {1}
        return {"operation": self.operation, **({"coeff": self.coeff} if weighted else {})}

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if self.operation != "SUM":
            return lambda *xs: reduce(
                operator.mul if self.operation == "PROD" else torch.maximum, xs
            )
        return lambda *xs: reduce(
            operator.add, (x if c == 1 else c * x for x, c in zip(xs, self.coeff, strict=True))
        )


def _maximum(ctx: Context, bottoms: tuple[Tensor, ...]) -> Tensor:
    # Caffe's comparisons are strict and start from bottom 1, so ties go to 1, 0, 2, 3, ...
    best = bottoms[1]
    winner = torch.ones((), dtype=torch.int32, device=best.device)
    for index in (0, *range(2, len(bottoms))):
        wins = bottoms[index] > best
        best = torch.where(wins, bottoms[index], best)
        if any(ctx.needs):
            winner = torch.where(wins, index, winner)
    ctx.save(winner)
    return best
