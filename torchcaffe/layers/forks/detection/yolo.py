"""The layers of YOLO's ports: Reorg, and the decoders of YOLOv2 and YOLOv3."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, require_axes, show
from ....errors import DefinitionError, ShapeError, quoted
from ....formats.schema import Message, given
from ...base import MANY, Layer
from ...context import Context
from ...forms import Form
from ...helpers import copied
from ...plain import detection as plain
from ...registry import fork_layer
from .choosing import ChoosesBoxes
from .nms import suppress


@fork_layer("Reorg", block="reorg_param")
class Reorg(Layer):
    """Darknet's trade of size for channels, or with `reverse` of channels for size."""

    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        self.stride: int = spec.reorg_param.stride
        self.reverse: bool = spec.reorg_param.reverse
        if not self.stride:
            raise DefinitionError("give a stride above 0")

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        if x[1] % self.stride**2:
            raise ShapeError(f"the channels of {show(x)} must be a multiple of {self.stride**2}")
        if not self.reverse and (x[2] % self.stride or x[3] % self.stride):
            raise ShapeError(f"the size of {show(x)} must be a multiple of {self.stride}")
        return [self._top_shape(x)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return self._move(x, x.shape, self.reverse).view(self._top_shape(x.shape))

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return self._move(g, ctx.shapes[0], not self.reverse).view(ctx.shapes[0])

    def _move(self, values: Tensor, bottom: Shape, outward: bool) -> Tensor:
        # Both ways go by the bottom's sizes, which is why this is not pixel_unshuffle.
        (batch, channels, height, width), s = bottom, self.stride
        if outward:
            blocks = values.reshape(batch, s, s, channels // s**2, height, width)
            return copied(blocks.permute(0, 3, 4, 1, 5, 2))
        blocks = values.reshape(batch, channels // s**2, height, s, width, s)
        return copied(blocks.permute(0, 3, 5, 1, 2, 4))

    def _top_shape(self, x: Shape) -> Shape:
        (batch, channels, height, width), s = x, self.stride
        if self.reverse:
            return batch, channels // s**2, height * s, width * s
        return batch, channels * s**2, height // s, width // s

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.Reorg(self.stride, self.reverse)


_YOLOV2_FIELDS = ("side", "num_box", "coords", "nms_threshold", "biases", "label_map_file")


@fork_layer(
    "DetectionOutput", lambda spec: bool(given(spec.detection_output_param, *_YOLOV2_FIELDS))
)
class Yolov2DetectionOutput(ChoosesBoxes):
    """caffe-yolov2's: decodes one image's head to rows of 0, class, score, centre and size."""

    def __init__(self, spec: Message) -> None:
        settings = spec.detection_output_param
        own = (*_YOLOV2_FIELDS, "num_classes", "confidence_threshold")
        if others := [field.name for field, _ in settings.ListFields() if field.name not in own]:
            raise DefinitionError(f"it mixes caffe-yolov2's settings with SSD's {quoted(others)}")
        self.side: int = settings.side
        self.num_classes: int = settings.num_classes
        self.num_box: int = settings.num_box
        self.nms_threshold: float = settings.nms_threshold
        is_given = settings.HasField("confidence_threshold")
        self.confidence_threshold: float = settings.confidence_threshold if is_given else 0.01
        if not (self.num_classes and self.num_box):
            raise DefinitionError("give num_classes; it and num_box must be above 0")
        if len(settings.biases) < 2 * self.num_box:
            raise DefinitionError(f"give two biases for each of its {self.num_box} boxes")
        self._biases = list(settings.biases[: 2 * self.num_box])

    def reshape(self, head: Shape) -> list[Shape]:
        require_axes(head, 4)
        channels = self.num_box * (5 + self.num_classes)
        if head[0] != 1 or head[1] % self.num_box or head[1] < channels:
            raise ShapeError(f"it takes one image with {channels} channels, but has {show(head)}")
        if head[2:] != (self.side, self.side):
            raise ShapeError(f"side is {self.side}, but the shape is {show(head)}; set side to fit")
        return [(1, 1, 1, 7)]

    def choose(self, head: Tensor) -> Tensor:
        values = head[0].permute(1, 2, 0).unflatten(2, (self.num_box, -1))
        scores, labels = values[..., 5 : 5 + self.num_classes].softmax(3).max(3)
        scores = scores * values[..., 4].sigmoid()
        found = row, column, box = (scores >= self.confidence_threshold).nonzero(as_tuple=True)
        if not len(box):
            return head.new_tensor([[[[0, *[-1] * 6]]]])
        centre = (torch.stack([column, row], 1) + values[found][:, :2].sigmoid()) / self.side
        size = values[found][:, 2:4].exp() * head.new_tensor(self._biases).view(-1, 2)[box]
        size = size / self.side
        rows = torch.column_stack([box * 0, labels[found], scores[found], centre, size])
        # As in the fork, all classes compete, and the earlier cell wins whatever its score.
        corners = torch.cat([centre - size / 2, centre + size / 2], 1).clamp(0, 1)
        return rows[suppress(corners, self.nms_threshold, inclusive=True)][None, None]


@fork_layer("Yolov3DetectionOutput", block="yolov3_detection_output_param")
class Yolov3DetectionOutput(ChoosesBoxes):
    """Decodes YOLOv3's heads to rows of image, class + 1, score and corners, best first."""

    bottom_count = (1, MANY)

    def __init__(self, spec: Message) -> None:
        settings, heads = spec.yolov3_detection_output_param, len(spec.bottom)
        self.num_classes: int = settings.num_classes
        self.num_box: int = settings.num_box
        self.confidence_threshold: float = settings.confidence_threshold
        self.nms_threshold: float = settings.nms_threshold
        if not (given(settings, "num_classes") and self.num_classes and self.num_box):
            raise DefinitionError("give num_classes; it and num_box must be above 0")
        if not 0 < heads == settings.mask_group_num:
            raise DefinitionError(f"mask_group_num must be the number of bottoms, {heads}")
        scales, step = settings.anchors_scale[:heads], len(settings.mask) // heads
        if len(scales) < heads or 0 in scales:
            raise DefinitionError("give an anchors_scale above 0 for each bottom")
        masks = [settings.mask[head * step :][: self.num_box] for head in range(heads)]
        pairs = list(zip(settings.biases[::2], settings.biases[1::2], strict=False))
        if any(len(mask) < self.num_box or max(mask) >= len(pairs) for mask in masks):
            raise DefinitionError("mask must name a pair of biases for each box of each bottom")
        # In cells of each head's own map.
        self._anchors = [
            [(pairs[index][0] / scale, pairs[index][1] / scale) for index in mask]
            for mask, scale in zip(masks, scales, strict=True)
        ]

    def reshape(self, *heads: Shape) -> list[Shape]:
        channels = self.num_box * (5 + self.num_classes)
        for head in heads:
            require_axes(head, 4)
            if head[:2] != (heads[0][0], channels):
                raise ShapeError(
                    f"each bottom needs {channels} channels and the first one's batch size, but "
                    f"one has shape {show(head)}"
                )
        return [(1, 1, 1, 7)]

    def choose(self, *heads: Tensor) -> Tensor:
        rows = torch.cat([self._candidates(head, index) for index, head in enumerate(heads)])
        if len(rows):
            # As in the fork, boxes of every class and image compete, and all count as image 0.
            rows = rows[rows[:, 2].argsort(descending=True, stable=True)]
            rows = rows[suppress(rows[:, 3:], self.nms_threshold, inclusive=True)]
        else:
            rows = rows.new_full((len(heads[0]), 7), -1)
            rows[:, 0] = torch.arange(len(rows))
        return rows[None, None]

    def _candidates(self, head: Tensor, index: int) -> Tensor:
        values = head.permute(0, 2, 3, 1).unflatten(3, (self.num_box, 5 + self.num_classes))
        scores = values[..., 5:].sigmoid() * values[..., 4:5].sigmoid()
        image, row, column, box, label = (scores > self.confidence_threshold).nonzero().unbind(1)
        chosen = values[..., :4][image, row, column, box]
        cells = head.new_tensor([head.shape[3], head.shape[2]])
        centre = (torch.stack([column, row], 1) + chosen[:, :2].sigmoid()) / cells
        half = chosen[:, 2:].exp() * head.new_tensor(self._anchors[index])[box] / cells / 2
        score = scores[image, row, column, box, label]
        front = torch.stack([torch.zeros_like(score), label.to(score.dtype) + 1, score], 1)
        return torch.cat([front, centre - half, centre + half], 1)
