"""Dropout with Fast R-CNN's `scale_train` and SegNet's `sample_weights_test`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.shapes import Shape
from ...errors import DefinitionError
from ...formats.schema import Message
from ..base import Layer
from ..context import Context
from ..forms import Form
from ..registry import fork_layer


def _has_fork_settings(spec: Message) -> bool:
    return bool(spec.dropout_param.sample_weights_test or not spec.dropout_param.scale_train)


@fork_layer("Dropout", _has_fork_settings)
class ForkDropout(Layer):
    """`scale_train: false` scales in TEST instead; `sample_weights_test` drops in TEST too."""

    keeps_positions = True

    def __init__(self, spec: Message) -> None:
        settings = spec.dropout_param
        self.dropout_ratio: float = settings.dropout_ratio
        self.scale_train: bool = settings.scale_train
        self.sample_weights_test: bool = settings.sample_weights_test
        if self.sample_weights_test and not self.scale_train:
            raise DefinitionError("no fork has both scale_train and sample_weights_test; give one")

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if not self._drops(ctx):
            return x * (1 - self.dropout_ratio)
        if not 0 <= self.dropout_ratio < 1:
            raise DefinitionError("to drop, dropout_ratio must be at least 0 and below 1")
        scaled, kept = torch.native_dropout(x, self.dropout_ratio, True)
        ctx.save(kept)
        return scaled if self.scale_train else x * kept

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        if not self._drops(ctx):
            return g * (1 - self.dropout_ratio)
        return g * ctx.saved[0] / (1 - self.dropout_ratio) if self.scale_train else g * ctx.saved[0]

    def keeps_signs(self) -> bool:
        return True

    def _drops(self, ctx: Context) -> bool:
        return ctx.training or self.sample_weights_test

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        ratio = self.dropout_ratio
        if self.sample_weights_test:
            return lambda x: F.dropout(x, ratio)
        return [nn.Dropout(ratio), lambda x: x * (1 - ratio)]
