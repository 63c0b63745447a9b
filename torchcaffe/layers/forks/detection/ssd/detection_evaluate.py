"""DetectionEvaluate."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from .....core.shapes import Shape
from .....errors import DefinitionError
from .....formats.schema import Message
from ....registry import fork_layer
from ..choosing import ChoosesBoxes
from .pixels import Resizing, read_name_sizes
from .truths import Truths, background_error, check_rows, signed


@fork_layer("DetectionEvaluate", block="detection_evaluate_param")
class DetectionEvaluate(ChoosesBoxes):
    """Rows of (-1, class, truths, -1, -1), then of (image, class, score, true, false)."""

    bottom_count = (2, 2)
    unforced_bottoms = (0, 1)
    constant_tops = (0,)
    kept_in_pickles = ("_sizes", "_line")
    _sizes: list[tuple[int, int]] | None = None  # read at the first forward
    _line = 0  # of those, for the next image

    def __init__(self, spec: Message) -> None:
        settings = spec.detection_evaluate_param
        self.num_classes: int = settings.num_classes
        self.background_label_id = signed(settings.background_label_id)
        self.overlap_threshold: float = settings.overlap_threshold
        self.evaluate_difficult_gt: bool = settings.evaluate_difficult_gt
        self.name_size_file: str = settings.name_size_file
        self._resizing = Resizing.of(settings.resize_param) if self.name_size_file else Resizing()
        self._merge_objects: bool = settings.merge_objects
        if not self.num_classes:
            raise DefinitionError("give num_classes, counting the background")
        if not self.overlap_threshold > 0:
            raise DefinitionError("overlap_threshold must be above 0")

    def reshape(self, detections: Shape, truths: Shape) -> list[Shape]:
        check_rows(detections, 7, "detections")
        check_rows(truths, 8, "truths")
        has_background = 0 <= self.background_label_id < self.num_classes
        return [(1, 1, self.num_classes - has_background + detections[-2], 5)]

    def caution(self, *bottoms: Shape) -> str | None:
        if self.name_size_file and not Path(self.name_size_file).is_file():
            return f"it cannot score without its name_size_file, {self.name_size_file!r}"
        return None

    def choose(self, detections: Tensor, rows: Tensor) -> Tensor:
        detections = detections.detach().reshape(-1, 7)
        room = int((detections[:, 1] != -1).sum())
        detections = detections[detections[:, 0].long() != -1]
        truths = Truths.of(rows, self._merge_objects)
        end = int((truths.images == -1).nonzero()[0])
        truths = Truths(*(column[:end] for column in truths))
        for noun, labels in (("truth", truths.labels), ("detection", detections[:, 1].long())):
            if self.background_label_id >= 0 and (labels == self.background_label_id).any():
                raise background_error(noun, self.background_label_id)
        verdicts = self._judge(detections, truths)
        verdicts = pad(verdicts, (0, 0, 0, room - len(verdicts)))
        return torch.cat([self._count(truths).to(verdicts), verdicts])[None, None]

    def _count(self, truths: Truths) -> Tensor:
        classes = torch.arange(self.num_classes, device=truths.labels.device)
        classes = classes[classes != self.background_label_id]
        labels = truths.labels if self.evaluate_difficult_gt else truths.labels[~truths.difficult]
        blank = torch.full_like(classes, -1)
        return torch.stack([blank, classes, (classes[:, None] == labels).sum(1), blank, blank], 1)

    def _judge(self, detections: Tensor, truths: Truths) -> Tensor:
        """The rows for the detections."""
        present = detections[:, 0].long().unique()  # the rows that stand in for none count too
        sizes = self._next_sizes(len(present), detections.device)
        detections = detections[detections[:, 1].long() != -1]
        images, labels = detections[:, :2].long().unbind(1)
        rivals = (images[:, None] == truths.images) & (labels[:, None] == truths.labels)

        # By image and class; then by score, but only where there are truths to compete for.
        order = detections[:, 2].where(rivals.any(1), 0).argsort(descending=True, stable=True)
        for key in (labels, images):
            order = order[key[order].argsort(stable=True)]
        detections, images, rivals = detections[order], images[order], rivals[order]

        which, truth = rivals.nonzero().unbind(1)
        pairs = detections[which, 3:].float(), truths.boxes[truth].float()
        own_sizes = None if sizes is None else sizes[torch.searchsorted(present, images[which])]
        # The last column is for a detection that has no truth.
        overlaps = pairs[0].new_full((len(detections), len(truths.images) + 1), -1)
        overlaps[which, truth] = self._overlaps(*pairs, own_sizes).nan_to_num(-1, torch.inf)
        overlap, best = overlaps.max(1)

        hits, ranks = overlap >= self.overlap_threshold, torch.arange(len(best), device=best.device)
        takers = best.new_full(overlaps.shape[1:], len(best))
        takers.scatter_reduce_(0, best[hits], ranks[hits], "amin")
        is_true = takers[best] == ranks
        verdicts = torch.stack([is_true, ~is_true], 1)
        if not self.evaluate_difficult_gt:
            verdicts[hits & pad(truths.difficult, (0, 1))[best]] = False
        return torch.cat([detections[:, :2].trunc(), detections[:, 2:3], verdicts], 1)

    def _next_sizes(self, count: int, device: torch.device) -> Tensor | None:
        """The file's next lines. As in the fork, an image without any row uses none up."""
        if self._sizes is None:
            self._sizes = read_name_sizes(self.name_size_file)[1] if self.name_size_file else []
        if not self._sizes:
            return None
        sizes = [self._sizes[(self._line + index) % len(self._sizes)] for index in range(count)]
        self._line = (self._line + count) % len(self._sizes)
        return torch.tensor(sizes, device=device).reshape(-1, 2)

    def _overlaps(self, a: Tensor, b: Tensor, sizes: Tensor | None) -> Tensor:
        """Of each pair of boxes: as they are, or in the pixels of images of those sizes."""
        if sizes is not None:
            a, b = (self._resizing.to_pixels(boxes, sizes) for boxes in (a, b))
        sides = torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])
        # In pixels each side gains 1, and so boxes that do not meet share a pixel.
        shared = (sides.where((sides >= 0).all(1, keepdim=True), 0) + int(sizes is not None)).prod(
            1
        )
        extra = int(sizes is not None and not self._resizing.scale)
        own = torch.stack([a[:, 2:] - a[:, :2], b[:, 2:] - b[:, :2]])
        overlaps = shared / ((own + extra).prod(2).sum(0) - shared)
        return overlaps.where((shared > 0) & (own >= 0).all(2).all(0), 0)
