"""Mean-variance normalisation."""

from collections.abc import Sequence

from torch import Tensor

from ...core.shapes import Shape, legacy_shape
from ...formats.schema import Message
from ..base import Layer
from ..context import Context
from ..forms import Form, with_trailing_axes
from ..plain.norms import MeanVarianceNorm
from ..registry import stock_layer


@stock_layer("MVN")
class MVN(Layer):
    """(x - mean) / (std + eps) for each item and channel, or each item. The top has 4 axes."""

    keeps_positions = True
    writes_all_diffs = True

    def __init__(self, spec: Message) -> None:
        self.reads_tops = self.normalize_variance = spec.mvn_param.normalize_variance
        self.across_channels: bool = spec.mvn_param.across_channels
        self.eps: float = spec.mvn_param.eps
        self._axes = (1, 2, 3) if self.across_channels else (2, 3)

    def reshape(self, x: Shape) -> list[Shape]:
        return [legacy_shape(x)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        x = x.reshape(legacy_shape(x.shape))
        centred = x - self._mean(x)
        if not self.normalize_variance:
            return centred
        divisor = self._mean(centred.square()).sqrt() + self.eps
        ctx.save(divisor)
        return centred / divisor

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        diff = g - self._mean(g)
        if self.normalize_variance:
            # As if eps were inside the root, so not the true derivative.
            y = ctx.tops[0]
            diff = (diff - y * self._mean(g * y)) / ctx.saved[0]
        return diff.reshape(ctx.shapes[0])

    def _mean(self, x: Tensor) -> Tensor:
        return x.mean(self._axes, keepdim=True)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        norm = MeanVarianceNorm(self.across_channels, self.normalize_variance, self.eps)
        return [lambda x: with_trailing_axes(x, 4 - len(bottoms[0])), norm]
