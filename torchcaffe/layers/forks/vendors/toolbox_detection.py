"""DetectionOutputExtended, from Intel's training toolbox."""

import torch
from torch import Tensor

from ....core.shapes import Shape, show
from ....errors import ConversionError, DefinitionError, ShapeError
from ....formats.schema import Message, enum_name, optional
from ....kernels.modes import is_exporting
from ...base import Layer
from ...context import Context
from ...plain.ssd import decode_boxes
from ...registry import fork_layer
from ..detection.nms import suppress
from ..detection.ssd.heads import check_heads, count_priors

_ROW = 10


@fork_layer("DetectionOutputExtended", block="detection_output_param")
class DetectionOutputExtended(Layer):
    """SSD's output for one class. A row ends in the box's anchor, and its cell's column and row."""

    bottom_count = (3, 3)
    refused_bottoms = unforced_bottoms = (0, 1, 2)
    constant_tops = (0,)
    shapes_depend_on_values = True
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings, nms = spec.detection_output_param, spec.detection_output_param.nms_param
        self.share_location: bool = settings.share_location
        self.code_type = enum_name(settings, "code_type")
        self.variance_encoded_in_target: bool = settings.variance_encoded_in_target
        threshold, top_k = optional(settings, "confidence_threshold"), optional(nms, "top_k")
        self.confidence_threshold: float = -torch.inf if threshold is None else threshold
        self.nms_threshold: float = nms.nms_threshold
        self.eta: float = nms.eta
        self.top_k: int | None = None if top_k is None or top_k < 0 else top_k
        self.keep_top_k: int | None = None if settings.keep_top_k < 0 else settings.keep_top_k
        if settings.num_classes != 2:
            raise DefinitionError("num_classes must be 2: the background and the objects")
        if not (self.nms_threshold >= 0 and 0 < self.eta <= 1):
            raise DefinitionError("nms_threshold must be 0 or more, and eta above 0 and at most 1")

    def reshape(self, loc: Shape, conf: Shape, priors: Shape) -> list[Shape]:
        number = count_priors(priors, needs_variances=not self.variance_encoded_in_target)
        if len(loc) != 4 or loc[3] % 4 or not self.share_location:
            raise ShapeError(
                f"it needs share_location, and locations of shape (N, H, W, 4 * anchors), but "
                f"has {show(loc)}"
            )
        check_heads(loc, conf, number, 4, 2)
        return [(1, 1, 1, _ROW)]

    def forward(self, ctx: Context, loc: Tensor, conf: Tensor, priors: Tensor) -> Tensor:
        if is_exporting():
            raise ConversionError("its NMS cannot be traced; stop before it with `outputs`")
        if loc.is_meta:
            return loc.new_empty(1, 1, 1, _ROW)
        coding = self.code_type, self.variance_encoded_in_target
        boxes = decode_boxes(loc, priors, None, 1, 0, *coding, 0.0)[:, :, 0]
        select = self._select
        if torch.compiler.is_compiling():  # which would start anew for each number of boxes
            select = torch.compiler.disable(select)
        scores = conf.reshape(len(conf), -1, 2)[..., 1].to(boxes.dtype)
        return select(boxes, scores, loc.shape[2], loc.shape[3] // 4).to(loc.dtype)[None, None]

    def _select(self, boxes: Tensor, scores: Tensor, width: int, anchors: int) -> Tensor:
        rows = []
        for image, (its_boxes, its_scores) in enumerate(zip(boxes, scores, strict=True)):
            index = self._kept(its_boxes, its_scores)
            cell = index // anchors
            heads = torch.stack([torch.full_like(index, image), torch.ones_like(index)], 1)
            places = torch.stack([index % anchors, cell % width, cell // width], 1)
            rows.append(torch.cat([heads, its_scores[index, None], its_boxes[index], places], 1))
        if any(map(len, rows)):
            return torch.cat(rows)
        images = torch.arange(len(scores), device=scores.device)
        return torch.cat([images[:, None], scores.new_full((len(scores), _ROW - 1), -1)], 1)

    def _kept(self, boxes: Tensor, scores: Tensor) -> Tensor:
        chosen = (scores > self.confidence_threshold).nonzero()[:, 0]
        best = chosen[scores[chosen].argsort(descending=True, stable=True)][: self.top_k]
        return best[
            suppress(boxes[best], self.nms_threshold, offset=0, eta=self.eta, limit=self.keep_top_k)
        ]
