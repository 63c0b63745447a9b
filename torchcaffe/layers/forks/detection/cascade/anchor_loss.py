"""The losses of the proposal heads: DetectionGroupLoss and DetectionLoss."""

import math

import torch
from torch import Tensor

from .....core.shapes import Shape
from .....errors import DefinitionError, quoted
from .....formats.schema import Message, given
from ....base import Diffs
from ....context import Context
from ....stock.labels import read_indices
from .anchor_heads import AnchorHead, Cells
from .boxes import coded_layer

_FLT_MIN = torch.finfo(torch.float32).tiny
_MINING = ("random", "bootstrap", "mixture")


class _Loss(AnchorHead):
    """Softmax on sampled anchors, plus a box loss on objects. The top has the sum, then the latter.

    As in the forks, a gradient enters through the sum alone.
    """

    is_loss = True

    def _read_loss(self, settings: Message, is_smooth: bool, is_bounded: bool) -> None:
        self.box_weight: float = getattr(settings, "lambda")
        self.bg_multiple: int = settings.bg_multiple
        self.pos_neg_weighted: bool = settings.pos_neg_weighted
        self.is_smooth, self.is_bounded = is_smooth, is_bounded

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        self._check(*bottoms)
        return [(1, 1, 1, 2)]

    def _sample(self, cells: Cells, p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which anchors count as objects, which as background, and their weights."""
        raise NotImplementedError

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        cells = self._cells(*bottoms)
        p, classes = cells.scores.softmax(-1), self._classes(cells)
        objects, background, weights = self._sample(cells, p)
        used = (objects | background) & self._is_heeded(classes)
        label = read_indices(torch.where(used, classes, 0)[..., None], self.cls_num)
        weights = torch.where(used, weights / used.sum().clamp(min=1), 0)[..., None]
        class_loss = -(p.gather(-1, label.safe).clamp(min=_FLT_MIN).log() * weights).sum()

        objects = (objects & self._is_heeded(cells.labels))[..., None]
        error = torch.where(objects, self._errors(cells), 0)
        slope = error.clamp(-1, 1) if self.is_smooth else error
        scale = self.box_weight / (4 * objects.sum()).clamp(min=1).to(p.dtype)
        box_loss = (slope * (error - slope / 2)).sum() * scale
        is_label = label.safe == torch.arange(self.cls_num, device=p.device)
        ctx.save(torch.cat([(p - is_label.to(p.dtype)) * weights, slope * scale], -1))
        return label.flag(torch.stack([class_loss + box_loss, box_loss]).view(1, 1, 1, 2))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        diff = (ctx.saved[0] * g[0, 0, 0, 0]).movedim(-1, 2).flatten(0, 1)
        return [*diff.split([shape[1] for shape in ctx.shapes[:-1]], 1), None]

    def _errors(self, cells: Cells) -> Tensor:
        anchors, deltas = self._anchors, cells.deltas
        mean, std = anchors.coding
        if self.is_bounded:  # the bounds stop no gradient
            most = deltas.new_tensor([anchors.most_shift] * 2 + [anchors.most_growth] * 2)
            middle = deltas.new_tensor([(mean[i] + mean[i + 1]) / 2 for i in (0, 0, 2, 2)])
            spread = deltas.new_tensor([math.sqrt(std[i] * std[i + 1]) for i in (0, 0, 2, 2)])
            deltas = deltas.clamp((-most - middle) / spread, (most - middle) / spread)
        true = cells.centres, cells.sizes.clamp(min=2)
        return deltas - anchors.coding.targets(*true, *anchors.place(deltas))

    def _balanced(self, weights: Tensor, objects: Tensor, background: Tensor) -> Tensor:
        """Scaled so that the background weighs `bg_multiple` times as much as the objects."""
        share, total = 1 / (1 + self.bg_multiple), (objects | background).sum().to(weights.dtype)
        of_objects, of_background = ((weights * among).sum() for among in (objects, background))
        return (
            weights * total * torch.where(objects, share / of_objects, (1 - share) / of_background)
        )


@coded_layer("DetectionGroupLoss", "detection_group_loss_param")
class DetectionGroupLoss(_Loss):
    """Cascade R-CNN's loss for proposals. It mines each image's background over all anchors."""

    bottom_count = (3, 3)
    unforced_bottoms = (2,)

    def __init__(self, spec: Message) -> None:
        settings = spec.detection_group_loss_param
        self._read_group(spec, settings)
        kind = _one_of(settings, "bbox_loss_type", "Smooth_L1", "Euclidean_L2")
        is_bounded = len(given(settings, "field_xyr", "field_whr")) == 2
        self._read_loss(settings, kind == "Smooth_L1", is_bounded)
        self.neg_mining_type = _one_of(settings, "neg_mining_type", *_MINING)
        _one_of(settings, "neg_ranking_type", "conf_loss", "conf_prob")  # both give one order
        self.min_num_neg: int = settings.min_num_neg
        self.batch_size: int = settings.batch_size
        if self.batch_size < 1 and self.batch_size != -1:
            raise DefinitionError("batch_size must be above 0, or -1 for every object")

    def _sample(self, cells: Cells, p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        objects, candidates = cells.labels > 0, self._is_background(cells)
        if self.batch_size == -1:
            wanted = (_per_image(objects) * self.bg_multiple).clamp(min=self.min_num_neg)
        else:
            most = math.floor(self.batch_size / (1 + self.bg_multiple) + 0.5)
            objects = _best(torch.rand_like(cells.overlaps), objects, most)
            wanted = self.batch_size - _per_image(objects)
        hard = {"random": wanted * 0, "mixture": (wanted + 1) // 2}.get(
            self.neg_mining_type, wanted
        )
        background = _best(-p[..., 0], candidates, hard)
        if self.neg_mining_type != "bootstrap":
            draws = torch.rand_like(cells.overlaps)
            background = background | _best(draws, candidates & ~background, wanted - hard)
        weights = torch.ones_like(cells.overlaps)
        if self.pos_neg_weighted:
            weights = self._balanced(weights, objects, background)
        return objects, background, weights


@coded_layer("DetectionLoss", "detection_loss_param")
class DetectionLoss(_Loss):
    """MS-CNN's loss for one anchor's proposals. It mines each image's background by class."""

    bottom_count = (2, 2)
    refused_bottoms = unforced_bottoms = (1,)

    def __init__(self, spec: Message) -> None:
        settings = spec.detection_loss_param
        self._read_single(spec, settings)
        self._read_loss(settings, settings.bb_smooth, is_bounded=True)
        self.sample_mode: str = settings.sample_mode  # any other word takes all the background
        self.iou_weighted: bool = settings.iou_weighted

    def _sample(self, cells: Cells, p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        objects, background = cells.labels != 0, self._is_background(cells)
        if self.sample_mode in _MINING:
            background = self._mine(cells, objects, background)
        weights = torch.ones_like(cells.overlaps)
        if self.iou_weighted:
            weights = torch.where(objects, cells.overlaps, weights)
        if self.pos_neg_weighted:
            balanced = self._balanced(weights, objects, background)
            weights = torch.where((weights * objects).sum() != 0, balanced, weights)
        return objects, background, weights

    def _mine(self, cells: Cells, objects: Tensor, candidates: Tensor) -> Tensor:
        parts, chosen = 2 if self.sample_mode == "mixture" else 1, torch.zeros_like(candidates)
        if self.sample_mode != "bootstrap":
            # Cells are drawn with replacement, and a draw that is no background is lost.
            least, area = 4 * (self.cls_num - 1), math.prod(objects.shape[1:])
            draws = (_per_image(objects) * self.bg_multiple // parts).clamp(min=least)
            shape = len(objects), area * self.bg_multiple + least
            drawn = torch.randint(area, shape, device=objects.device)
            counts = (torch.arange(shape[1], device=objects.device) < draws).long()
            hits = counts.new_zeros(len(objects), area).scatter_add(1, drawn, counts)
            chosen = candidates & (hits > 0).view(objects.shape)
        for label in range(1, self.cls_num) if self.sample_mode != "random" else ():
            wanted = _per_image(self._classes(cells) == label) * self.bg_multiple // parts
            chosen = chosen | _best(cells.scores[..., label], candidates, wanted.clamp(min=4))
        return chosen


def _per_image(marks: Tensor) -> Tensor:
    return marks.flatten(1).sum(1, keepdim=True)


def _best(scores: Tensor, among: Tensor, number: Tensor | int) -> Tensor:
    """Marks that many of each image's marked cells, by score. Of equals, the last."""
    order = scores.flatten(1).argsort(dim=1, stable=True).flip(1)
    marks = among.flatten(1).gather(1, order)
    return marks.scatter(1, order, marks & (marks.cumsum(1) <= number)).view(among.shape)


def _one_of(settings: Message, field: str, *words: str) -> str:
    word: str = getattr(settings, field)
    if word not in words:
        raise DefinitionError(f"{field} must be one of {quoted(words)}, but is {word!r}")
    return word
