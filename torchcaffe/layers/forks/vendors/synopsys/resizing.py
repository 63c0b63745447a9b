"""ResizeNearestNeighbor, ResizeBilinear and UpsampleDarknet."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .....core.shapes import Shape, require_axes, show, with_size
from .....errors import DefinitionError, ShapeError, quoted
from .....formats.schema import Message, optional, to_text
from .....kernels.onednn import Kernel
from ....base import Layer
from ....context import Context
from ....forms import Form, pair
from ....plain.vendors import Resize, nearest_cells, neighbours, resize_axis
from ....registry import fork_layer
from ...detection.upsample import Upsample

_FIRST_AXES = {"NHWC": 1, "NCHW": 2}


class _Resizing(Layer):
    """Each side has an output size or a scale."""

    makes_new_top = True
    allows_in_place = False
    _linear: bool

    def __init__(self, settings: Message, grids: Mapping[str, str]) -> None:
        if settings.data_format not in _FIRST_AXES:
            raise DefinitionError('data_format must be "NHWC" or "NCHW"')
        chosen = [name for name in grids if getattr(settings, name)]
        if chosen[1:]:
            raise DefinitionError(f"give only one of {quoted(chosen)}")
        self.axis = _FIRST_AXES[settings.data_format]
        self.grid = grids[chosen[0]] if chosen else "origin"
        sides = [_read_side(settings, side) for side in ("height", "width")]
        self.size, self.times, self.parts = zip(*sides, strict=True)

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        top = x
        for i in (0, 1):
            before = x[self.axis + i]
            after = self.size[i] + before * self.times[i] // self.parts[i]
            if before == 0 or after == 0:
                raise ShapeError(f"shape {show(x)} leaves no cell to resize from, or to")
            top = with_size(top, self.axis + i, after)
        return [top]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        for i in (1, 0):
            side = self.size[i], self.times[i], self.parts[i]
            x = resize_axis(x, self.axis + i, *side, self.grid, self._linear)
        return x

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        for axis in (self.axis, self.axis + 1):
            before, after = ctx.shapes[0][axis], g.shape[axis]
            blank = g.new_zeros(with_size(g.shape, axis, before))
            if self._linear:
                first, second, share = neighbours(g, before, after, self.grid)
                part = g * share.reshape(-1, *[1] * (3 - axis))
                g = blank.index_add(axis, first, g - part).index_add(axis, second, part)
            else:
                g = blank.index_add(axis, nearest_cells(g, before, after, self.grid), g)
        return g

    def top_bound(self, largest: float) -> float:
        return 2 * largest

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return Resize(self.axis, self.size, self.times, self.parts, self.grid, self._linear)


@fork_layer("ResizeNearestNeighbor", block="resize_nearest_neighbor_param")
class ResizeNearestNeighbor(_Resizing):
    """Synopsys', as in TensorFlow or, with `half_pixel_onnx`, in ONNX."""

    _linear = False

    def __init__(self, spec: Message) -> None:
        grids = {
            "align_corners": "corners",
            "half_pixel_centers": "middles",
            "half_pixel_onnx": "centres",
        }
        super().__init__(spec.resize_nearest_neighbor_param, grids)

    def kernel(self, ctx: Context, x: Tensor) -> Kernel | None:
        return (lambda _, x: F.interpolate(x, scale_factor=2.0)) if self._doubles() else None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Upsample(scale_factor=2) if self._doubles() else super().as_torch(bottoms)

    def _doubles(self) -> bool:
        is_double = (self.axis, self.times, self.parts) == (2, (2, 2), (1, 1))
        return is_double and self.grid in ("origin", "middles")


@fork_layer("ResizeBilinear", block="resize_bilinear_param")
class ResizeBilinear(_Resizing):
    """Synopsys', as in TensorFlow or, with `pytorch_half_pixel`, in ONNX."""

    _linear = True

    def __init__(self, spec: Message) -> None:
        grids = {
            "align_corners": "corners",
            "half_pixel_centers": "centres",
            "pytorch_half_pixel": "torch",
        }
        super().__init__(spec.resize_bilinear_param, grids)

    def kernel(self, ctx: Context, x: Tensor) -> Kernel | None:
        if not (self._is_torchs() and x.dtype == torch.float32):
            return None
        size, corners = self.reshape(x.shape)[0][2:], self.grid == "corners"
        return lambda _, x: F.interpolate(x, size, mode="bilinear", align_corners=corners)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if not (self._is_torchs() and all(self.size)):
            return super().as_torch(bottoms)
        return nn.Upsample(pair(self.size), mode="bilinear", align_corners=self.grid == "corners")

    def _is_torchs(self) -> bool:
        return self.axis == 2 and self.grid in ("corners", "centres")


def _read_side(settings: Message, side: str) -> tuple[int, int, int]:
    """The output size, or 0; then the scale, as the fraction that the file wrote."""
    size, scale = optional(settings, f"output_{side}"), getattr(settings, f"scale_{side}")
    if not 0 < (scale if size is None else size) < np.inf:
        raise DefinitionError(f"output_{side} or scale_{side} must be above 0")
    return (size, 0, 1) if size else (0, *Fraction(str(np.float32(scale))).as_integer_ratio())


@fork_layer("UpsampleDarknet", block="upsample_darknet_param")
class UpsampleDarknet(Upsample):
    """Synopsys': repeats each value `stride` times along the last two axes."""

    def __init__(self, spec: Message) -> None:
        spec = to_text(spec)
        if spec.upsample_darknet_param.stride < 1:
            raise DefinitionError("stride must be above 0")
        spec.ClearField("upsample_param")
        spec.upsample_param.scale = spec.upsample_darknet_param.stride
        super().__init__(spec)
