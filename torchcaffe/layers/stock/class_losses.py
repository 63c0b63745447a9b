"""Losses over class scores and labels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.shapes import Shape, canonical_axis, count, show
from ...errors import DefinitionError, ShapeError
from ...formats.blobs import read_blob
from ...formats.files import require_file
from ...formats.schema import Message, enum_name
from ..base import Tops
from ..context import Context
from ..forms import Branches, Form
from ..plain import losses as plain
from ..plain.sources import Filled
from ..registry import stock_layer
from .labels import Indices, class_layout, read_indices, require_label_count
from .loss import Loss, NormalisedLoss

_FLT_MIN = 1.1754943508222875e-38
_LOG_FLOOR = 1e-20


class _OverSoftmax(NormalisedLoss):
    """Takes raw scores. An optional second top has the probabilities."""

    top_count = (1, 2)
    constant_tops: tuple[int, ...] = (1,)

    def _read(self, spec: Message, axis: int) -> None:
        self.axis = axis
        self._read_loss_param(spec.loss_param, "VALID")
        self._gives_probabilities = len(spec.top) == 2

    def reshape(self, scores: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        self._require_same_batch(scores, labels)
        outer, _, inner = class_layout(scores, self.axis)
        require_label_count(scores, labels, outer * inner)
        return [(), scores] if self._gives_probabilities else [()]

    def _softmax(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Indices]:
        """Probabilities as (outer, classes, inner), and labels as (outer, 1, inner)."""
        outer, classes, inner = class_layout(scores.shape, self.axis)
        label = read_indices(labels.reshape(outer, 1, inner), classes, self.ignore_label)
        return _widened(scores).reshape(outer, classes, inner).softmax(1), label

    def _tops(self, ctx: Context, terms: Tensor, p: Tensor, label: Indices) -> Tops:
        total = torch.where(label.used, terms, 0).sum()
        loss = label.flag(total / self._normaliser(label.used, p.shape[0]))
        return [loss, p.reshape(ctx.shapes[0]).clone()] if self._gives_probabilities else loss

    def _scores_diff(self, ctx: Context, g: Tensor, terms: Tensor, used: Tensor) -> Tensor:
        scaled = torch.where(used, terms, 0) * (g / self._normaliser(used, terms.shape[0]))
        return scaled.reshape(ctx.shapes[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        axis = canonical_axis(self.axis, bottoms[0])
        loss = plain.SoftmaxLoss(axis, self.ignore_label, self.normalization)
        if self._gives_probabilities:
            return Branches(loss, lambda scores, *others: scores.softmax(axis))
        return loss


@stock_layer("SoftmaxWithLoss")
class SoftmaxWithLoss(_OverSoftmax):
    """Cross-entropy of a softmax, each term capped at 87.3; `ignore_label`, `normalization`."""

    def __init__(self, spec: Message) -> None:
        self._read(spec, spec.softmax_param.axis)

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tops:
        p, label = self._softmax(scores, labels)
        ctx.save(p, label.safe, label.used)
        return self._tops(ctx, -p.gather(1, label.safe).clamp(min=_FLT_MIN).log(), p, label)

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Tensor:
        p, label, used = ctx.saved
        terms = p.scatter_add(1, label, p.new_full(label.shape, -1))
        if self.ignore_label is None:
            return (terms * (g / self._normaliser(used, p.shape[0]))).reshape(ctx.shapes[0])
        return self._scores_diff(ctx, g, terms, used)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return super().as_torch(bottoms)


@stock_layer("InfogainLoss")
class InfogainLoss(_OverSoftmax):
    """Cross-entropy of a softmax against the label's row of H: a third bottom, or `source`."""

    bottom_count = (2, 3)
    refused_bottoms = (1, 2)
    kept_in_pickles = ("_matrix",)
    _matrix: Sequence[float] = ()

    def __init__(self, spec: Message) -> None:
        settings = spec.infogain_loss_param
        self._read(spec, settings.axis)
        if spec.loss_param.HasField("normalize"):
            raise DefinitionError("InfogainLoss takes 'normalization', not 'normalize'")
        if len(spec.bottom) == 2 and not self._matrix:
            if not settings.HasField("source"):
                raise DefinitionError("give H as a third bottom, or as infogain_loss_param.source")
            require_file(settings.source, "the source of an InfogainLoss")
            self._matrix = read_blob(settings.source).ravel().tolist()

    def reshape(self, scores: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        matrix = others[0] if others else (len(self._matrix),)
        if count(matrix) != class_layout(scores, self.axis)[1] ** 2:
            raise ShapeError(f"H has shape {show(matrix)}, but the scores have {show(scores)}")
        return super().reshape(scores, labels)

    def forward(
        self, ctx: Context, scores: Tensor, labels: Tensor, matrix: Tensor | None = None
    ) -> Tops:
        p, label = self._softmax(scores, labels)
        if matrix is None:
            matrix = torch.tensor(self._matrix, dtype=p.dtype, device=p.device)
        rows = F.embedding(label.safe[:, 0], matrix.reshape(p.shape[1], p.shape[1])).mT
        ctx.save(p, rows, label.used)
        terms = -(rows * p.clamp(min=_LOG_FLOOR).log()).sum(1, keepdim=True)
        return self._tops(ctx, terms, p, label)

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Tensor:
        p, rows, used = ctx.saved
        return self._scores_diff(ctx, g, p * rows.sum(1, keepdim=True) - rows, used)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if len(bottoms) == 3:
            return super().as_torch(bottoms)
        matrix: Form = [lambda *_: (), Filled((len(self._matrix),), tuple(self._matrix))]
        arguments = Branches(lambda scores, _: scores, lambda _, labels: labels, matrix)
        return [arguments, super().as_torch(bottoms)]


class _OneLabelEach(Loss):
    """Flattens each item's scores, and takes one label for it."""

    def reshape(self, scores: Shape, labels: Shape) -> list[Shape]:
        self._require_same_batch(scores, labels)
        require_label_count(scores, labels, scores[0])
        return [()]

    def _rows(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Indices]:
        batch, classes = scores.shape[0], count(scores.shape[1:])
        label = read_indices(labels.reshape(batch, 1), classes)
        return _widened(scores).reshape(batch, classes), label


@stock_layer("MultinomialLogisticLoss")
class MultinomialLogisticLoss(_OneLabelEach):
    """Cross-entropy of probabilities, which are floored at 1e-20."""

    reads_inputs = True

    def forward(self, ctx: Context, probabilities: Tensor, labels: Tensor) -> Tensor:
        p, label = self._rows(probabilities, labels)
        return label.flag(-p.gather(1, label.safe).clamp(min=_LOG_FLOOR).log().mean())

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        p, label = self._rows(*ctx.inputs)
        values = -g / p.shape[0] / p.gather(1, label.safe).clamp(min=_LOG_FLOOR)
        return torch.zeros_like(p).scatter(1, label.safe, values).reshape(ctx.shapes[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.LogLoss()


@stock_layer("HingeLoss")
class HingeLoss(_OneLabelEach):
    """One against all, with the L1 or L2 `norm`."""

    def __init__(self, spec: Message) -> None:
        self.norm = enum_name(spec.hinge_loss_param, "norm")

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        x, label = self._rows(scores, labels)
        sign = torch.ones_like(x).scatter(1, label.safe, -1.0)
        margin = 1 + sign * x
        margin = torch.where(margin > 0, margin, 0)
        ctx.save(sign, margin)
        return label.flag((margin if self.norm == "L1" else margin.square()).sum() / x.shape[0])

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        sign, margin = ctx.saved
        slope = margin.sign() if self.norm == "L1" else 2 * margin
        return (sign * slope * (g / sign.shape[0])).reshape(ctx.shapes[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.HingeLoss(1 if self.norm == "L1" else 2)


@stock_layer("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(NormalisedLoss):
    """Binary cross-entropy of logits, over the batch size by default; `ignore_label`."""

    reads_inputs = True

    def __init__(self, spec: Message) -> None:
        self._read_loss_param(spec.loss_param, "BATCH_SIZE")

    def reshape(self, logits: Shape, targets: Shape) -> list[Shape]:
        self._require_same_batch(logits, targets)
        require_label_count(logits, targets, count(logits))
        return [()]

    def forward(self, ctx: Context, logits: Tensor, targets: Tensor) -> Tensor:
        x, targets = _widened(logits), targets.reshape(logits.shape)
        if ctx.needs[0]:
            ctx.save(x.sigmoid())
        terms = x.clamp(min=0) - x * targets + (-x.abs()).exp().log1p()
        used = self._used(targets)
        return torch.where(used, terms, 0).sum() / self._normaliser(used, x.shape[0])

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        p = ctx.saved[0]
        targets = ctx.inputs[1].reshape(p.shape)
        used = self._used(targets)
        return torch.where(used, p - targets, 0) * (g / self._normaliser(used, p.shape[0]))

    def _used(self, targets: Tensor) -> Tensor:
        if self.ignore_label is None:
            return torch.ones_like(targets, dtype=torch.bool)
        return targets.long() != self.ignore_label

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.SigmoidLoss(self.ignore_label, self.normalization)


def _widened(x: Tensor) -> Tensor:
    """Half precision cannot hold the floors above."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()
