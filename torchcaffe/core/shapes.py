"""Caffe's rules for shapes and axes."""

from collections.abc import Sequence
from math import prod

from ..errors import ShapeError
from .limits import MAX_AXES, MAX_COUNT

Shape = tuple[int, ...]


def show(shape: Sequence[int]) -> str:
    return "(" + ", ".join(map(str, shape)) + ")"


def brief(shape: Sequence[int] | None) -> str:
    """For tables and pictures."""
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"


def count(shape: Sequence[int]) -> int:
    return prod(shape)


def canonical_axis(axis: int, shape: Sequence[int]) -> int:
    """The axis counted from the front; negative ones count from the end."""
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"axis {axis} is out of range for shape {show(shape)}")
    return axis % len(shape)


def with_size(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def legacy_shape(shape: Sequence[int]) -> Shape:
    """Num, channels, height and width: missing axes are 1, on the right."""
    if len(shape) > 4:
        raise ShapeError(f"at most 4 axes are allowed here, but the shape is {show(shape)}")
    return (*shape, 1, 1, 1, 1)[:4]


def require_axes(shape: Sequence[int], axes: int) -> None:
    if len(shape) != axes:
        raise ShapeError(f"the bottom must have {axes} axes, but its shape is {show(shape)}")


def require_same(shapes: Sequence[Shape]) -> None:
    for other in shapes[1:]:
        if other != shapes[0]:
            raise ShapeError(
                f"the bottoms must have one shape, but have {show(shapes[0])} and {show(other)}"
            )


def check_blob_shape(shape: Sequence[int]) -> None:
    if len(shape) > MAX_AXES:
        raise ShapeError(f"a shape of {len(shape)} axes is past a blob's limits, {MAX_AXES} axes")
    if any(size < 0 for size in shape):
        raise ShapeError(f"shape {show(shape)} has a negative size")
    # Torch multiplies the other sizes even where one is 0.
    if count([size or 1 for size in shape]) > MAX_COUNT:
        raise ShapeError(
            f"shape {show(shape)} is past a blob's limits, {MAX_COUNT} values; use smaller sizes"
        )
