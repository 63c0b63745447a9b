"""arcface-caffe's loss for landmarks."""

import math

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...context import Context
from ...registry import fork_layer
from ...stock.loss import Loss


@fork_layer("WingLoss", block="wing_loss_param")
class WingLoss(Loss):
    """The sum over N of w·log(1 + |d| / epsilon) where |d| is below `w`, and linear beyond."""

    def __init__(self, spec: Message) -> None:
        self.w: float = spec.wing_loss_param.w
        self.epsilon: float = spec.wing_loss_param.epsilon
        if not (self.w > 0 and self.epsilon > 0):
            raise DefinitionError("give w and epsilon above 0; its fork publishes no defaults")

    def reshape(self, x: Shape, truth: Shape) -> list[Shape]:
        self._require_same_batch(x, truth)
        if count(x) != count(truth):
            raise ShapeError(f"the bottoms differ in size: {show(x)} and {show(truth)}")
        return [()]

    def forward(self, ctx: Context, x: Tensor, truth: Tensor) -> Tensor:
        difference = x - truth.reshape(x.shape)
        size = difference.abs()
        slope = torch.where(size < self.w, self.w / (size + self.epsilon), 1)
        ctx.save(difference.sign() * slope)
        beyond = size - self.w * (1 - math.log1p(self.w / self.epsilon))
        terms = torch.where(size < self.w, self.w * (size / self.epsilon).log1p(), beyond)
        return terms.sum() / x.shape[0]

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return ctx.saved[0] * (g / ctx.shapes[0][0])
