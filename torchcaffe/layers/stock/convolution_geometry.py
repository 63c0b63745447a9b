"""Kernel, stride, pad and dilation over any number of spatial axes, and im2col."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.shapes import Shape, count, show
from ...errors import DefinitionError, ShapeError, quoted
from ...formats.schema import Message, given
from ..helpers import at_least


class Geometry(NamedTuple):
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    def extent(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    def output_size(self, size: Shape) -> Shape:
        result = []
        for axis, stride in enumerate(self.stride):
            room = size[axis] + 2 * self.pad[axis] - self.extent(axis)
            # C divides toward zero: a kernel that overshoots by less than the stride fits once.
            result.append((room // stride if room >= 0 else -(-room // stride)) + 1)
        if any(length < 0 for length in result):
            raise ShapeError(f"the kernel {show(self.kernel)} is too large for size {show(size)}")
        return tuple(result)

    def transposed_size(self, size: Shape) -> Shape:
        result = tuple(
            stride * (size[axis] - 1) + self.extent(axis) - 2 * self.pad[axis]
            for axis, stride in enumerate(self.stride)
        )
        if any(length < 0 for length in result):
            raise ShapeError(f"pad {show(self.pad)} is too large for size {show(size)}")
        return result

    def fits(self, size: Shape) -> bool:
        """Whether the kernel lies within the padded input."""
        return all(self.extent(i) <= size[i] + 2 * pad for i, pad in enumerate(self.pad))

    def cover(self, x: Tensor) -> Tensor:
        """Append zeros to (N, C, ...) wherever the kernel overshoots the padded input."""
        missing = [self.extent(i) - 2 * pad - x.shape[2 + i] for i, pad in enumerate(self.pad)]
        if not any(length > 0 for length in missing):
            return x
        # at_least keeps a graph that is exported at such a size right at all others.
        return F.pad(x, [n for length in reversed(missing) for n in (0, at_least(length, 0))])

    def im2col(self, x: Tensor, fill: int = 0) -> Tensor:
        """(N, C, *size) to (N, C * kernel count, *output size)."""
        axes = len(self.kernel)
        ends = [
            at_least(self.extent(i) - pad - x.shape[2 + i], pad) if self.stride[i] > 1 else pad
            for i, pad in enumerate(self.pad)
        ]
        x = F.pad(x, [n for i in reversed(range(axes)) for n in (self.pad[i], ends[i])], value=fill)
        for axis in range(axes):
            x = x.unfold(2 + axis, self.extent(axis), self.stride[axis])
            x = x[..., :: self.dilation[axis]]
        taps_first = (0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
        return x.permute(taps_first).flatten(1, 1 + axes)

    def col2im(self, columns: Tensor, size: Shape) -> Tensor:
        """The transpose of im2col: adds each value where it would have been taken from."""
        area = count(size)
        positions = torch.arange(area, device=columns.device).view(1, 1, *size)
        index = self.im2col(positions, fill=area).flatten()  # padding goes to one extra place
        channels = columns.shape[1] // count(self.kernel)
        values = columns.reshape(columns.shape[0], channels, index.shape[0])
        planes = values.new_zeros(*values.shape[:2], area + 1).index_add(2, index, values)
        return planes[..., :area].reshape(*values.shape[:2], *size)


class GeometrySettings:
    """The geometry as a ConvolutionParameter gives it, before the number of axes is known."""

    def __init__(self, settings: Message) -> None:
        refuse_nd_fields(settings, "NdConvolution")
        self._kernel = _read(settings, "kernel_size", "kernel")
        self._stride = _read(settings, "stride", "stride")
        self._pad = _read(settings, "pad", "pad")
        self._dilation = (tuple(settings.dilation), False)
        if 0 in (*self._kernel[0], *self._stride[0], *self._dilation[0]):
            raise DefinitionError(
                "kernel, stride and dilation must be above 0; an _h field needs its _w field"
            )

    def fixed_axes(self) -> int | None:
        """The number of spatial axes, if a field has one value for each."""
        most = max(
            len(values) for values, _ in (self._kernel, self._stride, self._pad, self._dilation)
        )
        return most if most > 1 else None if self._kernel[0] else 0

    def resolve(self, axes: int) -> Geometry:
        if axes and not self._kernel[0]:
            raise DefinitionError("kernel_size is missing")
        return Geometry(
            _per_axis("kernel_size", *self._kernel, axes, 1),
            _per_axis("stride", *self._stride, axes, 1),
            _per_axis("pad", *self._pad, axes, 0),
            _per_axis("dilation", *self._dilation, axes, 1),
        )


def refuse_nd_fields(settings: Message, reader: str) -> None:
    if fields := given(settings, "kernel_shape", "stride_shape", "pad_shape"):
        raise DefinitionError(f"only type {reader!r} reads {quoted(fields)}")


def _read(settings: Message, field: str, stem: str) -> tuple[Shape, bool]:
    """A field's values, and whether they come from its _h and _w forms."""
    if not (settings.HasField(f"{stem}_h") or settings.HasField(f"{stem}_w")):
        return tuple(getattr(settings, field)), False
    if getattr(settings, field):
        raise DefinitionError(f"give either {field}, or {stem}_h and {stem}_w")
    return (getattr(settings, f"{stem}_h"), getattr(settings, f"{stem}_w")), True


def _per_axis(name: str, values: Sequence[int], planar: bool, axes: int, default: int) -> Shape:
    if len(values) == axes:
        return tuple(values)
    if planar or len(values) > 1:
        raise ShapeError(f"{name} has {len(values)} values, but the bottom has {axes} spatial axes")
    return (values[0] if values else default,) * axes
