"""The two wrappers of warp-ctc: caffe_ocr's WarpCTCLoss and crnn.caffe's CtcLoss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, given
from ...context import Context
from ...forms import Form
from ...plain import text as plain
from ...registry import fork_layer
from ...stock.labels import read_indices
from ...stock.loss import Loss
from .ctc import costs_and_diffs, packed


def require_sequences(scores: Shape) -> None:
    """Raise unless that is a shape of steps and items, in either order, and then classes."""
    if len(scores) < 3 or count(scores[3:]) != 1 or not (scores[0] and scores[2]):
        raise ShapeError(f"the scores must have 3 axes, but have shape {show(scores)}")


def require_label_rows(labels: Shape, batch: int) -> None:
    """Raise unless there is a row of labels for each item."""
    if len(labels) < 2 or labels[0] != batch or count(labels[2:]) != 1:
        raise ShapeError(
            f"the labels must be ({batch}, length), padded with blanks, but have shape "
            f"{show(labels)}"
        )


class _Warped(Loss):
    """The mean cost of the items. As in the forks, the diff is that of their sum."""

    blank: int
    _diff_scale = 1.0

    def _check(self, scores: Shape) -> None:
        require_sequences(scores)
        if not 0 <= self.blank < scores[2]:
            raise ShapeError(f"the blank is {self.blank}, but there are {scores[2]} classes")

    def _of_rows(self, ctx: Context, scores: Tensor, labels: Tensor, steps: int) -> Tensor:
        label = read_indices(labels.flatten(1), scores.shape[2])
        rows, lengths = packed(label.safe, label.safe != self.blank)
        return label.flag(self._loss(ctx, scores, torch.full_like(lengths, steps), rows, lengths))

    def _loss(
        self, ctx: Context, scores: Tensor, steps: Tensor, labels: Tensor, lengths: Tensor
    ) -> Tensor:
        costs, diffs = costs_and_diffs(
            scores.flatten(2), steps, labels, lengths, self.blank, any(ctx.needs)
        )
        if diffs is not None:
            ctx.save(diffs)
        return costs.mean()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return (ctx.saved[0] * (g * self._diff_scale)).reshape(ctx.shapes[0])


@fork_layer("WarpCTCLoss", block="ctc_loss_param")
class WarpCTCLoss(_Warped):
    """caffe_ocr's, of raw scores (T, N, C). Its diff is not divided by N, or scaled by loss_weight.

    The other bottoms are labels (N, L) padded with blanks; or markers (T, N) and labels (T, N) that
    end at -1; or the lengths of the scores and of the labels, and labels (L, N).
    """

    bottom_count = (2, 4)
    refused_bottoms = unforced_bottoms = (1, 2, 3)

    def __init__(self, spec: Message) -> None:
        if foreign := given(spec.ctc_loss_param, "alphabet_size", "time_step", "blank_label"):
            raise DefinitionError(
                f"{foreign[0]} is a setting of CtcLoss; this type has blank_index"
            )
        self.blank = spec.ctc_loss_param.blank_index
        if spec.loss_weight and spec.loss_weight[0]:
            self._diff_scale = 1 / spec.loss_weight[0]

    def reshape(self, scores: Shape, *others: Shape) -> list[Shape]:
        self._check(scores)
        steps, batch = scores[:2]
        if len(others) == 1:
            require_label_rows(others[0], batch)
            return [()]
        *counts, labels = others
        if len(counts) == 1:
            fits = counts[0][:2] == (steps, batch) and count(counts[0][2:]) == 1
        else:
            fits = count(counts[0]) == count(counts[1]) == batch
        if not fits or labels[1:2] != (batch,) or count(labels[2:]) != 1:
            wanted = f"markers ({steps}, {batch})" if len(counts) == 1 else f"{batch} lengths twice"
            raise ShapeError(
                f"scores of shape {show(scores)} need {wanted} and labels (length, {batch}), not "
                f"{', '.join(map(show, others))}"
            )
        return [()]

    def forward(self, ctx: Context, scores: Tensor, *others: Tensor) -> Tensor:
        if len(others) == 1:
            return self._of_rows(ctx, scores, others[0], scores.shape[0])
        labels = others[-1].flatten(1).T
        if len(others) == 2:
            steps = 1 + ((others[0].flatten(1)[1:] + 0.5).long() != 0).cumprod(0).sum(0)
            labels = labels[:, : scores.shape[0]]
            lengths = (labels >= 0).cumprod(1).sum(1)
            labels = labels + 0.5 + (self.blank == 0)  # these count from the class after a blank 0
            checked = []
        else:
            limits = zip(others, (scores.shape[0], labels.shape[1]), strict=False)
            checked = [read_indices(x.flatten(), most + 1, noun="length") for x, most in limits]
            steps, lengths = (length.safe for length in checked)
        is_used = torch.arange(labels.shape[1], device=labels.device) < lengths[:, None]
        label = read_indices(torch.where(is_used, labels, 0), scores.shape[2])
        loss = self._loss(ctx, scores, steps, label.safe, lengths)
        for indices in (label, *checked):
            loss = indices.flag(loss)
        return loss

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        return plain.CTCLoss(self.blank) if len(bottoms) == 2 else None


@fork_layer("CtcLoss", block="ctc_loss_param")
class CtcLoss(_Warped):
    """crnn.caffe's, of raw scores (T, N, C) and labels (N, L). Its diff is not divided by N."""

    def __init__(self, spec: Message) -> None:
        settings = spec.ctc_loss_param
        if settings.HasField("blank_index"):
            raise DefinitionError("blank_index is a setting of WarpCTCLoss; give blank_label")
        self.blank = settings.blank_label
        self.alphabet_size: int = settings.alphabet_size
        self.time_step: int = settings.time_step
        if not (self.alphabet_size and self.time_step):
            raise DefinitionError("alphabet_size and time_step must be above 0")

    def reshape(self, scores: Shape, labels: Shape) -> list[Shape]:
        self._check(scores)
        if scores[0] < self.time_step or scores[2] != self.alphabet_size:
            raise ShapeError(
                f"time_step and alphabet_size ask for scores ({self.time_step}, N, "
                f"{self.alphabet_size}), but they have shape {show(scores)}"
            )
        require_label_rows(labels, scores[1])
        return [()]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        return self._of_rows(ctx, scores, labels, self.time_step)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return [
            lambda scores, labels: (scores[: self.time_step], labels),
            plain.CTCLoss(self.blank),
        ]
