"""Permute."""

from collections.abc import Sequence

from torch import Tensor

from .....core.shapes import Shape, show
from .....errors import DefinitionError, ShapeError
from .....formats.schema import Message
from ....base import Layer
from ....context import Context
from ....forms import Form
from ....helpers import copied
from ....registry import fork_layer


@fork_layer("Permute", block="permute_param")
class Permute(Layer):
    """SSD's. Axis i of the top is axis `order[i]` of the bottom; unlisted axes follow in order."""

    allows_in_place = False
    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.order: tuple[int, ...] = tuple(spec.permute_param.order)
        if len(set(self.order)) < len(self.order):
            raise DefinitionError(f"order {show(self.order)} must name each axis at most once")

    def reshape(self, x: Shape) -> list[Shape]:
        if any(axis >= len(x) for axis in self.order):
            raise ShapeError(f"order {show(self.order)} names an axis that shape {show(x)} lacks")
        return [tuple(x[axis] for axis in self._axes(len(x)))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return copied(x.permute(self._axes(x.dim())))

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        axes = self._axes(g.dim())
        return g.permute([axes.index(axis) for axis in range(g.dim())])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        axes = self._axes(len(bottoms[0]))
        return lambda x: x.permute(*axes).contiguous() if axes else x.clone()

    def _axes(self, count: int) -> list[int]:
        return [*self.order, *[axis for axis in range(count) if axis not in self.order]]
