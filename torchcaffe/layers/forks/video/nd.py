"""video-caffe's NdConvolution and NdPooling, which C3D's port uses."""

import copy
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError, quoted
from ....formats.schema import Message, enum_name, given
from ...base import Layer, Param
from ...context import Context
from ...helpers import aten, differ_only_in_ones
from ...registry import fork_layer
from ...stock.convolution import Convolution
from ...stock.pooling_window import lowest, without_nan

_SHAPES = ("kernel_shape", "stride_shape", "pad_shape")
_PLANAR = (
    *("kernel_size", "kernel_h", "kernel_w"),
    *("stride", "stride_h", "stride_w"),
    *("pad", "pad_h", "pad_w"),
)


@fork_layer("NdConvolution")
class NdConvolution(Convolution):
    """Convolution by `kernel_shape`, `stride_shape` and `pad_shape`."""

    def __init__(self, spec: Message) -> None:
        spec = copy.deepcopy(spec)
        settings = spec.convolution_param
        kernel, stride, pad = _read_shapes(settings)
        self._unread = given(settings, *_PLANAR, "dilation", "axis")
        for name in (*_SHAPES, *self._unread):
            settings.ClearField(name)
        settings.MergeFrom(type(settings)(kernel_size=kernel, stride=stride, pad=pad))
        self._axes = 2 + len(kernel)
        super().__init__(spec)

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        require_axes(x, self._axes)
        return super().setup(x)

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, self._channels_for((*stored.get(0, ()), 1, 1)), *[1] * (self._axes - 2))]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return len(wanted) == 1 and differ_only_in_ones(stored, wanted)

    def caution(self, *bottoms: Shape) -> str | None:
        return _unread(self._unread)


@fork_layer("NdPooling")
class NdPooling(Layer):
    """MAX and AVE over 2 or 3 axes, by `kernel_shape`, `stride_shape` and `pad_shape`; global."""

    def __init__(self, spec: Message) -> None:
        settings = spec.pooling_param
        self.pool = enum_name(settings, "pool")
        self.global_pooling: bool = settings.global_pooling
        self.kernel_shape, self.stride, self.pad = _read_shapes(settings)
        self._unread = given(settings, *_PLANAR)
        if self.pool == "STOCHASTIC" or len(self.kernel_shape) not in (2, 3):
            raise DefinitionError("it pools by MAX or AVE, over 2 or 3 axes")
        if given(settings, "round_mode", "ceil_mode"):
            raise DefinitionError("it always rounds sizes up; remove round_mode and ceil_mode")
        limits = [1] * len(self.pad) if self.global_pooling else self.kernel_shape
        if any(pad >= limit for pad, limit in zip(self.pad, limits, strict=True)):
            raise DefinitionError("pad_shape must be below kernel_shape, and 0 in global_pooling")

    def caution(self, x: Shape) -> str | None:
        return _unread(self._unread)

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 2 + len(self.kernel_shape))
        if count(x[2:]) == 0:
            raise ShapeError(f"there is nothing to pool in shape {show(x)}")
        if self.global_pooling:
            return [(*x[:2], *[1] * len(self.kernel_shape))]
        return [(*x[:2], *(self._length(axis, size) for axis, size in enumerate(x[2:])))]

    def _length(self, axis: int, size: int) -> int:
        kernel, stride, pad = self.kernel_shape[axis], self.stride[axis], self.pad[axis]
        last = (pad + size + self._end_pad(axis) - kernel) // stride
        if last < 0:
            raise ShapeError(
                f"the kernel {show(self.kernel_shape)} is too large for a size of {size}"
            )
        # The fork leaves such a window to cuDNN, which does not say what it gives.
        reach = last * stride + (kernel - pad if self.pool == "AVE" else 1)
        if reach > pad + size:
            raise ShapeError(
                f"on axis {2 + axis}, of size {size}, the last window runs past the end, where "
                "the result is not defined; change the size, or the window"
            )
        return last + 1

    def _end_pad(self, axis: int) -> int:
        """What makes rounding down give Caffe's size. See Window.end_pad."""
        rounding_up = self.pad[axis] + self.stride[axis] - 1
        return min(rounding_up, self.kernel_shape[axis] - 1) if self.pad[axis] else rounding_up

    def _margins(self) -> list[int]:
        axes = reversed(range(len(self.kernel_shape)))
        return [margin for axis in axes for margin in (self.pad[axis], self._end_pad(axis))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        planar = len(self.kernel_shape) == 2
        if self.pool == "AVE":
            if self.global_pooling:
                return x.mean(tuple(range(2, x.dim())), keepdim=True)
            average = F.avg_pool2d if planar else F.avg_pool3d
            return average(F.pad(x, self._margins()), self.kernel_shape, self.stride)
        x = x if ctx.finite else without_nan(x)
        if self.global_pooling:
            y, index = x.flatten(2).max(2, keepdim=True)
            ctx.save(index)
            return y.view(*x.shape[:2], *[1] * len(self.kernel_shape))
        x = F.pad(x, self._margins(), value=lowest(x))
        if not ctx.needs[0]:
            return (F.max_pool2d if planar else F.max_pool3d)(x, self.kernel_shape, self.stride)
        maximum = aten.max_pool2d_with_indices if planar else aten.max_pool3d_with_indices
        y, index = maximum(x, self.kernel_shape, self.stride)
        ctx.save(index)
        return y

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        shape, axes = ctx.shapes[0], range(len(self.kernel_shape))
        if self.pool == "AVE" and self.global_pooling:
            return (g / count(shape[2:])).expand(shape)
        ends = [0 if self.global_pooling else self._end_pad(i) for i in axes]
        padded = g.new_zeros(*shape[:2], *[self.pad[i] + shape[2 + i] + ends[i] for i in axes])
        if self.pool == "MAX":
            diff = padded.flatten(2).scatter_add(2, ctx.saved[0].flatten(2), g.flatten(2))
        else:
            spread = aten.avg_pool2d_backward if len(axes) == 2 else aten.avg_pool3d_backward
            diff = spread(
                g, padded, self.kernel_shape, self.stride, [0] * len(axes), False, True, None
            )
        inside = [slice(self.pad[i], self.pad[i] + shape[2 + i]) for i in axes]
        return diff.view_as(padded)[(slice(None), slice(None), *inside)]


def _read_shapes(settings: Message) -> tuple[Shape, Shape, Shape]:
    kernel = tuple(settings.kernel_shape.dim)
    stride = tuple(settings.stride_shape.dim) or (1,) * len(kernel)
    pad = tuple(settings.pad_shape.dim) or (0,) * len(kernel)
    if not len(kernel) == len(stride) == len(pad) > 0:
        raise DefinitionError("give kernel_shape, and as many sizes in stride_shape and pad_shape")
    if min(*kernel, *stride) < 1 or min(pad) < 0 or max(*kernel, *stride, *pad) >= 2**31:
        raise DefinitionError("kernel_shape and stride_shape must be above 0, pad_shape not below")
    return kernel, stride, pad


def _unread(fields: list[str]) -> str | None:
    return f"as in its fork, it does not read {quoted(fields)}" if fields else None
