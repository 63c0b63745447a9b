"""happynear's Flip, with which a face and its mirror image share a net."""

from collections.abc import Sequence

from torch import Tensor

from ....core.shapes import Shape, legacy_shape
from ....formats.schema import Message
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...registry import fork_layer


@fork_layer("Flip", block="flip_param")
class Flip(Layer):
    """happynear's. Mirrors the width, by default, or the height, or both."""

    allows_in_place = False
    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.flip_height: bool = spec.flip_param.flip_height
        self.flip_width: bool = spec.flip_param.flip_width

    def reshape(self, x: Shape) -> list[Shape]:
        legacy_shape(x)
        return [x]

    def _axes(self, rank: int) -> list[int]:
        return [axis for axis in [2] * self.flip_height + [3] * self.flip_width if axis < rank]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        axes = self._axes(x.dim())
        return x.flip(axes) if axes else x.clone()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return self.forward(ctx, g)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        axes = self._axes(len(bottoms[0]))
        return (lambda x: x.flip(axes)) if axes else (lambda x: x.clone())
