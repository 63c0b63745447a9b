"""PriorBox and DetectionOutput with OpenCV's conventions, which `torchcaffe.dnn` puts in place."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .....core.shapes import Shape
from .....formats.schema import Message
from .detection_output import DetectionOutput
from .prior_box import PriorBox

__all__ = ["OpenCVDetectionOutput", "OpenCVPriorBox"]


class OpenCVPriorBox(PriorBox):
    follows_opencv = True


class OpenCVDetectionOutput(DetectionOutput):
    """Each image's rows go by score. Rows of zeros fill the top to `keep_top_k` for each image."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self.top_k = self.top_k or None

    def reshape(self, loc: Shape, conf: Shape, priors: Shape, *extra: Shape) -> list[Shape]:
        (top,) = super().reshape(loc, conf, priors, *extra)
        return [(1, 1, loc[0] * (self.keep_top_k or 1), top[3])]

    def as_torch(self, bottoms: Sequence[Shape]) -> None:
        return None

    def select(self, boxes: Tensor, scores: Tensor) -> Tensor:
        rows = torch.cat([self._detect(i, boxes[i], scores[i]) for i in range(len(boxes))])
        missing = max(len(boxes) * (self.keep_top_k or 1) - len(rows), 0)
        return pad(rows, (0, 0, 0, missing))[None, None]
