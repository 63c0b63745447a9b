"""In FlowNet's Caffe, a layer can say that backward ends at it."""

from torch import Tensor

from ...base import Layer
from ...context import Context


class NoBackward(Layer):
    constant_tops = (0,)
    unforced_bottoms = (0, 1)

    def backward(self, ctx: Context, g: Tensor) -> list[None]:
        return [None] * len(ctx.needs)
