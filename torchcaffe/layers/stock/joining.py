"""Layers that join, cut and repeat blobs."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.shapes import Shape, canonical_axis, show, with_size
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ..base import MANY, Diffs, Layer, Placement, Tops
from ..context import Context
from ..forms import Form, Part
from ..registry import stock_layer


class _AlongAxis(Layer):
    mixed_precision = "any"

    def _read(self, settings: Message, legacy_field: str, parts: int) -> None:
        if settings.HasField("axis") and settings.HasField(legacy_field):
            raise DefinitionError(f"give either axis or {legacy_field}")
        self.axis: int = getattr(
            settings, legacy_field if settings.HasField(legacy_field) else "axis"
        )
        if parts == 1:
            self.shares_data, self.shares_diff = True, "from reshape"
            self.makes_new_top = False


@stock_layer("Concat")
class Concat(_AlongAxis):
    """Joins its bottoms along `axis`."""

    bottom_count = (1, MANY)
    only_moves_values = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        self._read(spec.concat_param, "concat_dim", len(spec.bottom))

    def reshape(self, first: Shape, *others: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, first)
        for other in others:
            if len(other) != len(first) or with_size(other, axis, 0) != with_size(first, axis, 0):
                raise ShapeError(
                    f"the bottoms may differ only on axis {axis}, but have shapes {show(first)} "
                    f"and {show(other)}"
                )
        return [with_size(first, axis, sum(x[axis] for x in (first, *others)))]

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        return torch.cat(bottoms, self.axis)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return g.split([x[self.axis] for x in ctx.shapes], self.axis)

    def placements(self) -> list[Placement] | None:
        return [Placement()] * 2 if self.axis in (0, 1) else None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda *xs: torch.cat(list(xs), dim=self.axis)


@stock_layer("Slice")
class Slice(_AlongAxis):
    """Cuts along `axis`, at each `slice_point` or evenly."""

    top_count = (1, MANY)
    only_moves_values = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        self._parts = len(spec.top)
        self._read(spec.slice_param, "slice_dim", self._parts)
        self.slice_point: Shape = tuple(spec.slice_param.slice_point)
        if len(self.slice_point) not in (0, self._parts - 1):
            raise DefinitionError(
                f"{self._parts} tops need {self._parts - 1} slice_points, or none"
            )
        if any(a >= b for a, b in pairwise((0, *self.slice_point))):
            raise DefinitionError("slice_points are positions: they must be above 0, and rising")

    def reshape(self, x: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, x)
        sizes = self._sizes(x[axis])
        if sizes[-1] < 0 or sum(sizes) != x[axis]:
            how = f"at {show(self.slice_point)}" if self.slice_point else f"into {self._parts}"
            raise ShapeError(f"axis {axis} of shape {show(x)} cannot be cut {how}")
        return [with_size(x, axis, size) for size in sizes]

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        return [part.clone() for part in x.split(self._sizes(x.shape[self.axis]), self.axis)]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Tensor:
        return torch.cat(top_diffs, self.axis)

    def placements(self) -> list[Placement] | None:
        return [Placement()] * 2 if self.axis in (0, 1) else None

    def _sizes(self, length: int) -> list[int]:
        if not self.slice_point:
            return [length // self._parts] * self._parts
        starts, ends = (0, *self.slice_point), (*self.slice_point, length)
        return [end - start for start, end in zip(starts, ends, strict=True)]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        before = [slice(None)] * canonical_axis(self.axis, bottoms[0])
        if not self.slice_point:
            return lambda x: x.chunk(self._parts, dim=self.axis) if self._parts > 1 else x
        cuts = list(pairwise((None, *self.slice_point, None)))
        return lambda x: tuple(x[(*before, slice(*cut))] for cut in cuts)


@stock_layer("Crop")
class Crop(Layer):
    """Cuts the axes from `axis` on to the second bottom's sizes, starting at `offset`."""

    bottom_count = (2, 2)
    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.axis: int = spec.crop_param.axis
        self.offset: Shape = tuple(spec.crop_param.offset)

    def reshape(self, x: Shape, like: Shape) -> list[Shape]:
        offsets = self._offsets(x)
        if len(like) < len(x) or any(start + like[axis] > x[axis] for axis, start in offsets):
            raise ShapeError(
                f"shape {show(x)} cannot be cropped to {show(like)} at offsets "
                f"{show([start for _, start in offsets])}"
            )
        first = offsets[0][0]
        return [(*x[:first], *like[first : len(x)])]

    def forward(self, ctx: Context, x: Tensor, like: Tensor) -> Tensor:
        for axis, start in self._offsets(x.shape):
            x = x.narrow(axis, start, like.shape[axis])
        return x.clone()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x = ctx.shapes[0]
        margins = [(start, x[axis] - start - g.shape[axis]) for axis, start in self._offsets(x)]
        return F.pad(g, [size for margin in reversed(margins) for size in margin]), None

    def placements(self) -> list[Placement] | None:
        starts = self.offset[2 - self.axis :] if len(self.offset) > 1 else (self.offset or (0,)) * 2
        if not 0 <= self.axis <= 2 or len(starts) != 2:
            return None
        return [Placement(start=Fraction(start)) for start in starts]

    def _offsets(self, x: Shape) -> list[tuple[int, int]]:
        axes = range(canonical_axis(self.axis, x), len(x))
        starts = self.offset if len(self.offset) > 1 else (self.offset or (0,)) * len(axes)
        if len(starts) != len(axes):
            raise ShapeError(f"{len(starts)} offsets are given for {len(axes)} axes of {show(x)}")
        return list(zip(axes, starts, strict=True))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        def cut(axis: int, start: int) -> Part:
            return lambda x, like: (x.narrow(axis, start, like.shape[axis]), like)

        return [*(cut(*offset) for offset in self._offsets(bottoms[0])), lambda x, like: x]


@stock_layer("Tile")
class Tile(Layer):
    """Repeats the whole of `axis`, `tiles` times."""

    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.axis: int = spec.tile_param.axis
        self.tiles: int = spec.tile_param.tiles
        if self.tiles <= 0:
            raise DefinitionError("tiles must be above 0")

    def reshape(self, x: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, x)
        return [with_size(x, axis, x[axis] * self.tiles)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.repeat(with_size((1,) * x.dim(), self.axis % x.dim(), self.tiles))

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        axis = self.axis % g.dim()
        return torch.unflatten(g, axis, (self.tiles, ctx.shapes[0][axis])).sum(axis)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        rank = len(bottoms[0])
        return lambda x: x.repeat(*with_size((1,) * rank, self.axis % rank, self.tiles))
