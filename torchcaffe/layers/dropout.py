"""Dropout."""

import torch
from torch import Tensor

from ..errors import DefinitionError
from ..formats.schema import Message
from .base import Context, Layer
from .registry import register_layer
from .tracing import is_eager_on_cpu


@register_layer("Dropout")
class Dropout(Layer):
    """Scales the survivors in TRAIN; the identity in TEST."""

    def __init__(self, spec: Message) -> None:
        self.dropout_ratio: float = spec.dropout_param.dropout_ratio

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if not ctx.training:
            return x
        if not 0 <= self.dropout_ratio < 1:
            raise DefinitionError("to train, dropout_ratio must be at least 0 and below 1")
        if is_eager_on_cpu(x):  # where torch's own dropout draws five times more slowly
            kept = torch.rand_like(x, dtype=torch.float32) >= self.dropout_ratio
            y = (x * kept).mul_(1 / (1 - self.dropout_ratio))
        else:
            y, kept = torch.native_dropout(x, self.dropout_ratio, True)
        ctx.save(kept)
        return y

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * ctx.saved[0] / (1 - self.dropout_ratio) if ctx.training else g
