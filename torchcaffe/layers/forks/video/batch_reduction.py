"""yjxiong's BatchReduction, with which TSN and UntrimmedNet join their segments' scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, canonical_axis, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, enum_name
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...registry import fork_layer


@fork_layer("BatchReduction", block="batch_reduction_param")
class BatchReduction(Layer):
    """SUM, MEAN or the mean of the TOPK along one axis; in parts of `level`²; `pos`, a diagonal."""

    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.batch_reduction_param
        rule = settings.reduction_param
        self.operation = enum_name(rule, "operation")
        self.axis: int = rule.axis
        self.k: int = rule.k
        self.pos: bool = settings.pos
        self.level = tuple(settings.level) if list(settings.level) != [1] else ()
        self._parts = [level**2 for level in self.level]
        self._has_coeff: bool = rule.coeff != 1
        if self.operation in ("ASUM", "SUMSQ"):
            raise DefinitionError("its operation must be SUM, MEAN or TOPK, as in its fork")
        if min(self.k, *self.level, 1) < 1:
            raise DefinitionError("k and each level must be above 0")
        if self.pos + (self.operation == "TOPK") + (len(self.level) > 1) > 1:
            raise DefinitionError("give only one of TOPK, pos and several levels")

    def caution(self, x: Shape) -> str | None:
        return "as in its fork, it does not read 'coeff'" if self._has_coeff else None

    def reshape(self, x: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, x)
        size, least = x[axis], self.k if self.operation == "TOPK" else 1
        if self.level and sum(self._parts) != size:
            raise ShapeError(f"its levels need {sum(self._parts)} on axis {axis} of {show(x)}")
        if size < least:
            raise ShapeError(f"it needs {least} or more values on axis {axis} of {show(x)}")
        if self.pos and x[axis + 1 : axis + 2] != (size,):
            raise ShapeError(f"pos needs equal sizes on axes {axis} and {axis + 1} of {show(x)}")
        return [(*x[:axis], *[len(self.level)] * bool(self.level), *x[axis + 1 + self.pos :])]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        axis = canonical_axis(self.axis, x.shape)
        if self.operation == "TOPK" and ctx.needs[0]:
            ctx.save(x.topk(self.k, axis).indices)
        return self._reduce(x, axis)

    def _reduce(self, x: Tensor, axis: int) -> Tensor:
        if self.pos:
            x = x.diagonal(0, axis, axis + 1).movedim(-1, axis)
        if self.operation == "TOPK":
            x = x.topk(self.k, axis)[0]
        reduce = torch.sum if self.operation == "SUM" else torch.mean
        if len(self.level) < 2:
            return reduce(x, axis, keepdim=bool(self.level))
        parts = x.split(self._parts, axis)
        return torch.stack([reduce(parts[i], axis) for i in range(len(self.level))], axis)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        shape = ctx.shapes[0]
        axis = canonical_axis(self.axis, shape)
        g = g if self.level else g.unsqueeze(axis)
        if self.operation == "TOPK":
            chosen = ctx.saved[0]
            return g.new_zeros(shape).scatter(axis, chosen, (g / self.k).expand(chosen.shape))
        parts = []
        for part, size in zip(g.split(1, axis), self._parts or [shape[axis]], strict=True):
            share = part / size if self.operation == "MEAN" else part
            parts.append(share.expand(*g.shape[:axis], size, *g.shape[axis + 1 :]))
        diff = torch.cat(parts, axis)
        return diff.movedim(axis, -1).diag_embed(0, axis, axis + 1) if self.pos else diff

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        axis = canonical_axis(self.axis, bottoms[0])
        return lambda x: self._reduce(x, axis)
