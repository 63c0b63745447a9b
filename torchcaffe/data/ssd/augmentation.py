"""AnnotatedData's steps, in the fork's order."""

from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...core.shapes import Shape
from ...formats.schema import Message
from ..datum import datum_pixels
from ..transform import Cuts, Transformer
from .boxes import COLUMNS, CORNERS, Projection, extent, with_corners
from .canvas import Canvas
from .distortion import Distortion
from .expansion import Expansion
from .pictures import through_jpeg
from .records import boxes_of, label_of, parse_annotated
from .retouching import RETOUCHING_FIELDS, Retouching
from .sampling import Sampling

AUGMENTATION_FIELDS = (*RETOUCHING_FIELDS, "distort_param", "expand_param", "emit_constraint")


class Sample(NamedTuple):
    """A record that lacks only the transformer's crop, mirror and mean."""

    image: Array
    boxes: Array  # as they were before resizing
    size: Shape  # likewise
    label: int


class Augmentation:
    """The first record decides whether the labels are boxes or classes."""

    def __init__(self, spec: Message, training: bool, first: bytes) -> None:
        settings, record = spec.transform_param, parse_annotated(first)
        self.has_boxes = record.HasField("type") or spec.annotated_data_param.HasField("anno_type")
        self._has_classes = not self.has_boxes and len(spec.top) > 1
        self.transformer = Transformer(settings, training)
        self.transformer.mirrors_mean = not record.datum.encoded
        distorts, expands = map(settings.HasField, ("distort_param", "expand_param"))
        self._distortion = Distortion(settings.distort_param) if distorts else None
        self._expansion = Expansion(settings) if expands else None
        self._sampling = Sampling(spec.annotated_data_param)
        self.retouching, self._project = Retouching(settings), Projection(spec)

    def read(self, value: bytes) -> tuple[Sample, bool]:
        """A record as it is stored, and whether it is encoded."""
        record = parse_annotated(value)
        boxes = boxes_of(record) if self.has_boxes else np.empty((0, COLUMNS), np.float32)
        label = label_of(record) if self._has_classes else -1
        image = datum_pixels(record.datum, self.transformer.color)
        return Sample(image, boxes, image.shape[1:], label), record.datum.encoded

    def __call__(self, value: bytes, rng: np.random.Generator) -> Sample:
        """After each of the first three steps, the fork stores an encoded record as a JPEG."""
        (image, boxes, size, label), is_encoded = self.read(value)
        picture = image.transpose(1, 2, 0)
        if self._distortion and is_encoded:
            picture = through_jpeg(self._distortion(picture, rng))
        if self._expansion and (canvas := self._expansion(picture, is_encoded, rng)):
            boxes = self._project(boxes, canvas.window(), size)
            canvas = canvas.through_jpeg() if is_encoded else canvas
        else:
            canvas = Canvas.of(picture)
        if (window := self._sampling.draw(boxes[CORNERS], *canvas.size, rng)) is not None:
            boxes, canvas = self._project(boxes, window, canvas.size), canvas.cut(window)
            canvas = canvas.through_jpeg() if is_encoded else canvas
        image = self.retouching(canvas.pixels().transpose(2, 0, 1), is_encoded, rng)
        return Sample(image, boxes, canvas.size, label)

    def final_boxes(self, sample: Sample, cuts: Cuts, index: int) -> Array:
        """A sample's boxes in the image that the transformer makes of it."""
        boxes, resizing, size = sample.boxes, self.retouching.resizing, sample.image.shape[1:]
        if resizing:
            boxes = with_corners(boxes, resizing.corners(boxes[CORNERS], *sample.size))
        (top, left), (height, width) = cuts.starts[index], cuts.size
        window = np.array([left, top, left + width, top + height], np.float32) / extent(*size)
        boxes = self._project(boxes, window, size)
        corners = boxes[CORNERS]
        if cuts.flips[index]:
            corners[:, [0, 2]] = 1 - corners[:, [2, 0]]
        if resizing and len(boxes):
            corners[:] = resizing.in_units(corners, sample.size[0], sample.size[1], window)
        return boxes
