"""DeepLab's SegAccuracy and DeconvNet's EltwiseAccuracy. Ties go to the highest class."""

import torch
from torch import Tensor

from ....core.shapes import Shape, legacy_shape, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, optional
from ...base import Layer
from ...context import Context
from ...registry import fork_layer
from ...stock.labels import read_indices
from .class_weights import read_labels


class _ByPixel(Layer):
    bottom_count = (2, 2)
    refused_bottoms = unforced_bottoms = (0, 1)
    constant_tops = (0,)

    def _check(self, scores: Shape, labels: Shape) -> None:
        batch, _, *size = legacy_shape(scores)
        if tuple(legacy_shape(labels)) != (batch, 1, *size):
            raise ShapeError(
                f"scores of shape {show(scores)} need labels of shape {show((batch, 1, *size))}, "
                f"not {show(labels)}"
            )


@fork_layer("SegAccuracy", block="seg_accuracy_param")
class SegAccuracy(_ByPixel):
    """DeepLab's: pixel accuracy, mean recall and mean IoU; over all batches with `reset: false`."""

    def __init__(self, spec: Message) -> None:
        self.ignored: tuple[int, ...] = tuple(spec.seg_accuracy_param.ignore_label)
        self.carries_state = not spec.seg_accuracy_param.reset

    def reshape(self, scores: Shape, labels: Shape) -> list[Shape]:
        self._check(scores, labels)
        return [(1, 1, 1, 3)]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        scores = scores.reshape(legacy_shape(scores.shape))
        classes = scores.shape[1]
        best = classes - 1 - scores.flip(1).max(1).indices.flatten()
        label = read_labels(labels.flatten(), classes, self.ignored)
        zeros, used = best.new_zeros(classes), label.used.long()
        counts = [
            zeros.scatter_add(0, label.safe, used * (best == label.safe)),
            zeros.scatter_add(0, label.safe, used),
            zeros.scatter_add(0, best, used),
        ]
        if self.carries_state:
            counts = [a + b.to(a) for a, b in zip(counts, ctx.state, strict=False)] or counts
            ctx.new_state = counts
        wide = torch.promote_types(scores.dtype, torch.float32)
        right, true, claimed = (count.to(wide) for count in counts)
        union = true + claimed - right
        results = [
            right.sum() / true.sum().clamp(min=1),
            (right / true.clamp(min=1)).sum() / (true > 0).sum().clamp(min=1),
            torch.where(union > 0, right / union, 1).mean(),  # an absent class counts as right
        ]
        return label.flag(torch.stack(results).to(scores.dtype).view(1, 1, 1, 3))


@fork_layer("EltwiseAccuracy", block="eltwise_accuracy_param")
class EltwiseAccuracy(_ByPixel):
    """DeconvNet's: the share of pixels whose label is among the `top_k` scores."""

    def __init__(self, spec: Message) -> None:
        self.top_k: int = spec.eltwise_accuracy_param.top_k
        self.ignore_label: int | None = optional(spec.eltwise_accuracy_param, "ignore_label")
        if not self.top_k:
            raise DefinitionError("top_k must be above 0")

    def reshape(self, scores: Shape, labels: Shape) -> list[Shape]:
        self._check(scores, labels)
        return [(1, 1, 1, 1)]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        scores = scores.reshape(legacy_shape(scores.shape)).flatten(2)
        batch, classes = scores.shape[:2]
        label = read_indices(labels.reshape(batch, 1, -1), classes, self.ignore_label)
        own = scores.gather(1, label.safe)
        is_later = torch.arange(classes, device=scores.device)[:, None] > label.safe
        rivals = torch.where(is_later, scores >= own, scores > own).sum(1, keepdim=True)
        share = ((rivals < self.top_k) & label.used).sum() / label.used.sum().clamp(min=1)
        return label.flag(share.to(scores.dtype).view(1, 1, 1, 1))
