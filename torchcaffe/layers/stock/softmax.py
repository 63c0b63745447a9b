"""Softmax."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...core.shapes import Shape, canonical_axis
from ...formats.schema import Message
from ...kernels.normalisation import softmax_gradient
from ..base import Layer
from ..context import Context
from ..forms import Form
from ..registry import stock_layer


@stock_layer("Softmax")
class Softmax(Layer):
    """Over `axis`, which is 1 at any rank."""

    keeps_positions = True
    reads_tops = makes_new_top = True
    writes_all_diffs = True

    def __init__(self, spec: Message) -> None:
        self.axis: int = spec.softmax_param.axis

    def reshape(self, x: Shape) -> list[Shape]:
        canonical_axis(self.axis, x)
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.softmax(self.axis)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return softmax_gradient(g, ctx.tops[0], self.axis)

    def top_bound(self, largest: float) -> float:
        return largest + 1

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Softmax(self.axis)
