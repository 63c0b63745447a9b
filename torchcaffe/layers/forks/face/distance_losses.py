"""NormFace's losses over each item's distances to all classes. Neither diff is the derivative."""

import math

import torch
from torch import Tensor

from ....core.shapes import Shape, count, require_same, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, optional
from ...base import Tops
from ...context import Context
from ...registry import fork_layer
from ...stock.labels import read_indices, require_label_count
from ...stock.loss import Loss


def _is_at(positions: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=positions.device) == positions


class _OverDistances(Loss):
    """Forward saves the diff of the sum. A second top has mean distances."""

    top_count = (1, 2)
    constant_tops = (1,)
    _figures = 2

    def _read(self, spec: Message, settings: Message) -> None:
        self.positive_weight: float = settings.positive_weight
        self.negative_weight: float = settings.negative_weight
        # An item that is further than this from its own class is only pulled in.
        self._far: float = settings.positive_upper_bound if settings.positive_first else math.inf
        self._top_count = len(spec.top) or 1
        if min(self.positive_weight, self.negative_weight) < 0:
            raise DefinitionError("positive_weight and negative_weight must be 0 or more")

    def reshape(self, distances: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        self._require_same_batch(distances, labels)
        require_label_count(distances, labels, distances[0])
        require_same([distances, *others])
        if count(distances[1:]) < 2:
            raise ShapeError(f"it needs 2 or more classes, but the bottom is {show(distances)}")
        return [(), (self._figures,)][: self._top_count]

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> list[Tensor | None]:
        diff = (ctx.saved[0] * (g / ctx.shapes[0][0])).reshape(ctx.shapes[0])
        return [diff, None, *map(g.new_zeros, ctx.shapes[2:])]


@fork_layer("GeneralContrastiveLoss", block="general_contrastive_loss_param")
class GeneralContrastiveLoss(_OverDistances):
    """NormFace's. Pulls an item's own class within one margin, and pushes the others past another.

    A third bottom's values stand in for the first's, which still gets the diff.
    """

    bottom_count = (2, 3)

    def __init__(self, spec: Message) -> None:
        settings = spec.general_contrastive_loss_param
        self._read(spec, settings)
        self.positive_margin: float = settings.positive_margin
        self.negative_margin: float = settings.negative_margin
        self.normalize_negative: float | None = optional(settings, "normalize_negative")
        self.positive_outlier_thresh: float = settings.positive_outlier_thresh
        self.max_negative_only: bool = settings.max_negative_only
        self.max_positive_only: bool = settings.max_positive_only
        self.exp_negative_weight: bool = settings.exp_negative_weight
        self.max_negative_margin: float = settings.max_negative_margin
        self.carries_state = settings.add_intra_mae
        self._figures = 2 + self.carries_state

    def forward(self, ctx: Context, distances: Tensor, labels: Tensor, *others: Tensor) -> Tops:
        rows = (others[0] if others else distances).flatten(1)
        items, classes = rows.shape
        label = read_indices(labels.reshape(-1, 1), classes)
        is_own, own = _is_at(label.safe, classes), rows.gather(1, label.safe)
        usual = ctx.state[0].to(rows) if ctx.state else rows.new_zeros(())
        gaps = (self.negative_margin + usual - rows).clamp(min=0).masked_fill(is_own, 0)
        excess = (own - self.positive_margin).clamp(min=0).clamp(max=self.positive_outlier_thresh)
        pulls = excess * self.positive_weight
        slopes = (-rows).exp() if self.exp_negative_weight else torch.ones_like(rows)
        pushes = (slopes if self.exp_negative_weight else gaps) * self.negative_weight
        is_pushed = gaps > 0
        if self.max_negative_only:  # the fork starts its search at class 0, even if that is its own
            terms = pulls.where(is_own, pushes.where(is_pushed, 0))
            is_candidate = is_pushed | (torch.arange(classes, device=rows.device) == 0)
            best = terms.where(is_candidate, -math.inf).argmax(1, keepdim=True)
            is_pushed = is_pushed & _is_at(best, classes)
        is_pushed = is_pushed & ~(own > self._far)
        is_pulled = torch.ones_like(own, dtype=torch.bool)
        if self.max_positive_only:  # which, in the fork, is the smallest
            is_pulled = _is_at(pulls.argmin(), items)[:, None]
        loss = (pulls.where(is_pulled, 0).sum() + pushes.where(is_pushed, 0).sum()) / items

        pushing = slopes.where(is_pushed, 0) * self.negative_weight
        if self.normalize_negative is not None:
            total = pushing.sum() / (self.normalize_negative * items)
            pushing = pushing / total.where(total > self.positive_weight, 1)
        is_inside = (own > self.positive_margin) & (own < self.positive_outlier_thresh)
        pulling = ((is_pulled & is_inside) | (own > self._far)).to(rows) * self.positive_weight
        ctx.save(pulling.where(is_own, -pushing))
        figures = [excess.mean(), gaps.sum() / (items * (classes - 1))]
        if self.carries_state:
            ctx.new_state = (
                (0.99 * usual + 0.01 * figures[0]).clamp(max=self.max_negative_margin),
            )
        return [label.flag(loss), torch.stack([*figures, *ctx.new_state])][: self._top_count]


@fork_layer("GeneralTripletLoss", block="general_triplet_loss_param")
class GeneralTripletLoss(_OverDistances):
    """NormFace's. Pushes each other class `margin` further from an item than its own."""

    def __init__(self, spec: Message) -> None:
        settings = spec.general_triplet_loss_param
        self._read(spec, settings)
        self.margin: float = settings.margin
        self.add_center_loss: bool = settings.add_center_loss
        self.hardest_only: bool = settings.hardest_only

    def forward(self, ctx: Context, distances: Tensor, labels: Tensor) -> Tops:
        rows = distances.flatten(1)
        items, classes = rows.shape
        label = read_indices(labels.reshape(-1, 1), classes)
        is_own, own = _is_at(label.safe, classes), rows.gather(1, label.safe)
        gaps = (own + self.margin - rows).masked_fill(is_own, 0)
        is_pushed = (gaps > 0) & ~(own > self._far)
        if self.hardest_only:
            is_hardest = _is_at(gaps.argmax(1, keepdim=True), classes)
            is_pushed = is_pushed & is_hardest & (self.negative_weight > 0)
        loss = gaps.where(is_pushed, 0).sum() * self.negative_weight / items
        is_pulled = is_pushed.any(1, keepdim=True) | (own > self._far) | self.add_center_loss
        pulling, pushing = is_pulled.to(rows) * self.positive_weight, is_pushed.to(rows)
        ctx.save(pulling.where(is_own, -pushing * self.negative_weight), constant=True)
        figures = [own.mean(), rows.masked_fill(is_own, 0).sum() / (items * (classes - 1))]
        return [label.flag(loss), torch.stack(figures)][: self._top_count]
