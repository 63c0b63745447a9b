"""SENet's Axpy."""

from collections.abc import Sequence

from torch import Tensor

from ....core.shapes import Shape, count, require_same, show
from ....errors import ShapeError
from ...base import Diffs, Layer
from ...context import Context
from ...forms import Form, with_trailing_axes
from ...registry import fork_layer


@fork_layer("Axpy")
class Axpy(Layer):
    """a * x + y, where a has one value for each channel of each item."""

    bottom_count = (3, 3)
    reads_inputs = True

    def reshape(self, a: Shape, x: Shape, y: Shape) -> list[Shape]:
        require_same([x, y])
        if len(x) < 2 or a[:2] != x[:2] or count(a[2:]) != 1:
            raise ShapeError(
                f"the first bottom needs one value for each channel of each item of {show(x)}, "
                f"but has shape {show(a)}"
            )
        return [x]

    def forward(self, ctx: Context, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return y.addcmul(_spread(a, x), x)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        a, x, _ = ctx.inputs
        da = (g * x).reshape(*x.shape[:2], -1).sum(2).view(a.shape) if ctx.needs[0] else None
        return da, g * _spread(a, x) if ctx.needs[1] else None, g

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        extra = len(bottoms[1]) - 2
        if len(bottoms[0]) == len(bottoms[1]):
            return lambda a, x, y: a * x + y
        return lambda a, x, y: with_trailing_axes(a.flatten(1), extra) * x + y


def _spread(a: Tensor, x: Tensor) -> Tensor:
    return a.reshape(*a.shape[:2], *[1] * (x.dim() - 2))
