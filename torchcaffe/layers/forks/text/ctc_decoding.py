"""Greedy CTC decoding, and the scores of what it reads."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape
from ....formats.schema import Message
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...plain import text as plain
from ...registry import fork_layer
from .ctc import edit_distances, packed
from .ctc_losses import require_label_rows, require_sequences


class _Reader(Layer):
    unforced_bottoms = (0, 1)
    constant_tops = discrete_tops = (0,)
    allows_in_place = False

    def backward(self, ctx: Context, g: Tensor) -> None:
        return None


@fork_layer("CTCGreedyDecoder", block="ctc_decoder_param")
class CTCGreedyDecoder(_Reader):
    """caffe_ocr's. The best classes of (T, N, C) without repeats and blanks, padded with -1.

    With labels (N, L), it gives 1 less the mean relative edit distance, and the share read right.
    """

    bottom_count = (1, 2)

    def __init__(self, spec: Message) -> None:
        self.blank_index: int = spec.ctc_decoder_param.blank_index
        self.merge_repeated: bool = spec.ctc_decoder_param.ctc_merge_repeated

    def reshape(self, scores: Shape, labels: Shape | None = None) -> list[Shape]:
        require_sequences(scores)
        if labels is None:
            return [(scores[1], scores[0], 1, 1)]
        require_label_rows(labels, scores[1])
        return [(1, 2, 1, 1)]

    def _blank(self, scores: Shape) -> int:
        return self.blank_index if self.blank_index >= 0 else scores[2] - 1

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor | None = None) -> Tensor:
        blank = self._blank(scores.shape)
        read = plain.greedy_labels(scores.flatten(2), blank, self.merge_repeated)
        if labels is None:
            return read.to(scores.dtype)[..., None, None]
        labels = labels.flatten(1)
        whole = (labels + 0.5).long()
        truth, lengths = packed(whole, (labels >= 0).cumprod(1).bool() & (whole != blank))
        read_lengths = (read >= 0).sum(1)
        edits = edit_distances(read, read_lengths, truth, lengths).to(scores.dtype)
        longer = torch.maximum(read_lengths, lengths)
        is_right = (edits == 0) & (longer > 0)  # the fork does not count an empty pair
        shares = [1 - (edits / longer.clamp(min=1)).mean(), is_right.to(scores.dtype).mean()]
        return torch.stack(shares).view(1, 2, 1, 1)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        if len(bottoms) == 2:
            return None
        return plain.GreedyDecoder(self._blank(bottoms[0]), self.merge_repeated)


@fork_layer("LabelsequenceAccuracy", block="labelsequence_accuracy_param")
class LabelsequenceAccuracy(_Reader):
    """crnn.caffe's. The share of items in (N, T, C) that greedy decoding reads right."""

    bottom_count = (2, 2)

    def __init__(self, spec: Message) -> None:
        self.blank_label: int = spec.labelsequence_accuracy_param.blank_label

    def reshape(self, scores: Shape, labels: Shape) -> list[Shape]:
        require_sequences(scores)
        require_label_rows(labels, scores[0])
        return [()]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        read = plain.greedy_labels(scores.flatten(2).transpose(0, 1), self.blank_label, True)
        labels = labels.flatten(1)
        truth, lengths = packed(labels.long(), labels != self.blank_label)
        padded = F.pad(read, (0, truth.shape[1]), value=-1)[:, : truth.shape[1]]
        is_right = (padded == truth).all(1) & ((read >= 0).sum(1) == lengths)
        return is_right.to(scores.dtype).mean()
