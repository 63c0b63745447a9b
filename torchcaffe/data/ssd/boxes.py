"""An image's boxes, in float32. A row is (class, instance, xmin, ymin, xmax, ymax, difficult)."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import Array
from ...formats.schema import Message, enum_name

CORNERS = np.s_[:, 2:6]
COLUMNS = 7


def areas(corners: Array) -> Array:
    """An inverted box has none."""
    sides = np.maximum(corners[..., 2:] - corners[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def intersections(first: Array, second: Array) -> Array:
    """Their areas. The arguments broadcast."""
    width, height = (
        np.minimum(first[..., axis + 2], second[..., axis + 2])
        - np.maximum(first[..., axis], second[..., axis])
        for axis in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def share(part: Array, whole: Array) -> Array:
    """0 where there is no part."""
    return np.divide(part, whole, out=np.zeros_like(part), where=part > 0)


def extent(height: float | np.float32, width: float | np.float32) -> Array:
    """What turns corners from fractions into pixels."""
    return np.array([width, height, width, height], np.float32)


def with_corners(boxes: Array, corners: Array) -> Array:
    boxes = boxes.copy()
    boxes[CORNERS] = corners
    return boxes


def truth_rows(images: Sequence[Array]) -> Array:
    """A batch's boxes as (1, 1, G, 8), each after its image's number. None gives a row of -1."""
    counts = [len(boxes) for boxes in images]
    if not any(counts):
        return np.full((1, 1, 1, 1 + COLUMNS), -1, np.float32)
    numbers = np.repeat(np.arange(len(images), dtype=np.float32), counts)
    return np.column_stack([numbers, np.concatenate(images)])[None, None]


class Projection:
    """Moves boxes into a window's coordinates, and drops those that `emit_constraint` says to."""

    def __init__(self, spec: Message) -> None:
        constraint = spec.transform_param.emit_constraint
        is_given = spec.transform_param.HasField("emit_constraint")
        self._rule = enum_name(constraint, "emit_type") if is_given else None
        self._least_overlap = np.float32(constraint.emit_overlap)
        self._drops_small: bool = spec.annotated_data_param.faceboxes

    def __call__(self, boxes: Array, window: Array, size: Sequence[int]) -> Array:
        """`size` is the height and width of the image that the window is taken from."""
        corners, low, high = boxes[CORNERS], window[:2], window[2:]
        projected = ((corners.reshape(-1, 2) - low) / (high - low)).reshape(-1, 4).clip(0, 1)
        kept = areas(projected) > 0
        if self._rule == "CENTER":
            centres = (corners[:, :2] + corners[:, 2:]) / 2
            kept &= ((low <= centres) & (centres <= high)).all(1)
            if self._drops_small:
                pixels = corners * extent(*size)
                kept &= (pixels[:, 2:] - pixels[:, :2] + 1 > 16).all(1)
        elif self._rule == "MIN_OVERLAP":
            kept &= share(intersections(corners, window), areas(corners)) > self._least_overlap
        return with_corners(boxes, projected)[kept]
