"""SoftmaxWithLoss with a weight for each class, in SegNet's way and in DeepLab v1's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, canonical_axis
from ....errors import DefinitionError, FormatError, ShapeError
from ....formats.files import read_text, require_file
from ....formats.schema import Message, given
from ...base import Tops
from ...context import Context
from ...forms import Branches, Form
from ...plain.segmentation import WeightedSoftmaxLoss
from ...registry import fork_layer
from ...stock.class_losses import SoftmaxWithLoss
from ...stock.labels import Indices, read_indices

_FLT_MIN = torch.finfo(torch.float32).tiny


def read_numbers(path: str) -> list[float]:
    """From a text file that has nothing else."""
    words = read_text(path).split()
    try:
        numbers = [float(word) for word in words]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise FormatError(f"{path}: this file must hold only numbers, with spaces between them")
    return numbers


def read_labels(values: Tensor, classes: int, ignored: Sequence[int]) -> Indices:
    """`read_indices`, with any number of labels to pass over."""
    for label in ignored[1:]:
        values = values.masked_fill(values.long() == label, ignored[0])
    return read_indices(values, classes, ignored[0] if ignored else None)


@fork_layer("SoftmaxWithLoss", lambda spec: spec.loss_param.weight_by_label_freqs)
class SegNetLoss(SoftmaxWithLoss):
    """SegNet's: weights each term by its label's `class_weighting`, but not the normaliser."""

    weights: tuple[float, ...] = ()

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self.ignored: tuple[int, ...] = () if self.ignore_label is None else (self.ignore_label,)
        self._read_weights(spec)

    def _read_weights(self, spec: Message) -> None:
        self.weights = tuple(spec.loss_param.class_weighting)
        if not self.weights:
            raise DefinitionError("weight_by_label_freqs needs a class_weighting for each class")

    def reshape(self, scores: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        if canonical_axis(self.axis, scores) != 1:
            raise ShapeError("classes that have weights must be on axis 1")
        if self.weights and len(self.weights) != scores[1]:
            raise ShapeError(f"it has {len(self.weights)} weights for {scores[1]} classes")
        return super().reshape(scores, labels)

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tops:
        batch, classes = scores.shape[:2]
        wide = torch.promote_types(scores.dtype, torch.float32)
        p = scores.to(wide).reshape(batch, classes, -1).softmax(1)
        label = read_labels(labels.reshape(batch, 1, -1), classes, self.ignored)
        weights = label.used.to(wide)
        if self.weights:
            weights = weights * torch.tensor(self.weights, dtype=wide, device=p.device)[label.safe]
        if self.normalization == "WEIGHT":
            weights = weights / weights.sum().clamp(min=_FLT_MIN)
        else:
            weights = weights / self._normaliser(label.used, batch)
        ctx.save(p, label.safe, weights)
        terms = -p.gather(1, label.safe).clamp(min=_FLT_MIN).log() * weights
        loss = label.flag(torch.where(label.used, terms, 0).sum())
        return [loss, p.reshape(scores.shape).clone()] if self._gives_probabilities else loss

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Tensor:
        p, label, weights = ctx.saved
        terms = p.scatter_add(1, label, p.new_full(label.shape, -1))
        return (terms * (weights * g)).reshape(ctx.shapes[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        weights = self.weights or (1.0,) * bottoms[0][1]
        loss = WeightedSoftmaxLoss(weights, self.ignored, self.normalization)
        if self._gives_probabilities:
            return Branches(loss, lambda scores, _: scores.softmax(1))
        return loss


@fork_layer(
    "SoftmaxWithLoss", lambda spec: spec.HasField("softmaxloss_param"), block="softmaxloss_param"
)
class DeepLabLoss(SegNetLoss):
    """DeepLab v1's: several `ignore_label`s, and a weighted mean by the file `weight_source`."""

    kept_in_pickles = ("weights",)

    def _read_weights(self, spec: Message) -> None:
        settings = spec.softmaxloss_param
        if given(spec, "loss_param"):
            raise DefinitionError("give either softmaxloss_param or loss_param")
        self.ignored, self.normalization = tuple(settings.ignore_label), "WEIGHT"
        if settings.HasField("weight_source") and not self.weights:
            require_file(settings.weight_source, "the weight_source of a SoftmaxWithLoss")
            self.weights = tuple(read_numbers(settings.weight_source))
            if min(self.weights, default=-1) < 0:
                raise DefinitionError(
                    f"{settings.weight_source} needs a weight of 0 or more for each class"
                )
