"""video-caffe's NdConvolution and NdPooling, which C3D's port uses; and ECO's Pooling."""

import copy
from collections.abc import Mapping

from ....core.shapes import Shape, require_axes
from ....errors import DefinitionError, ShapeError, quoted
from ....formats.schema import Message, enum_name, given
from ...base import Param
from ...helpers import differ_only_in_ones
from ...registry import fork_layer
from ...stock.convolution import Convolution
from .windows import WindowPooling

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


class _CudnnPooling(WindowPooling):
    """Its forks leave the work to cuDNN, which does not say what a window past the end gives."""

    def _is_defined(self, axis: int, size: int, last: int) -> bool:
        kernel, stride, pad = self.kernel_shape[axis], self.stride[axis], self.pad[axis]
        return last * stride + (kernel - pad if self.pool == "AVE" else 1) <= pad + size

    def _length(self, axis: int, size: int) -> int:
        length = super()._length(axis, size)
        if not self._is_defined(axis, size, length - 1):
            raise ShapeError(
                f"on axis {2 + axis}, of size {size}, the last window runs past the end, where "
                "the result is not defined; change the size, or the window"
            )
        return length


@fork_layer("NdPooling")
class NdPooling(_CudnnPooling):
    """MAX and AVE over 2 or 3 axes, by `kernel_shape`, `stride_shape` and `pad_shape`; global."""

    def __init__(self, spec: Message) -> None:
        settings = spec.pooling_param
        self.global_pooling = settings.global_pooling
        self._set_window(enum_name(settings, "pool"), *_read_shapes(settings))
        self._unread = given(settings, *_PLANAR)
        if given(settings, "round_mode", "ceil_mode"):
            raise DefinitionError("it always rounds sizes up; remove round_mode and ceil_mode")
        limits = [1] * len(self.pad) if self.global_pooling else self.kernel_shape
        if any(pad >= limit for pad, limit in zip(self.pad, limits, strict=True)):
            raise DefinitionError("pad_shape must be below kernel_shape, and 0 in global_pooling")

    def caution(self, x: Shape) -> str | None:
        return _unread(self._unread)


@fork_layer("Pooling", lambda spec: bool(given(spec.pooling_param, *_SHAPES)))
class ListedPooling(_CudnnPooling):
    """ECO's, where `kernel_size`, `stride` and `pad` list a value for each of 2 or 3 axes."""

    def __init__(self, spec: Message) -> None:
        settings, single = spec.pooling_param, ("kernel_size", "stride", "pad")
        own = ("pool", "engine", "global_pooling", *_SHAPES, *single)
        if others := [field.name for field, _ in settings.ListFields() if field.name not in own]:
            raise DefinitionError(f"with a list of sizes, it does not take {quoted(others)}")
        lists = [tuple(getattr(settings, name).dim) for name in _SHAPES]
        for sizes, name in zip(lists, single, strict=True):
            if sizes and settings.HasField(name):
                raise DefinitionError(f"give {name} as a number or as a list, not both")
        axes = max(map(len, lists))
        kernel, stride, pad = (
            sizes or (getattr(settings, name),) * axes
            for sizes, name in zip(lists, single, strict=True)
        )
        if not len(kernel) == len(stride) == len(pad):
            raise DefinitionError("give kernel_size, stride and pad once, or once for each axis")
        self.global_pooling = settings.global_pooling
        if self.global_pooling:
            if any(kernel) or set(stride) != {1} or any(pad):
                raise DefinitionError("global_pooling takes no kernel, stride or pad")
            kernel = stride
        self._set_window(enum_name(settings, "pool"), kernel, stride, pad)
        self._require_small_pad()
        if axes == 2:
            self._allow_mask(len(spec.top))

    def _is_defined(self, axis: int, size: int, last: int) -> bool:
        """Over two axes the fork has code of its own."""
        return len(self.pad) == 2 or super()._is_defined(axis, size, last)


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
