"""What a stage should predict for its regions, and how well it did: for training."""

import math

import torch
from torch import Tensor

from .....core.shapes import Shape, count, show
from .....errors import DefinitionError, ShapeError, UsageError
from .....formats.schema import Message
from ....base import Tops
from ....registry import fork_layer
from ....stock.labels import read_indices
from ..choosing import ChoosesBoxes
from .boxes import (
    Coding,
    as_rows,
    centre_and_size,
    coded_layer,
    from_corners,
    mean_or_minus_one,
    moved,
    overlaps,
    require_rows,
    require_same_rows,
)

_LEAST_SIDE = 32  # of a random region
_MOST_DRAWS = 1000
_TRUE_BOX = 0.975  # an overlap above it marks a true box that was added to the regions


@coded_layer("ProposalTarget", "proposal_target_param")
class ProposalTarget(ChoosesBoxes):
    """Samples regions by overlap with true boxes: rows of image, corners, label and "ignored".

    The tops are the regions, labels, box targets, inside and outside weights, the matched boxes
    (label, corners, overlap) and, optionally, a weight for each region.
    """

    bottom_count = (2, 2)
    top_count = (6, 7)
    constant_tops = tuple(range(7))

    def __init__(self, spec: Message) -> None:
        settings = spec.proposal_target_param
        self.batch_size: int = settings.batch_size
        self.fg_fraction: float = settings.fg_fraction
        self.num_img_per_batch: int = settings.num_img_per_batch
        self.fg_thr: float = settings.fg_thr
        self.bg_thr: tuple[float, float] = settings.bg_thr_lw, settings.bg_thr_hg
        self.bbox_thr: tuple[float, float] = settings.bbox_thr_lw, settings.bbox_thr_hg
        self.img_size: tuple[int, int] = settings.img_width, settings.img_height
        self.iou_weighted: bool = settings.iou_weighted
        self.pickup_discard: bool = settings.pickup_discard
        self.append_gtbox: bool = settings.append_gtbox
        self.cls_aware: bool = spec.bbox_reg_param.cls_aware
        self.ms_cnn: bool = spec.bbox_reg_param.ms_cnn
        self._coding, self._tops = Coding.read(spec), len(spec.top)
        self._classes: int = settings.cls_num if self.cls_aware else 2
        if self.batch_size < 1 and self.batch_size != -1:
            raise DefinitionError("batch_size must be above 0, or -1 for all regions")
        if self.fg_thr < settings.bg_thr_hg or self.fg_thr <= 0:
            raise DefinitionError("fg_thr must be above 0, and at least bg_thr_hg")
        if self._classes < 2:
            raise DefinitionError("give cls_num, which counts the background")

    def reshape(self, rois: Shape, truth: Shape) -> list[Shape]:
        require_rows("regions", rois, 5)
        if len(truth) < 2 or truth[1] < 7 or count(truth[2:]) != 1:
            raise ShapeError(f"the true boxes need at least 7 columns, but are {show(truth)}")
        rows = self.batch_size if self.batch_size > 0 else max(rois[0], 1)
        columns = (5, 1, *[4 * self._classes] * 3, 6, 1)
        return [(rows, size, 1, 1) for size in columns[: self._tops]]

    def choose(self, rois: Tensor, truth: Tensor) -> Tops:
        rois, truth = rois.flatten(1), truth.flatten(1)[:, :7]
        truth = truth[truth[:, 0] != -1]  # which stands for an image without objects
        for rows in (rois, truth):
            read_indices(rows[:, 0], self.num_img_per_batch, noun="batch index")
        if self.append_gtbox:
            rois = torch.cat([rois, truth[:, :5]])
        overlap, matches = self._match(rois, truth)
        objects, background = self._sample(overlap, matches)
        kept = torch.cat([rois[objects], rois[background]])
        # MS-CNN fills its batch with random regions. Cascade R-CNN only avoids an empty one.
        missing = max(self.batch_size if self.ms_cnn else 0, 1) - len(kept)
        if missing > 0:
            kept = torch.cat([kept, self._random_regions(missing, truth)])
        tops = [kept, *self._describe(kept, matches[objects], overlap[objects])]
        return [as_rows(top) for top in tops[: self._tops]]

    def _match(self, rois: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Each region's largest overlap within its image, and the true box that has it."""
        truth = torch.cat([truth, truth.new_full((1, 7), -1)])
        shares = overlaps(from_corners(rois[:, None, 1:]), from_corners(truth[:, 1:5]), self.ms_cnn)
        overlap, index = shares.masked_fill(rois[:, :1] != truth[:, 0], 0).max(1)
        return overlap, truth[index]

    def _sample(self, overlap: Tensor, matches: Tensor) -> tuple[Tensor, Tensor]:
        is_object = overlap >= self.fg_thr
        is_background = (overlap >= self.bg_thr[0]) & (overlap < self.bg_thr[1])
        if (matches[is_object, 5] < 1).any():
            raise UsageError("a true box has a label below 1; 0 is the background")
        objects, background, rest = (
            mask.nonzero()[:, 0]
            for mask in (
                is_object & (matches[:, 6] == 0),
                is_background,
                ~is_object & ~is_background,
            )
        )
        if self.batch_size == -1:
            return objects, background
        objects = _at_most(objects, math.floor(self.fg_fraction * self.batch_size + 0.5))
        room = self.batch_size - len(objects)
        background = _at_most(background, room)
        return objects, torch.cat([background, rest])[:room] if self.pickup_discard else background

    def _random_regions(self, number: int, truth: Tensor) -> Tensor:
        if min(self.img_size) <= _LEAST_SIDE:
            raise UsageError(
                f"it found too few regions; give an img_width and an img_height above "
                f"{_LEAST_SIDE}, within which to draw more"
            )
        extent, found = truth.new_tensor(self.img_size), truth.new_zeros(0, 5)
        for _ in range(_MOST_DRAWS):
            draws = torch.rand(number, 5, dtype=truth.dtype, device=truth.device)
            start = (draws[:, 1:3] * (extent - _LEAST_SIDE)).floor()
            size = (draws[:, 3:] * (extent - start)).floor().clamp(min=_LEAST_SIDE)
            images = (draws[:, :1] * self.num_img_per_batch).floor()
            rois = torch.cat([images, start, start + size - 1], 1)
            found = torch.cat([found, rois[self._match(rois, truth)[0] < self.fg_thr]])
            if len(found) >= number:
                return found[:number]
        raise UsageError("it found too few regions, and each random one lies on an object")

    def _describe(self, rois: Tensor, matches: Tensor, overlap: Tensor) -> list[Tensor]:
        """The tops after the first. The objects come first among the regions."""
        objects = torch.arange(len(matches), device=rois.device)
        matched = rois.new_zeros(len(rois), 6)
        matched[objects] = torch.column_stack([matches[:, 5].trunc(), matches[:, 1:5], overlap])
        classes = _box_classes(matches[:, 5], self._classes, self.cls_aware)
        targets, weights = rois.new_zeros(2, len(rois), self._classes, 4)
        targets[objects, classes] = self._coding.targets(
            *centre_and_size(from_corners(matches[:, 1:5])),
            *centre_and_size(from_corners(rois[objects, 1:])),
        )
        is_learned = (overlap >= self.bbox_thr[0]) & (overlap <= self.bbox_thr[1])
        weights[objects[is_learned], classes[is_learned]] = 1
        shares = rois.new_ones(len(rois), 1)
        if self.iou_weighted:
            shares[objects, 0] = overlap
        if len(objects):  # objects then weigh fg_fraction of the whole
            parts = shares[: len(objects)], shares[len(objects) :]
            for part, share in zip(parts, (self.fg_fraction, 1 - self.fg_fraction), strict=True):
                part *= share * len(rois) / part.sum()
        maps = [part.flatten(1).clone() for part in (matched[:, :1], targets, weights, weights)]
        return [*maps, matched, shares]


@fork_layer("BboxAccuracy", block="bbox_reg_param")
class BboxAccuracy(ChoosesBoxes):
    """The mean overlap of objects' regions with their boxes, after and before moving; or -1."""

    bottom_count = (3, 3)
    top_count = (1, 2)

    def __init__(self, spec: Message) -> None:
        self.ms_cnn: bool = spec.bbox_reg_param.ms_cnn
        self.cls_aware: bool = spec.bbox_reg_param.cls_aware
        self._coding, self._tops = Coding.read(spec), len(spec.top)

    def reshape(self, deltas: Shape, rois: Shape, matched: Shape) -> list[Shape]:
        require_same_rows(deltas, rois, matched)
        require_rows("deltas", deltas, max(count(deltas[1:]) // 4, 2) * 4 if self.cls_aware else 8)
        require_rows("regions", rois, 5)
        require_rows("matched boxes", matched, 6)
        return [(1, 1, 1, 1)] * self._tops

    def choose(self, deltas: Tensor, rois: Tensor, matched: Tensor) -> Tops:
        matched, deltas = matched.flatten(1), deltas.flatten(1).unflatten(1, (-1, 4))
        classes = _box_classes(matched[:, 0].clamp(min=0), deltas.shape[1], self.cls_aware)
        deltas = self._coding.deltas(deltas[torch.arange(len(deltas)).to(classes), classes])
        before, true = from_corners(rois.flatten(1)[:, 1:]), from_corners(matched[:, 1:5])
        used = (matched[:, 0] > 0) & (matched[:, 5] <= _TRUE_BOX)
        return [
            mean_or_minus_one(overlaps(boxes, true, self.ms_cnn), used).view(1, 1, 1, 1)
            for boxes in (moved(deltas, *centre_and_size(before)), before)[: self._tops]
        ]


def _box_classes(labels: Tensor, classes: int, cls_aware: bool) -> Tensor:
    return read_indices(labels if cls_aware else labels.clamp(max=1), classes, noun="class").safe


def _at_most(indices: Tensor, number: int) -> Tensor:
    if len(indices) <= number:
        return indices
    return indices[torch.randperm(len(indices), device=indices.device)[:number]]
