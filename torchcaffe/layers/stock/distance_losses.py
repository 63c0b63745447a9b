"""Losses over the distance between two bottoms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.shapes import Shape, count, show
from ...errors import ShapeError
from ...formats.schema import Message
from ..base import Diffs
from ..context import Context
from ..forms import Form
from ..plain import losses as plain
from ..registry import stock_layer
from .labels import require_label_count
from .loss import Loss


class _Distance(Loss):
    refused_bottoms = ()

    def reshape(self, a: Shape, b: Shape, *others: Shape) -> list[Shape]:
        self._require_same_batch(a, b)
        if count(a[1:]) != count(b[1:]):
            raise ShapeError(f"the bottoms must have one count, but have {show(a)} and {show(b)}")
        return [()]

    def _difference(self, a: Tensor, b: Tensor) -> Tensor:
        rows = (a.shape[0], count(a.shape[1:]))
        return a.reshape(rows) - b.reshape(rows)

    def _both_diffs(self, ctx: Context, diff: Tensor) -> Diffs:
        return diff.reshape(ctx.shapes[0]), -diff.reshape(ctx.shapes[1]) if ctx.needs[1] else None


@stock_layer("EuclideanLoss")
class EuclideanLoss(_Distance):
    """sum((a - b)²) / 2N, element by element whatever the shapes."""

    unforced_bottoms = ()

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        difference = self._difference(a, b)
        ctx.save(difference)
        return difference.square().sum() / (2 * a.shape[0])

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return self._both_diffs(ctx, ctx.saved[0] * (g / ctx.shapes[0][0]))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.EuclideanLoss()


@stock_layer("ContrastiveLoss")
class ContrastiveLoss(_Distance):
    """Pulls similar pairs together and pushes the others out to `margin`; `legacy_version`."""

    bottom_count = (3, 3)
    unforced_bottoms: tuple[int, ...] = (2,)

    def __init__(self, spec: Message) -> None:
        self.margin: float = spec.contrastive_loss_param.margin
        self.legacy_version: bool = spec.contrastive_loss_param.legacy_version

    def reshape(self, a: Shape, b: Shape, *others: Shape) -> list[Shape]:
        if count(a[2:]) != 1 or count(b[2:]) != 1:
            raise ShapeError(f"the bottoms must be (N, C), but have {show(a)} and {show(b)}")
        tops = super().reshape(a, b)
        require_label_count(a, others[0], a[0])
        return tops

    def forward(self, ctx: Context, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
        difference = self._difference(a, b)
        squared = difference.square().sum(1, keepdim=True)
        similar = labels.reshape(squared.shape).long() != 0
        ctx.save(difference, squared, similar)
        gap = self._gap(squared).clamp(min=0)
        apart = gap if self.legacy_version else gap.square()
        return torch.where(similar, squared, apart).sum() / (2 * a.shape[0])

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        difference, squared, similar = ctx.saved
        gap = self._gap(squared)
        # The 1e-4 keeps identical pairs finite, and takes this off the true derivative.
        push = torch.ones_like(gap) if self.legacy_version else gap / (squared.sqrt() + 1e-4)
        factor = torch.where(similar, 1, torch.where(gap > 0, -push, 0))
        return self._both_diffs(ctx, difference * (factor * g / difference.shape[0]))

    def _gap(self, squared: Tensor) -> Tensor:
        return self.margin - (squared if self.legacy_version else squared.sqrt())

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.ContrastiveLoss(self.margin, self.legacy_version)
