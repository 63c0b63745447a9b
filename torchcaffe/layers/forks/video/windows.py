"""Pooling over two or three axes, of which the video forks have five variants."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ...base import Layer, Tops
from ...context import Context
from ...forms import Form, pair
from ...helpers import aten
from ...plain import video as plain
from ...stock.pooling_window import FLT_MAX, lowest, route_back, without_nan


class WindowPooling(Layer):
    """Sizes round up. A mean's divisor counts padding, but not what overhangs it."""

    constant_tops = (1,)
    global_pooling = False
    _has_mask = False  # a second top, with the position of each maximum

    def _set_window(self, pool: str, kernel: Shape, stride: Shape, pad: Shape) -> None:
        self.pool, self.kernel_shape, self.stride, self.pad = pool, kernel, stride, pad
        if pool == "STOCHASTIC" or len(kernel) not in (2, 3):
            raise DefinitionError("it pools by MAX or AVE, over 2 or 3 axes")
        if min(*kernel, *stride) < 1 or min(pad) < 0 or max(*kernel, *stride, *pad) >= 2**31:
            raise DefinitionError("its kernel and stride must be above 0, and its pad not below")

    def _allow_mask(self, tops: int) -> None:
        self.top_count = (1, 2 if self.pool == "MAX" else 1)
        self._has_mask = tops == 2

    def _require_small_pad(self) -> None:
        if any(pad >= size for pad, size in zip(self.pad, self.kernel_shape, strict=True)):
            raise DefinitionError(
                f"pad {show(self.pad)} must be smaller than the kernel {show(self.kernel_shape)}"
            )

    def _drops_empty_window(self, axis: int) -> bool:
        return self.pad[axis] > 0

    def _end_pad(self, axis: int) -> int:
        """What makes rounding down give Caffe's size. See Window.end_pad."""
        rounding_up = self.pad[axis] + self.stride[axis] - 1
        drops = self._drops_empty_window(axis)
        return min(rounding_up, self.kernel_shape[axis] - 1) if drops else rounding_up

    def _margins(self) -> list[int]:
        axes = reversed(range(len(self.pad)))
        return [margin for axis in axes for margin in (self.pad[axis], self._end_pad(axis))]

    def _window(self) -> tuple[list[int], list[int], list[int]]:
        return list(self.kernel_shape), list(self.stride), self._margins()

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 2 + len(self.pad))
        if count(x[2:]) == 0:
            raise ShapeError(f"there is nothing to pool in shape {show(x)}")
        size = [1 if self.global_pooling else self._length(*axis) for axis in enumerate(x[2:])]
        return [(*x[:2], *size)] * (1 + self._has_mask)

    def _length(self, axis: int, size: int) -> int:
        room = self.pad[axis] + size + self._end_pad(axis) - self.kernel_shape[axis]
        if room < 0:
            raise ShapeError(
                f"the kernel {show(self.kernel_shape)} is too large for a size of {size}"
            )
        return room // self.stride[axis] + 1

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        if self.pool == "AVE":
            if self.global_pooling:
                return x.mean(tuple(range(2, x.dim())), keepdim=True)
            return plain.clip_means(x, *self._window())
        if not (ctx.needs[0] or self._has_mask or self.global_pooling):
            return self._maxima(x)
        y, index = self._maxima_with_index(x if ctx.finite else without_nan(x))
        index = index.masked_fill(y == lowest(y), -1)
        ctx.save(index)
        return (y, index.to(y.dtype)) if self._has_mask else y

    def _maxima(self, x: Tensor) -> Tensor:
        """Axis by axis, which is several times quicker than torch's pooling over three."""
        for axis, (kernel, stride) in enumerate(zip(self.kernel_shape, self.stride, strict=True)):
            margins = [*[0, 0] * (len(self.pad) - 1 - axis), self.pad[axis], self._end_pad(axis)]
            x = without_nan(x) if axis == 0 else x
            x = F.pad(x, margins, value=lowest(x)) if any(margins) else x
            first, *others = self._taps(x, 2 + axis, kernel, stride)
            for other in others:
                first = torch.maximum(first, other)
            x = first
        return x

    @staticmethod
    def _taps(x: Tensor, axis: int, kernel: int, stride: int) -> list[Tensor]:
        """Along one axis, the first value of every window, then the second, and so on."""
        ends = [x.shape[axis] - kernel + 1 + tap for tap in range(kernel)]
        return [x[(*[slice(None)] * axis, slice(t, end, stride))] for t, end in enumerate(ends)]

    def _maxima_with_index(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.global_pooling:
            shape = (*x.shape[:2], *[1] * len(self.pad))
            y, index = x.flatten(2).max(2)
            return y.view(shape), index.view(shape)
        maximum = aten.max_pool2d_with_indices if x.dim() == 4 else aten.max_pool3d_with_indices
        margins = self._margins()
        y, index = maximum(F.pad(x, margins, value=lowest(x)), self.kernel_shape, self.stride)
        positions = torch.arange(count(x.shape[2:]), device=x.device).view(x.shape[2:])
        return y, F.pad(positions, margins, value=-1).flatten()[index]

    def backward(self, ctx: Context, g: Tensor, *mask_diff: Tensor) -> Tensor:
        shape, axes = ctx.shapes[0], len(self.pad)
        if self.pool == "MAX":
            return route_back(g, ctx.saved[0], shape)
        if self.global_pooling:
            return (g / count(shape[2:])).expand(shape)
        kernel, stride, margins = self._window()
        size = [self.pad[i] + shape[2 + i] + self._end_pad(i) for i in range(axes)]
        g = g * plain.overhang_factor(g, list(shape[2:]), kernel, stride, margins)
        spread = aten.avg_pool2d_backward if axes == 2 else aten.avg_pool3d_backward
        padded = g.new_empty(*shape[:2], *size)
        diff = spread(g, padded, kernel, stride, [0] * axes, False, True, None)
        return F.pad(diff, [-margin for margin in margins])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        planar, is_max = len(self.pad) == 2, self.pool == "MAX"
        if self._has_mask:
            return None
        if self.global_pooling:
            axes = tuple(range(2, 2 + len(self.pad)))
            return lambda x: x.amax(axes, keepdim=True) if is_max else x.mean(axes, keepdim=True)
        window = list(zip(self.kernel_shape, self.stride, self.pad, strict=True))
        kernel, stride, pad = pair(self.kernel_shape), pair(self.stride), pair(self.pad)
        rounds_up = max(self.stride) > 1
        is_torchs = all(2 * p <= k and p + s <= k for k, s, p in window)
        maxima = nn.MaxPool2d if planar else nn.MaxPool3d
        if is_max and is_torchs:
            return maxima(kernel, stride, pad, ceil_mode=rounds_up)
        if is_max:
            return [lambda x: F.pad(x, self._margins(), value=-FLT_MAX), maxima(kernel, stride)]
        if not (rounds_up or any(self.pad)):
            return (nn.AvgPool2d if planar else nn.AvgPool3d)(kernel, stride)
        return plain.ClipAvgPool(self.kernel_shape, self.stride, tuple(self._margins()))
