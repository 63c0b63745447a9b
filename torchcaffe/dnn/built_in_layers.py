"""The layers that OpenCV has and Caffe lacks, and those that take more shapes in OpenCV."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..core.shapes import Shape, canonical_axis, count, require_axes, require_same, show
from ..errors import DefinitionError, ShapeError
from ..formats.schema import Message
from ..layers import Context, Layer, Param
from ..layers.base import MANY, Tops
from ..layers.forks.detection.ssd.detection_output import DetectionOutput
from ..layers.forks.detection.ssd.opencv import OpenCVDetectionOutput, OpenCVPriorBox
from ..layers.forks.detection.ssd.prior_box import PriorBox
from ..layers.forks.face import unit_norm
from ..layers.forks.segmentation import unpooling
from ..layers.helpers import as_tuple, differ_only_in_ones
from ..layers.registry import find_layer_type, find_variant
from ..layers.stock import eltwise, mvn, pooling, scale, views


class Identity(Layer):
    type = "Identity"
    bottom_count = top_count = (1, MANY)

    def reshape(self, *bottoms: Shape) -> Sequence[Shape]:
        return bottoms

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tops:
        return bottoms


class HardSwish(Layer):
    type = "HardSwish"
    makes_new_top = takes_any_layout = True

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.hardswish(x)


class MaxUnpool(unpooling.Unpool):
    """The top has the size of a third bottom, or else the one that the pooling's window gives."""

    type = "MaxUnpool"
    bottom_count = (2, 3)
    FIELDS = tuple(f"pool_{part}_{axis}" for axis in "hw" for part in ("k", "stride", "pad"))

    def __init__(self, params: Mapping[str, Any]) -> None:
        texts = [str(params.get(name)) for name in self.FIELDS]
        if set(params) != set(self.FIELDS) or not all(map(str.isdecimal, texts)):
            raise DefinitionError(f"give whole numbers for {', '.join(self.FIELDS)}, and no more")
        self._windows = [tuple(map(int, texts[:3])), tuple(map(int, texts[3:]))]

    def reshape(self, x: Shape, mask: Shape, *like: Shape) -> list[Shape]:
        require_axes(x, 4)
        require_same([x, mask])
        top = (*x[:2], *self._size(x, *like))
        if len(top) != 4 or min(top[2:]) < 1 or (like and like[0] != top):
            raise ShapeError(f"shape {show(x)} cannot be unpooled to {show((*like, top)[0])}")
        return [top]

    def forward(self, ctx: Context, x: Tensor, mask: Tensor, *like: Tensor) -> Tensor:
        return self._scatter(ctx, x, mask, self._size(x.shape, *(y.shape for y in like)))

    def _size(self, x: Shape, *like: Shape) -> Shape:
        if like:
            return tuple(like[0][2:])
        axes = zip(x[2:], self._windows, strict=True)
        return tuple((n - 1) * stride + kernel - 2 * pad for n, (kernel, stride, pad) in axes)


class Eltwise(eltwise.Eltwise):
    """A bottom may have one value for each channel of each item."""

    makes_new_top = takes_any_layout = True

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        top = max(bottoms, key=count)
        flat = (*top[:2], *[1] * (len(top) - 2))
        return super().reshape(*(top if shape == flat else shape for shape in bottoms))

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        top = max((x.shape for x in bottoms), key=count)
        return super().forward(ctx, *(x.expand(top) for x in bottoms))


class Scale(scale.Scale):
    """A second bottom may have further axes of 1."""

    makes_new_top = takes_any_layout = True

    def setup(self, x: Shape, factor: Shape | None = None) -> list[Param]:
        return super().setup(x, None if factor is None else self._fitted(x, factor))

    def reshape(self, x: Shape, *operands: Shape) -> list[Shape]:
        return super().reshape(x, *(self._fitted(x, operand) for operand in operands))

    def forward(
        self, ctx: Context, x: Tensor, factor: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return super().forward(ctx, x, factor.reshape(self._fitted(x.shape, factor.shape)), bias)

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return differ_only_in_ones(stored, wanted)

    def _fitted(self, x: Shape, factor: Shape) -> Shape:
        axis = canonical_axis(self.axis, x)
        spans = [tuple(x[axis:end]) for end in range(axis, len(x) + 1)]
        if tuple(factor) in spans:
            return factor
        return next((span for span in spans if differ_only_in_ones(span, factor)), factor)


class Reshape(views.Reshape):
    """Sizes that are all given replace as many axes as have their count, from the last back."""

    only_moves_values = takes_any_layout = True

    def reshape(self, x: Shape) -> list[Shape]:
        end = len(x) if self.num_axes == -1 else self.axis + self.num_axes
        if min(self.shape, default=0) > 0 and 0 <= self.axis <= end <= len(x):
            for start in (*range(self.axis, end), *reversed(range(self.axis))):
                if count(x[start:end]) == count(self.shape):
                    return [(*x[:start], *self.shape, *x[end:])]
        return super().reshape(x)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.reshape(self.reshape(tuple(x.shape))[0])


class SparseMaxPooling(pooling.Pooling):
    """With a stride above the kernel, a last window may lie past the bottom. It gives 0."""

    def caution(self, x: Shape) -> None:
        return None

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        assert self.window is not None
        (y, *mask), (_, stride, pad, _) = as_tuple(super().forward(ctx, x)), self.window
        rows, columns = ((x.shape[2 + i] + pad[i] - 1) // stride[i] + 1 for i in (0, 1))
        y[:, :, rows:] = y[:, :, :, columns:] = 0
        return [y, *mask]


class _KeepsAxes(Layer):
    """Where Caffe gives the top four axes, OpenCV gives it the bottom's."""

    def reshape(self, x: Shape) -> list[Shape]:
        return [x, *super().reshape(x)[1:]]

    def forward(self, ctx: Context, x: Tensor) -> Any:
        y, *others = as_tuple(super().forward(ctx, x))
        return [y.reshape(x.shape), *others]


class MVN(_KeepsAxes, mvn.MVN):
    pass


class UnitNorm(_KeepsAxes, unit_norm.UnitNorm):
    pass


_ADDED = {kind.type: kind for kind in (Identity, HardSwish)}
_REPLACED: dict[type[Layer], type[Layer]] = {
    DetectionOutput: OpenCVDetectionOutput,
    PriorBox: OpenCVPriorBox,
    eltwise.Eltwise: Eltwise,
    unit_norm.UnitNorm: UnitNorm,
    mvn.MVN: MVN,
    views.Reshape: Reshape,
}


def opencv_class(spec: Message) -> type[Layer] | None:
    """The class for a layer, where that is not the registry's."""
    usual = find_variant(spec) or find_layer_type(spec.type)
    if usual is None:
        return MaxUnpool if spec.type == MaxUnpool.type else _ADDED.get(spec.type)
    if usual is scale.Scale and len(spec.bottom) == 2:
        return Scale
    if usual is pooling.Pooling and (layer := pooling.Pooling(spec)).pool == "MAX" and layer.window:
        pairs = zip(layer.window.stride, layer.window.kernel, strict=True)
        return SparseMaxPooling if any(stride > kernel for stride, kernel in pairs) else None
    return _REPLACED.get(usual)
