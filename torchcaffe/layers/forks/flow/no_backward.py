"""In FlowNet's Caffe, a layer can say that backward ends at it."""

from torch import Tensor

from ...base import Layer
from ...context import Context


class NoBackward(Layer):
    constant_tops = (0, 1)
    unforced_bottoms = (0, 1, 2)

    def backward(self, ctx: Context, *top_diffs: Tensor) -> list[None]:
        return [None] * len(ctx.needs)
