"""The proposal layers: Cascade R-CNN's BoxGroupOutput and MS-CNN's BoxOutput."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .....core.shapes import Shape, require_axes, show
from .....errors import DefinitionError, ShapeError
from .....formats.schema import Message
from ....base import MANY, Tops
from ..choosing import ChoosesBoxes
from ..nms import suppress
from .boxes import Anchors, as_rows, coded_layer, from_corners, overlaps, to_corners


class _Proposes(ChoosesBoxes):
    """The first top has rows of an image and four corners. The second adds their scores."""

    top_count = (1, 2)
    _is_ms_cnn = False

    def _read(self, spec: Message, settings: Message) -> None:
        self.fg_thr: float = settings.fg_thr
        self.iou_thr: float = settings.iou_thr
        self.nms_type: str = settings.nms_type
        self.min_size: float = settings.min_size
        self.max_nms_num: int | None = settings.max_nms_num or None
        self.max_post_nms_num: int | None = settings.max_post_nms_num or None
        self._shapes = [(1, 5, 1, 1), (1, 6, 1, 1)][: len(spec.top)]

    def _propose(self, corners: Tensor, sizes: Tensor, scores: Tensor) -> Tops:
        """From each image's candidates. Of equal scores the first wins."""
        wanted = (scores >= self.fg_thr) & (sizes >= self.min_size).all(2)
        found = []
        for image, rows in enumerate(torch.cat([corners, scores[:, :, None]], 2)):
            rows = rows[wanted[image]]
            rows = rows[rows[:, 4].argsort(descending=True, stable=True)[: self.max_nms_num]]
            found.append(F.pad(rows[self._survivors(rows[:, :4])], (1, 0), value=image))
        rows = torch.cat(found)
        if len(rows):
            tops = [rows[:, :5].clone(), rows]
        else:
            tops = [rows.new_tensor([[0, 1, 1, 10, 10]]), rows.new_zeros(1, 6)]
        return [as_rows(top) for top in tops[: len(self._shapes)]]

    def _survivors(self, corners: Tensor) -> Tensor:
        limit, offset = self.max_post_nms_num, 0 if self._is_ms_cnn else 1
        if self.nms_type not in ("IOMU", "IOFU"):
            return suppress(corners, self.iou_thr, offset=offset, limit=limit, must_touch=True)
        boxes = from_corners(corners)
        boxes[:, 2:] -= 1 - offset
        left = torch.arange(len(boxes), device=boxes.device)
        kept = [left[:0]]
        while len(left) and len(kept) - 1 != limit:
            best, left = left[:1], left[1:]
            kept.append(best)
            shares = overlaps(boxes[best], boxes[left], self._is_ms_cnn, self.nms_type)
            left = left[shares <= self.iou_thr]
        return torch.cat(kept)


@coded_layer("BoxGroupOutput", "box_group_output_param")
class BoxGroupOutput(_Proposes):
    """Cascade R-CNN's proposals, from pairs of probabilities and deltas with anchors on axis 0."""

    bottom_count = (2, MANY)

    def __init__(self, spec: Message) -> None:
        settings = spec.box_group_output_param
        self._read(spec, settings)
        if len(spec.bottom) != 2 * len(settings.box_group_param):
            raise DefinitionError("give a box_group_param for each pair of bottoms")
        self._groups = [
            Anchors.read(spec, settings, group.field_w, group.field_h, group.stride)
            for group in settings.box_group_param
        ]

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        for bottom in bottoms:
            require_axes(bottom, 4)
        images = max(bottoms[0][0] // len(self._groups[0].sizes), 1)
        for anchors, scores, deltas in zip(self._groups, bottoms[::2], bottoms[1::2], strict=True):
            rows = images * len(anchors.sizes)
            if scores[:2] != (rows, bottoms[0][1]) or deltas != (rows, 4, *scores[2:]):
                raise ShapeError(
                    f"{len(anchors.sizes)} anchors need {rows} maps of {bottoms[0][1]} scores and "
                    f"of 4 deltas, but the shapes are {show(scores)} and {show(deltas)}"
                )
        return list(self._shapes)

    def choose(self, *bottoms: Tensor) -> Tops:
        boxes, scores = [], []
        for anchors, p, deltas in zip(self._groups, bottoms[::2], bottoms[1::2], strict=True):
            corners = to_corners(anchors.decode(anchors.by_cell(deltas))).flatten(1, 3)
            ends = corners[..., 2:].minimum(_extent(deltas, anchors))
            boxes.append(torch.cat([corners[..., :2].clamp(min=0), ends], 2))
            scores.append(1 - anchors.by_cell(p)[..., 0].flatten(1))
        corners = torch.cat(boxes, 1)
        return self._propose(corners, from_corners(corners)[..., 2:], torch.cat(scores, 1))


@coded_layer("BoxOutput", "box_output_param")
class BoxOutput(_Proposes):
    """MS-CNN's proposals. Each bottom has one anchor's class scores, then its four deltas."""

    bottom_count = (1, MANY)
    _is_ms_cnn = True

    def __init__(self, spec: Message) -> None:
        settings = spec.box_output_param
        self._read(spec, settings)
        lists = settings.field_w, settings.field_h, settings.downsample_rate
        if any(len(values) != len(spec.bottom) for values in lists):
            raise DefinitionError("give a field_w, a field_h and a downsample_rate for each bottom")
        self._groups = [
            Anchors.read(spec, settings, [width], [height], stride)
            for width, height, stride in zip(*lists, strict=True)
        ]

    def reshape(self, *heads: Shape) -> list[Shape]:
        for head in heads:
            require_axes(head, 4)
            if head[:2] != heads[0][:2] or head[1] < 6:
                raise ShapeError(
                    "each bottom needs at least 6 channels, and the first one's batch size and "
                    f"channels, but one has shape {show(head)}"
                )
        return list(self._shapes)

    def choose(self, *heads: Tensor) -> Tops:
        found = []
        for anchors, head in zip(self._groups, heads, strict=True):
            values = anchors.by_cell(head)
            boxes = anchors.decode(values[..., -4:])
            start = boxes[..., :2].clamp(min=0)  # which moves the box, and does not cut it
            size = boxes[..., 2:].minimum(_extent(head, anchors) - start)
            score = values[..., 1:-4].amax(-1, keepdim=True) - values[..., :1]
            found.append(torch.cat([start, start + size, size, score], -1).flatten(1, 3))
        rows = torch.cat(found, 1).flip(1)  # of equal scores the fork takes the last
        return self._propose(rows[..., :4], rows[..., 4:6], rows[..., 6])


def _extent(maps: Tensor, anchors: Anchors) -> Tensor:
    return maps.new_tensor([maps.shape[3] * anchors.stride, maps.shape[2] * anchors.stride])
