"""DetectionOutput."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .....core.shapes import Shape
from .....errors import ConversionError, DefinitionError, ShapeError, UnsupportedError
from .....formats.schema import Message, enum_name, optional
from .....kernels.modes import is_exporting
from ....base import Layer
from ....context import Context
from ....forms import Form
from ....plain import ssd as plain
from ....registry import fork_layer
from ..nms import suppress
from .heads import check_coarse, check_heads, count_priors
from .results import ResultFiles, record


@fork_layer("DetectionOutput", block="detection_output_param")
class DetectionOutput(Layer):
    """SSD's box decoding and NMS. Each row is an image, a class, a score and four corners.

    RefineDet adds two bottoms, its coarse scores and offsets. TextBoxes++ adds an outline to a row.
    """

    bottom_count = (3, 5)
    refused_bottoms: tuple[int, ...] = (0, 1, 2, 3, 4)
    unforced_bottoms = refused_bottoms
    constant_tops = (0,)
    shapes_depend_on_values = True
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        # visualize and its fields draw on the screen. They do not change the top.
        settings, nms = spec.detection_output_param, spec.detection_output_param.nms_param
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
        self.clip_results: bool = settings.clip_results
        self.outline_values = {None: 0, True: 8, False: 5}[optional(settings, "use_polygon")]
        self._objectness_score: float = settings.objectness_score
        self._is_refinedets = len(spec.bottom) == 5 or settings.HasField("objectness_score")
        self._results = ResultFiles.of(settings.save_output_param, self.background_label_id)
        self._check_relatives(len(spec.bottom))
        if not self.num_classes:
            raise DefinitionError("give num_classes, counting the background")
        if not (self.nms_threshold >= 0 and 0 < self.eta <= 1):
            raise DefinitionError("nms_threshold must be 0 or more, and eta above 0 and at most 1")
        if not self.normalized_bbox and self.code_type == "CORNER_SIZE":
            raise UnsupportedError("normalized_bbox: false is OpenCV's, which lacks CORNER_SIZE")
        if self.clip and not self.normalized_bbox and len(spec.bottom) == 3:
            raise DefinitionError("to clip boxes in pixels, give the image as a fourth bottom")

    def reshape(self, loc: Shape, conf: Shape, priors: Shape, *extra: Shape) -> list[Shape]:
        number = count_priors(priors, needs_variances=not self.variance_encoded_in_target)
        values = (4 + self.outline_values) * self._boxes_per_prior
        check_heads(loc, conf, number, values, self.num_classes)
        if self._least_objectness(extra) is not None:
            check_coarse(extra, loc[0], number, "a fourth bottom must be the image, or else ")
            if self.clip and not self.normalized_bbox:
                raise ShapeError("to clip boxes in pixels, the fourth bottom must be the image")
        return [(1, 1, 1, 7 + self.outline_values)]

    def forward(
        self, ctx: Context, loc: Tensor, conf: Tensor, priors: Tensor, *extra: Tensor
    ) -> Tensor:
        if is_exporting():
            raise ConversionError(
                "its NMS cannot be traced; use torchcaffe.converters.to_onnx, or to_pt2 with "
                "nms=False"
            )
        if loc.is_meta:
            return loc.new_empty(self.reshape(loc.shape, conf.shape, priors.shape)[0])
        select = self._select_and_record
        if torch.compiler.is_compiling():  # which would start anew for each number of boxes
            select = torch.compiler.disable(select)
        return select(*self.decode(loc, conf, priors, *extra)).to(loc.dtype)

    def decode(
        self, loc: Tensor, conf: Tensor, priors: Tensor, *extra: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Boxes (N, priors, 1 or classes, 4 or more) and scores (N, priors, classes)."""
        boxes = plain.decode_boxes(
            loc,
            priors,
            extra[1] if len(extra) == 2 else None,
            self._boxes_per_prior,
            self.outline_values,
            self.code_type,
            self.variance_encoded_in_target,
            0.0 if self.normalized_bbox else 1.0,
        )
        if self.clip:
            boxes = plain.clip_boxes(boxes, None if self.normalized_bbox else extra[0])
        least = self._least_objectness([x.shape for x in extra])
        return boxes, plain.class_scores(conf, self.num_classes, next(iter(extra), None), least)

    def select(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """The top, from what `decode` gives."""
        found = [self._detect(index, boxes[index], scores[index]) for index in range(len(boxes))]
        if not any(map(len, found)):
            return self.no_detections(scores)[None, None]
        return torch.cat([rows[rows[:, 1].argsort(stable=True)] for rows in found])[None, None]

    def no_detections(self, scores: Tensor) -> Tensor:
        """The rows that stand in when the whole batch has none."""
        images = torch.arange(scores.shape[0], dtype=scores.dtype, device=scores.device)
        blanks = scores.new_full((scores.shape[0], 6 + self.outline_values), -1)
        return torch.cat([images[:, None], blanks], 1)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        floor = self.confidence_threshold
        return plain.DetectionOutput(
            self.num_classes,
            self.code_type,
            None if floor == -torch.inf else floor,
            self.nms_threshold,
            self.top_k,
            self.keep_top_k,
            self.eta,
            self.background_label_id,
            self.share_location,
            self.variance_encoded_in_target,
            self.normalized_bbox,
            self.clip,
            self.clip_results,
            self._least_objectness(bottoms[3:]),
            self.outline_values,
        )

    def _select_and_record(self, boxes: Tensor, scores: Tensor) -> Tensor:
        top = self.select(boxes, scores)
        if self._results:
            record(self._results, top, len(boxes))
        return top

    @property
    def _boxes_per_prior(self) -> int:
        return 1 if self.share_location else self.num_classes

    def _least_objectness(self, extra: Sequence[Sequence[int]]) -> float | None:
        """None unless a fourth bottom holds RefineDet's coarse scores. In SSD it is the image."""
        is_refinedets = extra and (self._is_refinedets or len(extra[0]) != 4)
        return self._objectness_score if is_refinedets else None

    def _check_relatives(self, bottoms: int) -> None:
        if self.outline_values and (
            self.code_type != "CENTER_SIZE" or self.variance_encoded_in_target or self.clip
        ):
            raise UnsupportedError(
                "use_polygon needs code_type: CENTER_SIZE, without variance_encoded_in_target or "
                "clip; TextBoxes++ decodes its outlines in no other way"
            )
        if bottoms == 5 and not self.share_location:
            raise DefinitionError("RefineDet's fifth bottom needs share_location: true")

    def _detect(self, image: int, boxes: Tensor, scores: Tensor) -> Tensor:
        """One image's rows, best first."""
        labels, priors, scores = self._candidates(scores.T.contiguous())
        boxes = boxes[priors, 0 if self.share_location else labels]
        # All classes go through together, best first, so that the work ends at keep_top_k.
        kept = suppress(
            boxes[:, :4],
            self.nms_threshold,
            offset=0 if self.normalized_bbox else 1,
            must_touch=not self.normalized_bbox,
            eta=self.eta,
            limit=self.keep_top_k,
            groups=labels,
        )
        heads = [torch.full_like(scores, image), labels.to(scores.dtype), scores]
        boxes = boxes[kept].clamp(0, 1) if self.clip_results else boxes[kept]
        return torch.cat([torch.stack(heads, 1)[kept], boxes], 1)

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
