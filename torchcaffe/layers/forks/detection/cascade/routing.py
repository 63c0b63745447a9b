"""The layers that move regions, or pick some of them, between a cascade's stages."""

import math

import torch
from torch import Tensor

from .....core.shapes import Shape, count, legacy_shape, show
from .....errors import DefinitionError, ShapeError, UsageError
from .....formats.schema import Message, enum_name, optional
from ....base import MANY, Tops
from ....registry import fork_layer
from ....stock.labels import read_indices
from ..choosing import ChoosesBoxes
from ..ohem import hardest_by_image
from .boxes import (
    Coding,
    as_rows,
    centre_and_size,
    coded_layer,
    from_corners,
    moved,
    require_rows,
    require_same_rows,
    to_corners,
)


@coded_layer("DecodeBBox", "decode_bbox_param")
class DecodeBBox(ChoosesBoxes):
    """Moves regions by class 1's deltas. TRAIN drops inverted ones, and those on a true box."""

    bottom_count = (2, 3)

    def __init__(self, spec: Message) -> None:
        self.gt_iou_thr: float = spec.decode_bbox_param.gt_iou_thr
        self._coding = Coding.read(spec)
        self._drops = enum_name(spec, "phase") == "TRAIN"
        if len(spec.bottom) == 3 and not self._drops:
            raise DefinitionError("it takes a third bottom, the matched boxes, only in TRAIN")

    def reshape(self, deltas: Shape, rois: Shape, *matched: Shape) -> list[Shape]:
        require_rows("deltas", deltas, 8)
        require_rows("regions", rois, 5)
        require_same_rows(deltas, rois, *matched)
        return [(rois[0], 5, 1, 1)]

    def choose(self, deltas: Tensor, rois: Tensor, *matched: Tensor) -> Tensor:
        rois, deltas = rois.flatten(1), self._coding.deltas(deltas.flatten(1)[:, 4:])
        corners = to_corners(moved(deltas, *centre_and_size(from_corners(rois[:, 1:]))))
        rows = torch.cat([rois[:, :1], corners], 1)
        if self._drops:
            dropped = (corners[:, :2] > corners[:, 2:]).any(1)
            if matched:
                dropped |= matched[0].flatten(1)[:, -1] >= self.gt_iou_thr
            rows = rows[~dropped]
            if not len(rows):
                raise UsageError("no region is left: each is inverted, or lies on a true box")
        return as_rows(rows)


@fork_layer("ScaleRoute", block="scale_route_param")
class ScaleRoute(ChoosesBoxes):
    """Each bottom's rows for the regions whose side lies in a range, or else for the nearest."""

    bottom_count = top_count = (1, MANY)

    def __init__(self, spec: Message) -> None:
        low, high = (optional(spec.scale_route_param, f"{end}_scale") for end in ("low", "high"))
        ends = [end for end in (low, high) if end is not None]
        if not all(end > 0 for end in ends) or ends != sorted(ends):
            raise DefinitionError("low_scale and high_scale must be above 0, and in that order")
        if len(spec.top) != len(spec.bottom):
            raise DefinitionError("give a top for each bottom")
        self.low_scale: float = low or 0.0
        self.high_scale: float = high or math.inf
        self._middle = math.sqrt(ends[0] * ends[-1]) if ends else 256.0
        self.constant_tops = tuple(range(len(spec.top)))

    def reshape(self, rois: Shape, *others: Shape) -> list[Shape]:
        require_rows("regions", rois, 5)
        require_same_rows(rois, *others)
        return [(1, *legacy_shape(shape)[1:]) for shape in (rois, *others)]

    def choose(self, rois: Tensor, *others: Tensor) -> Tops:
        sizes = from_corners(rois.flatten(1)[:, 1:])[:, 2:]
        sides = torch.where((sizes >= 1).all(1), sizes.prod(1), 0).sqrt()
        chosen = ((sides >= self.low_scale) & (sides < self.high_scale)).nonzero()[:, 0]
        if not len(chosen):
            if not (sides > 0).any():
                raise UsageError("no region has an area, so none is nearest to its range")
            chosen = (sides / self._middle).log2().abs().argmin()[None]
        return _rows_of(chosen, rois, *others)


@fork_layer("HardMining", block="hard_mining_param")
class HardMining(ChoosesBoxes):
    """Takes losses, regions and more. Keeps each image's hardest rows, then the hardest left."""

    bottom_count = (2, MANY)
    top_count = (1, MANY)

    def __init__(self, spec: Message) -> None:
        self.num_roi_per_image: int = spec.hard_mining_param.num_roi_per_image
        self.num_image: int = spec.hard_mining_param.num_image
        if not (self.num_roi_per_image and self.num_image):
            raise DefinitionError("num_roi_per_image and num_image must be above 0")
        if len(spec.top) != len(spec.bottom) - 1:
            raise DefinitionError("give a top for each bottom but the first")
        self.constant_tops = tuple(range(len(spec.top)))

    def reshape(self, losses: Shape, rois: Shape, *others: Shape) -> list[Shape]:
        require_rows("regions", rois, 5)
        require_same_rows(losses, rois, *others)
        if count(losses[1:]) != 1:
            raise ShapeError(f"it needs one loss for each region, but they are {show(losses)}")
        rows = min(self.num_image * self.num_roi_per_image, rois[0])
        return [(rows, *legacy_shape(shape)[1:]) for shape in (rois, *others)]

    def choose(self, losses: Tensor, rois: Tensor, *others: Tensor) -> Tops:
        images = read_indices(rois.flatten(1)[:, 0], self.num_image, noun="batch index").safe
        # Of equal losses the fork takes the last.
        order = losses.flatten().argsort(stable=True).flip(0)
        is_hard = hardest_by_image(images[order], self.num_roi_per_image)
        order = torch.cat([order[is_hard], order[~is_hard]])
        chosen = order[: self.num_image * self.num_roi_per_image].sort().values
        return _rows_of(chosen, rois, *others)


def _rows_of(chosen: Tensor, *blobs: Tensor) -> list[Tensor]:
    return [blob.reshape(legacy_shape(blob.shape))[chosen] for blob in blobs]
