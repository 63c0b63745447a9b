"""Dropout."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...core.shapes import Shape
from ...errors import DefinitionError
from ...formats.schema import Message
from ...kernels import elementwise
from ...kernels.onednn import Kernel
from ..base import Layer
from ..context import Context
from ..forms import Form
from ..registry import stock_layer


@stock_layer("Dropout")
class Dropout(Layer):
    """Scales the survivors in TRAIN; the identity in TEST."""

    keeps_positions = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.dropout_ratio: float = spec.dropout_param.dropout_ratio

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if not ctx.training:
            return x
        if not 0 <= self.dropout_ratio < 1:
            raise DefinitionError("to train, dropout_ratio must be at least 0 and below 1")
        kept = torch.rand_like(x, dtype=torch.float32) >= self.dropout_ratio
        ctx.save(kept)
        return (x * kept).mul_(1 / (1 - self.dropout_ratio))

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * ctx.saved[0] / (1 - self.dropout_ratio) if ctx.training else g

    def kernel(self, ctx: Context, x: Tensor) -> Kernel | None:
        if ctx.training and x.is_cuda and 0 <= self.dropout_ratio < 1:
            return elementwise.dropout(self.dropout_ratio, Context.save)
        return None

    def passes_through(self, training: bool) -> bool:
        return not training

    def keeps_signs(self) -> bool:
        return True

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Dropout(min(max(self.dropout_ratio, 0.0), 1.0))
