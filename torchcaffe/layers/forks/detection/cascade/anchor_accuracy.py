"""How well the proposal heads do: DetectionGroupAccuracy and DetectionAccuracy."""

import torch
from torch import Tensor

from .....core.shapes import Shape
from .....errors import DefinitionError
from .....formats.schema import Message
from ....base import Tops
from ..choosing import ChoosesBoxes
from .anchor_heads import AnchorHead
from .boxes import about, coded_layer, mean_or_minus_one, overlaps


class _Accuracy(AnchorHead, ChoosesBoxes):
    """The first top has the accuracy of all anchors and of objects'; the second, their overlap."""

    top_count = (1, 2)
    _tops: int
    _is_ms_cnn = False

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        self._check(*bottoms)
        return [(1, 1, 1, values) for values in (2, 1)[: self._tops]]

    def choose(self, *bottoms: Tensor) -> Tops:
        cells = self._cells(*bottoms)
        classes = self._classes(cells)
        used = self._is_heeded(classes) & ((classes != 0) | self._is_background(cells))
        hits = (self._guesses(cells.scores) == classes[..., None]).any(-1).to(cells.scores.dtype)
        rates = [mean_or_minus_one(hits, among) for among in (used, used & (classes != 0))]
        boxes = self._anchors.decode(cells.deltas), about(cells.centres, cells.sizes)
        is_object = self._is_heeded(cells.labels) & (cells.labels != 0)
        overlap = mean_or_minus_one(overlaps(*boxes, self._is_ms_cnn), is_object)
        return [torch.stack(rates).view(1, 1, 1, 2), overlap.view(1, 1, 1, 1)][: self._tops]

    def _guesses(self, scores: Tensor) -> Tensor:
        return scores.argmax(-1, keepdim=True)


@coded_layer("DetectionGroupAccuracy", "detection_group_accuracy_param")
class DetectionGroupAccuracy(_Accuracy):
    """Cascade R-CNN's: how many anchors get the right class, and their boxes' mean overlap."""

    bottom_count = (3, 3)

    def __init__(self, spec: Message) -> None:
        self._read_group(spec, spec.detection_group_accuracy_param)
        self._tops = len(spec.top)


@coded_layer("DetectionAccuracy", "detection_accuracy_param")
class DetectionAccuracy(_Accuracy):
    """MS-CNN's: how many anchors have their class among `top_k`, and their boxes' mean overlap."""

    bottom_count = (2, 2)
    _is_ms_cnn = True

    def __init__(self, spec: Message) -> None:
        self._read_single(spec, spec.detection_accuracy_param)
        self._tops = len(spec.top)
        self.top_k: int = spec.detection_accuracy_param.top_k
        if not 0 < self.top_k <= self.cls_num:
            raise DefinitionError("top_k must be from 1 to cls_num")

    def _guesses(self, scores: Tensor) -> Tensor:
        return scores.argsort(dim=-1, stable=True)[..., -self.top_k :]  # of equals, the last
