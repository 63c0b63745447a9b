"""Im2col."""

from collections.abc import Sequence

from torch import Tensor

from ...core.shapes import Shape, count
from ..context import Context
from ..forms import Form
from ..plain.sliding import Patches
from ..registry import stock_layer
from .sliding import SlidingLayer


@stock_layer("Im2col")
class Im2col(SlidingLayer):
    """The patches that a convolution reads, stacked along the channel axis."""

    def reshape(self, x: Shape) -> list[Shape]:
        self._check_rank(x)
        channels = x[self._axis] * count(self.geometry.kernel)
        return [(*x[: self._axis], channels, *self.geometry.output_size(x[self._axis + 1 :]))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        columns = self.geometry.im2col(self._fold_batch(x))
        return self._unfold_batch(columns, ctx.shapes[0]).contiguous()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x = ctx.shapes[0]
        return self.geometry.col2im(self._fold_batch(g), x[self._axis + 1 :]).reshape(x)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return self._around(Patches(*self.geometry), bottoms[0])
