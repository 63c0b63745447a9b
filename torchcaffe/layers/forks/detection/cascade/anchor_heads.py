"""What the losses and the accuracies of the proposal heads read."""

from typing import NamedTuple

import torch
from torch import Tensor

from .....core.shapes import Shape, require_axes, show
from .....errors import DefinitionError, ShapeError
from .....formats.schema import Message, optional
from ....base import Layer
from .boxes import Anchors


class Cells(NamedTuple):
    """Each as (images, anchors, H, W), and perhaps a last axis of values."""

    scores: Tensor
    deltas: Tensor
    labels: Tensor  # whole numbers
    centres: Tensor  # of the true boxes
    sizes: Tensor
    overlaps: Tensor  # of the anchors with those


class AnchorHead(Layer):
    """Its last bottom has, for each anchor, maps of a label, a true box and an overlap.

    Before it come class scores and deltas: as two bottoms in Cascade R-CNN, as one in MS-CNN.
    """

    allows_in_place = False

    def _read_group(self, spec: Message, settings: Message) -> None:
        self._read(spec, settings)
        self._anchors = Anchors.read(
            spec, settings, settings.field_w, settings.field_h, settings.stride
        )

    def _read_single(self, spec: Message, settings: Message) -> None:
        self._read(spec, settings)
        if settings.coord_num != 4:
            raise DefinitionError("coord_num must be 4")
        self._anchors = Anchors.read(
            spec, settings, [settings.field_w], [settings.field_h], settings.downsample_rate
        )

    def _read(self, spec: Message, settings: Message) -> None:
        self.cls_num: int = settings.cls_num
        self.objectness: bool = settings.objectness
        self.bg_threshold: float = settings.bg_threshold
        self.ignore_label: int | None = optional(spec.loss_param, "ignore_label")
        if self.cls_num < 2 or (self.objectness and self.cls_num != 2):
            raise DefinitionError("cls_num must be at least 2, and exactly 2 with objectness")

    def _check(self, *bottoms: Shape) -> None:
        require_axes(bottoms[0], 4)
        (rows, _, *size), anchors = bottoms[0], len(self._anchors.sizes)
        channels = (self.cls_num, 4, 6) if len(bottoms) == 3 else (self.cls_num + 4, 6)
        if rows % anchors or list(bottoms) != [(rows, n, *size) for n in channels]:
            raise ShapeError(
                f"the bottoms need {show(channels)} channels, one size, and a multiple of "
                f"{anchors} on axis 0, but have {', '.join(map(show, bottoms))}"
            )

    def _cells(self, *bottoms: Tensor) -> Cells:
        values = self._anchors.by_cell(torch.cat(bottoms, 1))
        scores, deltas, labels, *box, overlaps = values.split([self.cls_num, 4, 1, 2, 2, 1], -1)
        return Cells(scores, deltas, labels[..., 0].long(), box[0], box[1], overlaps[..., 0])

    def _classes(self, cells: Cells) -> Tensor:
        return cells.labels.clamp(max=1) if self.objectness else cells.labels

    def _is_heeded(self, labels: Tensor) -> Tensor:
        if self.ignore_label is None:
            return torch.ones_like(labels, dtype=torch.bool)
        return labels != self.ignore_label

    def _is_background(self, cells: Cells) -> Tensor:
        return (cells.labels == 0) & (cells.overlaps < self.bg_threshold)
