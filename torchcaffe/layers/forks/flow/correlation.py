"""FlowNet's Correlation, and DispNet's along rows."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, require_same, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, enum_name
from ....kernels.onednn import Kernel
from ...base import Diffs, Layer
from ...context import Context
from ...forms import Form
from ...helpers import aten
from ...plain import flow as plain
from ...registry import fork_layer

_TILE = 16  # pixels of a row, which one matrix product matches with all that are in reach


@fork_layer("Correlation", block="correlation_param")
class Correlation(Layer):
    """A channel for each shift, x fastest: the mean of a * b, or of |a - b|, in a window."""

    bottom_count = (2, 2)
    reads_inputs = writes_all_diffs = True
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.correlation_param
        self.kernel_size: int = settings.kernel_size
        self.max_displacement: int = settings.max_displacement
        self.pad: int = settings.pad
        self.stride_1: int = settings.stride_1
        self.stride_2: int = settings.stride_2
        self.correlation_type = enum_name(settings, "correlation_type")
        self._asks_for_abs: bool = settings.do_abs
        if self.kernel_size % 2 == 0 or not settings.HasField("max_displacement"):
            raise DefinitionError("give an odd kernel_size, and max_displacement")
        if not (self.stride_1 and self.stride_2):
            raise DefinitionError("stride_1 and stride_2 must be above 0")
        reach = self.max_displacement // self.stride_2 * self.stride_2
        # The shifts of b, and what pads or crops a to the part that is matched.
        self._rows = self._columns = range(-reach, reach + 1, self.stride_2)
        self._margins = [self.pad - self.max_displacement] * 4

    def caution(self, a: Shape, b: Shape) -> str | None:
        return "as in its fork, do_abs has no effect" if self._asks_for_abs else None

    def reshape(self, a: Shape, b: Shape) -> list[Shape]:
        require_axes(a, 4)
        require_same([a, b])
        size = [(n - self.kernel_size) // self.stride_1 + 1 for n in self._matched(a)]
        if min(*size, count(a[1:])) < 1:
            raise ShapeError(
                f"max_displacement and kernel_size leave nothing of shape {show(a)}; raise pad"
            )
        return [(a[0], len(self._rows) * len(self._columns), *size)]

    def _matched(self, a: Sequence[int]) -> tuple[int, int]:
        return a[2] + 2 * self._margins[2], a[3] + 2 * self._margins[0]

    def _wide_margins(self) -> list[int]:
        return plain.margins_for_shifts(self._margins, list(self._rows), list(self._columns))

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        shifts, subtract = (list(self._rows), list(self._columns)), self._subtracts()
        return plain.correlate(
            a, b, *shifts, self._margins, self.kernel_size, self.stride_1, subtract
        )

    def _subtracts(self) -> bool:
        return self.correlation_type == "SUBTRACT"

    def kernel(self, ctx: Context, a: Tensor, b: Tensor) -> Kernel | None:
        return None if self._subtracts() or not a.numel() else self._by_matrix_products

    def _by_matrix_products(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        """With the pixels of a batch in one list, each shift is a constant step along it."""
        skip = math.gcd(self.stride_1, self.stride_2) if self.kernel_size == 1 else 1
        stride, step, shifts = self.stride_1 // skip, self.stride_2 // skip, len(self._columns)
        a, b = (
            F.pad(x.permute(0, 2, 3, 1), [0, 0, *margins])[:, ::skip, ::skip]
            for x, margins in ((a, self._margins), (b, self._wide_margins()))
        )
        (items, rows, columns, channels), (height, width) = b.shape, a.shape[1:3]
        span = _TILE + (shifts - 1) * step
        tiles = -(-((items - 1) * rows + height) * columns // _TILE)
        length = max(tiles * _TILE, items * rows * columns)
        first, second = (
            b.new_zeros(size, channels)
            for size in (length, length + (rows - height) * columns + span)
        )
        first[: items * rows * columns].view(b.shape)[:, :height, :width] = a / channels
        second[: items * rows * columns].view(b.shape).copy_(b)
        first = first[: tiles * _TILE].view(tiles, _TILE, channels)
        y = b.new_empty(length, len(self._rows), shifts)
        bands = y[: tiles * _TILE].view(tiles, _TILE, -1, shifts)
        for row in range(len(self._rows)):
            windows = second[row * step * columns :].unfold(0, span, _TILE)[:tiles]
            products = torch.bmm(first, windows)
            diagonals = (_TILE * span, span + 1, step)
            bands[:, :, row] = products.as_strided((tiles, _TILE, shifts), diagonals)
        y = y[: items * rows * columns].view(items, rows, columns, -1)[:, :height, :width]
        y = y.permute(0, 3, 1, 2)
        if self.kernel_size > 1:
            return F.avg_pool2d(y, self.kernel_size, stride)
        return y[:, :, ::stride, ::stride].clone()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        a, b = ctx.inputs
        wide = self._wide_margins()
        if self._subtracts():
            # The fork takes each sign from a and b at one place, which is not the derivative.
            is_below = (a < b).to(g.dtype)
            a, b = 2 * F.pad(is_below, self._margins) - 1, 1 - 2 * F.pad(is_below, wide)
        else:
            a, b = F.pad(a, self._margins), F.pad(b, wide)
        size, stride = [self.kernel_size] * 2, [self.stride_1] * 2
        maps = g.new_empty(*g.shape[:2], *a.shape[2:])
        g = aten.avg_pool2d_backward(g / a.shape[1], maps, size, stride, [0, 0], False, True, None)
        a_diff, b_diff = g.new_zeros(a.shape), g.new_zeros(b.shape)
        for plane, window in zip(g.split(1, 1), self._windows(a.shape), strict=True):
            if ctx.needs[0]:
                a_diff = torch.addcmul(a_diff, plane, b[window])
            if ctx.needs[1]:
                b_diff[window] += plane * a
        return [
            F.pad(diff, [-margin for margin in margins]) if need else None
            for diff, margins, need in zip(
                (a_diff, b_diff), (self._margins, wide), ctx.needs, strict=True
            )
        ]

    def _windows(self, a: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        """For each shift, the part of the padded b that meets a."""
        for row, column in product(self._rows, self._columns):
            top, left = row - self._rows[0], column - self._columns[0]
            yield slice(None), slice(None), slice(top, top + a[2]), slice(left, left + a[3])

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * count(tops[0]) * bottoms[0][1] * self.kernel_size**2

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        shifts = tuple(self._rows), tuple(self._columns)
        return plain.Correlation(
            *shifts, tuple(self._margins), self.kernel_size, self.stride_1, self._subtracts()
        )


@fork_layer("Correlation1D", block="correlation_param")
class Correlation1D(Correlation):
    """Correlation that shifts and pads only along rows; `single_direction`."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self.single_direction: int = spec.correlation_param.single_direction
        self._rows, self._margins = range(1), [*self._margins[:2], 0, 0]
        reach = self._columns[-1]
        if self.single_direction == 1:
            self._columns = range(0, reach + 1, self.stride_2)
        elif self.single_direction == -1:
            # The fork leaves out 0, and goes a step further: into the padding of the row above.
            self._columns = range(-reach - self.stride_2, 0, self.stride_2)
            if self.pad < (beyond := reach + self.stride_2 - self.max_displacement):
                raise DefinitionError(
                    f"to the left, its fork reads outside the row unless pad is {beyond} or more"
                )
        elif self.single_direction:
            raise DefinitionError("single_direction must be -1 for left, 1 for right, or 0")
