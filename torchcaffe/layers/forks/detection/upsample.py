"""The meanings of Upsample that YOLO's ports use. SegNet's takes a pooling mask."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError, quoted
from ....formats.schema import Message, enum_name, given
from ...base import Diffs, Layer
from ...context import Context
from ...forms import Form
from ...helpers import aten
from ...registry import fork_layer

_STRIDES = ("stride", "stride_h", "stride_w")
_SIZES = ("height", "width", "height_scale", "width_scale", "mode")
_EXACT = (1, 2, 4, 8, 16, 32)  # the factors whose inverses torch has exactly


class _Repeats(Layer):
    """Repeats each value along the last two axes, and multiplies it by a factor."""

    _repeats: tuple[int, int]
    _factor = 1.0

    def reshape(self, x: Shape) -> list[Shape]:
        if len(x) < 2:
            raise ShapeError(f"the bottom needs at least 2 axes, but has shape {show(x)}")
        return [(*x[:-2], x[-2] * self._repeats[0], x[-1] * self._repeats[1])]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        (down, across), x = self._repeats, x if self._factor == 1 else x * self._factor
        if x.dim() == 4 and down in _EXACT and across in _EXACT and down * across > 1:
            return F.interpolate(x, scale_factor=(float(down), float(across)))
        return x.repeat_interleave(across, -1).repeat_interleave(down, -2)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        (*outer, height, width), (down, across) = ctx.shapes[0], self._repeats
        diff = g.reshape(*outer, height, down, width, across).sum((-3, -1))
        return diff if self._factor == 1 else diff * self._factor

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        (down, across), factor = self._repeats, self._factor
        scaling = [] if factor == 1 else [lambda x: x * factor]
        if len(bottoms[0]) == 4 and down in _EXACT and across in _EXACT:
            return [*scaling, nn.Upsample(scale_factor=(down, across) if down != across else down)]
        return [*scaling, lambda x: x.repeat_interleave(across, -1).repeat_interleave(down, -2)]


@fork_layer("Upsample", block="upsample_param")
class Upsample(_Repeats):
    """YOLO's, with one bottom: repeats each value `scale` times along the last two axes."""

    def __init__(self, spec: Message) -> None:
        settings = spec.upsample_param
        if others := _other_fields(settings, "scale"):
            raise DefinitionError(
                f"SegNet's {quoted(others)} need a pooling mask as a second bottom; with one "
                "bottom, give only scale"
            )
        if not settings.scale > 0:  # the forks' default is 1 or 2
            raise DefinitionError(
                "give a scale above 0, as in upsample_param { scale: 2 }; the forks differ in its "
                "default. SegNet's Upsample needs a pooling mask as a second bottom"
            )
        if settings.scale % 1:
            raise DefinitionError(f"scale must be a whole number, but is {settings.scale:g}")
        self.scale = int(settings.scale)
        self._repeats = self.scale, self.scale


@fork_layer("Upsample", lambda spec: bool(given(spec.upsample_param, *_STRIDES)))
class StridedUpsample(_Repeats):
    """Darknet's and Ascend's: repeats each value `stride` times, and multiplies it by `scale`."""

    def __init__(self, spec: Message) -> None:
        settings = spec.upsample_param
        if others := _other_fields(settings, "scale", *_STRIDES):
            raise DefinitionError(f"it mixes a stride with other forks' {quoted(others)}")
        self.stride: tuple[int, int] = settings.stride_h, settings.stride_w
        if settings.HasField("stride"):
            self.stride = settings.stride, settings.stride
            if any(getattr(settings, n) != settings.stride for n in given(settings, *_STRIDES)):
                raise DefinitionError("give either stride, or stride_h and stride_w")
        if min(self.stride) < 1:
            raise DefinitionError("its stride must be above 0")
        self.scale = float(settings.scale) if settings.HasField("scale") else 1.0
        self._repeats, self._factor = self.stride, self.scale


@fork_layer("Upsample", lambda spec: bool(given(spec.upsample_param, *_SIZES)))
class SizedUpsample(Layer):
    """caffe_plus's: to a second bottom's size, a given one, or a multiple. Bilinear by default."""

    bottom_count = (1, 2)
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.upsample_param
        if others := _other_fields(settings, *_SIZES):
            raise DefinitionError(
                f"it mixes caffe_plus's {quoted(given(settings, *_SIZES))} with other forks' "
                f"{quoted(others)}"
            )
        self.mode = enum_name(settings, "mode")
        self.size: Shape = ()
        self.scale: Shape = ()
        if len(spec.bottom) > 1:
            return
        if len(given(settings, "height", "width")) == 2:
            self.size = settings.height, settings.width
        else:
            self.scale = settings.height_scale, settings.width_scale
        if min(self.size or self.scale) < 1:
            raise DefinitionError(
                "give height and width, or height_scale and width_scale, above 0; or a second "
                "bottom of the size wanted"
            )

    def reshape(self, x: Shape, *like: Shape) -> list[Shape]:
        for shape in (x, *like):
            require_axes(shape, 4)
            if not count(shape[2:]):
                raise ShapeError(f"it cannot resize from or to shape {show(shape)}")
        return [(*x[:2], *self._output_size(x, *like))]

    def forward(self, ctx: Context, x: Tensor, *like: Tensor) -> Tensor:
        size = self._output_size(x.shape, *(other.shape for other in like))
        if self.mode == "BILINEAR":
            return F.interpolate(x, size, mode="bilinear", align_corners=True)
        for axis in (3, 2):
            x = x.index_select(axis, _nearest(x.shape[axis], size[axis - 2], x))
        return x

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x = ctx.shapes[0]
        if self.mode == "BILINEAR":
            return [aten.upsample_bilinear2d_backward(g, g.shape[2:], x, True)]
        for axis in (2, 3):
            diff = g.new_zeros(*x[: axis + 1], *g.shape[axis + 1 :])
            g = diff.index_add(axis, _nearest(x[axis], g.shape[axis], g), g)
        return [g]

    def _output_size(self, x: Shape, *like: Shape) -> Shape:
        if like:
            return tuple(like[0][2:])
        return self.size or (x[2] * self.scale[0], x[3] * self.scale[1])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        if self.mode == "NEAREST":  # torch finds its cells in floating point
            if not self.scale:
                return None
            down, across = self.scale
            return lambda x: x.repeat_interleave(across, -1).repeat_interleave(down, -2)
        if len(bottoms) > 1:
            return lambda x, like: F.interpolate(
                x, like.shape[2:], mode="bilinear", align_corners=True
            )
        return nn.Upsample(self.size or None, self.scale or None, "bilinear", align_corners=True)


def _nearest(length: int, outputs: int, like: Tensor) -> Tensor:
    return torch.arange(outputs, device=like.device) * length // outputs


def _other_fields(settings: Message, *own: str) -> list[str]:
    return [field.name for field, _ in settings.ListFields() if field.name not in own]
