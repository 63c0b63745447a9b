"""Small things that many layers do with tensors and shapes."""

from typing import Any

import torch
from torch import Tensor

from ..core.limits import MAX_AXES
from ..core.shapes import Shape
from ..errors import ShapeError

aten = torch.ops.aten


def shape_from_axis(axis: int, sizes: Shape) -> Shape:
    """A shape that has those sizes from `axis` on, and is 1 elsewhere."""
    if abs(axis) > MAX_AXES:
        raise ShapeError(f"axis {axis} is past a blob's limit of {MAX_AXES} axes")
    return (*[1] * axis, *sizes, *[1] * (-axis - len(sizes)))


def differ_only_in_ones(a: Shape, b: Shape) -> bool:
    return [size for size in a if size != 1] == [size for size in b if size != 1]


def at_least(size: int, floor: int) -> int:
    """`max` that keeps a symbolic size symbolic, instead of fixing the outcome in the graph."""
    return max(size, floor) if isinstance(size, int) else torch.sym_max(size, floor)


def copied(x: Tensor) -> Tensor:
    """In row order, and never a view: a top must not share memory with a bottom by chance."""
    return x.clone(memory_format=torch.contiguous_format)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """One value for each channel, or one for all, lined up with axis 1 of `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 2))


def largest_of(x: Tensor | None) -> float:
    """The largest size of its values; NaN if one of them is."""
    return float(x.abs().amax()) if x is not None and x.numel() else 0.0


def product_bound(largest: float, weight: Tensor, bias: Tensor | None, transposed: bool) -> float:
    """`Layer.top_bound` for a sum of weighted values, by Cauchy and Schwarz."""
    axes = [axis for axis in range(weight.dim()) if axis != int(transposed)]
    lengths = torch.linalg.vector_norm(weight, dim=axes)
    terms = weight.numel() / max(lengths.numel(), 1)
    return largest * largest_of(lengths) * terms**0.5 + largest_of(bias)
