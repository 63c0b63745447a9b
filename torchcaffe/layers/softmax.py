"""Softmax."""

from torch import Tensor

from ..formats.schema import Message
from ..shapes import Shape, canonical_axis
from .base import Context, Layer, aten
from .registry import register_layer


@register_layer("Softmax")
class Softmax(Layer):
    """Over `axis`, which is 1 at any rank."""

    reads_tops = True
    writes_all_diffs = True

    def __init__(self, spec: Message) -> None:
        self.axis: int = spec.softmax_param.axis

    def reshape(self, x: Shape) -> list[Shape]:
        canonical_axis(self.axis, x)
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.softmax(self.axis)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return aten._softmax_backward_data(g, ctx.tops[0], self.axis, g.dtype)
