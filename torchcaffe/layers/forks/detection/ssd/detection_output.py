"""DetectionOutput."""

import torch
from torch import Tensor

from .....core.shapes import Shape, count, show
from .....errors import ConversionError, DefinitionError, ShapeError, UnsupportedError
from .....formats.schema import Message, enum_name, optional
from .....kernels.modes import is_exporting
from ....base import MANY, Layer
from ....context import Context
from ....registry import fork_layer
from ..nms import suppress


@fork_layer("DetectionOutput", block="detection_output_param")
class DetectionOutput(Layer):
    """SSD's box decoding and NMS. Each row is an image, a class, a score and four corners."""

    bottom_count = (3, MANY)
    refused_bottoms = unforced_bottoms = (0, 1, 2, 3)
    constant_tops = (0,)
    shapes_depend_on_values = True
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        # save_output_param and visualize write files and draw. They do not change the top.
        settings, nms = spec.detection_output_param, spec.detection_output_param.nms_param
        if len(spec.bottom) > 4:
            raise UnsupportedError("a fifth bottom, as in RefineDet, is not supported")
        self.num_classes: int = settings.num_classes
        self.share_location: bool = settings.share_location
        self.background_label_id: int = settings.background_label_id
        self.code_type = enum_name(settings, "code_type")
        self.variance_encoded_in_target: bool = settings.variance_encoded_in_target
        threshold = optional(settings, "confidence_threshold")
        self.confidence_threshold: float = -torch.inf if threshold is None else threshold
        self.nms_threshold: float = nms.nms_threshold
        self.eta: float = nms.eta
        self.top_k = _limit(optional(nms, "top_k"))
        self.keep_top_k = _limit(settings.keep_top_k)
        self.normalized_bbox: bool = settings.normalized_bbox  # these two are OpenCV's
        self.clip: bool = settings.clip
        if not self.num_classes:
            raise DefinitionError("give num_classes, counting the background")
        if not (self.nms_threshold >= 0 and 0 < self.eta <= 1):
            raise DefinitionError("nms_threshold must be 0 or more, and eta above 0 and at most 1")
        if not self.normalized_bbox and self.code_type == "CORNER_SIZE":
            raise UnsupportedError("normalized_bbox: false is OpenCV's, which lacks CORNER_SIZE")
        if self.clip and not self.normalized_bbox and len(spec.bottom) == 3:
            raise DefinitionError("to clip boxes in pixels, give the image as a fourth bottom")

    def reshape(self, loc: Shape, conf: Shape, priors: Shape, *image: Shape) -> list[Shape]:
        channels = (1, 2) if self.variance_encoded_in_target else (2,)
        if len(priors) < 3 or priors[1] not in channels or priors[2] % 4 or count(priors[3:]) != 1:
            raise ShapeError(f"the priors must have shape (1, 2, 4 * count), not {show(priors)}")
        if not loc or loc[:1] != conf[:1]:
            raise ShapeError(f"locations {show(loc)} and scores {show(conf)} differ in their batch")
        number = priors[2] // 4
        wanted = number * 4 * self._boxes_per_prior, number * self.num_classes
        if (count(loc[1:]), count(conf[1:])) != wanted:
            raise ShapeError(
                f"{number} priors need {wanted[0]} location values and {wanted[1]} scores for each "
                f"image, but there are {count(loc[1:])} and {count(conf[1:])}. Check num_classes "
                "and the PriorBox layers; a fork that adds priors in its code, as FaceBoxes does, "
                "is not supported"
            )
        if image and len(image[0]) != 4:
            raise ShapeError(f"a fourth bottom must be the image, but is {show(image[0])}")
        return [(1, 1, 1, 7)]

    def forward(
        self, ctx: Context, loc: Tensor, conf: Tensor, priors: Tensor, *image: Tensor
    ) -> Tensor:
        if is_exporting():
            raise ConversionError(
                "its NMS cannot be traced; use torchcaffe.converters.to_onnx, or to_pt2 with "
                "nms=False"
            )
        if loc.is_meta:
            return loc.new_empty(self.reshape(loc.shape, conf.shape, priors.shape)[0])
        select = self.select
        if torch.compiler.is_compiling():  # which would start anew for each number of boxes
            select = torch.compiler.disable(select)
        return select(*self.decode(loc, conf, priors, *image)).to(loc.dtype)

    def decode(
        self, loc: Tensor, conf: Tensor, priors: Tensor, *image: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Boxes (N, priors, 1 or classes, 4) and scores (N, priors, classes)."""
        wide = torch.promote_types(loc.dtype, torch.float32)
        batch, number = loc.shape[0], priors.shape[2] // 4
        # With the coordinates on the first axis, the arithmetic runs along long rows.
        deltas = loc.to(wide).reshape(batch, number, self._boxes_per_prior, 4).permute(3, 0, 2, 1)
        columns = priors[0].to(wide).reshape(priors.shape[1], 1, 1, number, 4)
        columns, deltas = columns.permute(0, 4, 1, 2, 3).contiguous(), deltas.contiguous()
        if not self.variance_encoded_in_target:
            deltas = deltas * columns[1]
        boxes = self._move(columns[0], deltas)
        if self.clip and self.normalized_bbox:
            boxes = boxes.clamp(0, 1)
        elif self.clip:
            ends = [boxes.new_ones(1, 1, 1, 1) * (size - 1) for size in image[0].shape[:1:-1]]
            boxes = torch.minimum(boxes, torch.cat(ends * 2)).clamp(min=0)
        return boxes.permute(1, 3, 2, 0), conf.to(wide).reshape(batch, number, self.num_classes)

    def select(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """The top, from what `decode` gives."""
        found = [self._detect(index, boxes[index], scores[index]) for index in range(len(boxes))]
        if not any(map(len, found)):
            return self.no_detections(scores)[None, None]
        return torch.cat([rows[rows[:, 1].argsort(stable=True)] for rows in found])[None, None]

    @staticmethod
    def no_detections(scores: Tensor) -> Tensor:
        """The rows that stand in when the whole batch has none."""
        images = torch.arange(scores.shape[0], dtype=scores.dtype, device=scores.device)
        return torch.cat([images[:, None], scores.new_full((scores.shape[0], 6), -1)], 1)

    @property
    def _boxes_per_prior(self) -> int:
        return 1 if self.share_location else self.num_classes

    def _move(self, priors: Tensor, deltas: Tensor) -> Tensor:
        if self.code_type == "CORNER":
            return priors + deltas
        low, high = priors[:2], priors[2:]
        size = high - low if self.normalized_bbox else high - low + 1
        if self.code_type == "CORNER_SIZE":
            return priors + deltas * torch.cat([size, size])
        centre, half = deltas[:2] * size + (low + size / 2), deltas[2:].exp() * size / 2
        return torch.cat([centre - half, centre + half])

    def _detect(self, image: int, boxes: Tensor, scores: Tensor) -> Tensor:
        """One image's rows, best first."""
        labels, priors, scores = self._candidates(scores.T.contiguous())
        boxes = boxes[priors, 0 if self.share_location else labels]
        # All classes go through together, best first, so that the work ends at keep_top_k.
        kept = suppress(
            boxes,
            self.nms_threshold,
            offset=0 if self.normalized_bbox else 1,
            must_touch=not self.normalized_bbox,
            eta=self.eta,
            limit=self.keep_top_k,
            groups=labels,
        )
        heads = [torch.full_like(scores, image), labels.to(scores.dtype), scores]
        return torch.cat([torch.stack(heads, 1)[kept], boxes[kept]], 1)

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The labels, priors and scores that enter NMS: by score, then label, then prior."""
        chosen = scores > self.confidence_threshold
        if 0 <= self.background_label_id < self.num_classes:
            chosen[self.background_label_id] = False
        if self.top_k is not None and chosen.count_nonzero() > self.top_k:
            crowded = (chosen.count_nonzero(1) > self.top_k).nonzero()[:, 0]
            rivals = torch.where(chosen[crowded], scores[crowded], -torch.inf)
            chosen[crowded] = _best(rivals, self.top_k)
        labels, priors = chosen.nonzero().unbind(1)
        values, order = scores[labels, priors].sort(descending=True, stable=True)
        return labels[order], priors[order], values


def _best(scores: Tensor, k: int) -> Tensor:
    """Marks what a stable sort would put in the first k places of each row, without sorting."""
    if not (k and len(scores)):
        return torch.zeros_like(scores, dtype=torch.bool)
    last = scores.topk(k, sorted=False).values.amin(1, keepdim=True)
    marked = scores >= last
    if marked.count_nonzero() == k * len(scores):
        return marked
    above, level = scores > last, scores == last
    return above | (level & (level.cumsum(1) <= k - above.sum(1, keepdim=True)))


def _limit(value: int | None) -> int | None:
    return None if value is None or value < 0 else value
