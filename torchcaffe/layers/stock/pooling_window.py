"""The arithmetic of pooling, from Caffe's pooling_layer.cpp. Pooling and SPP share it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.shapes import Shape, count, show
from ...errors import ShapeError
from ...kernels import pooling as kernels
from ..helpers import aten

Pair = tuple[int, int]

FLT_MAX = 3.4028234663852886e38


class Window(NamedTuple):
    """Where the windows lie on a blob's last two axes."""

    kernel: Pair
    stride: Pair
    pad: Pair
    round_up: bool = True

    def is_native(self) -> bool:
        """Whether torch's windows are Caffe's at every input size."""
        return self._is_native_on(0) and self._is_native_on(1)

    def _is_native_on(self, axis: int) -> bool:
        kernel, stride, pad = self.kernel[axis], self.stride[axis], self.pad[axis]
        return 2 * pad <= kernel and (pad + stride <= kernel or not self.round_up)

    def is_torchs(self) -> bool:
        """The same, for torch's own modules, which drop a last window just where Caffe may."""
        is_narrow = all(
            2 * pad <= kernel for pad, kernel in zip(self.pad, self.kernel, strict=True)
        )
        return self.is_native() or (is_narrow and any(self.pad))

    def has_native_mean(self) -> bool:
        """Runtimes disagree on the divisor of a window that has both padding and overhang."""
        return self.is_native() and not (any(self.pad) and self.overhangs())

    def overhangs(self) -> bool:
        return self.round_up and self.stride != (1, 1)

    def end_pad(self, axis: int) -> int:
        """The padding after the input that makes rounding down give Caffe's size."""
        if not self.round_up:
            return self.pad[axis]
        rounding_up = self.pad[axis] + self.stride[axis] - 1
        # With padding on either axis, both drop a last window that starts past the input.
        return min(rounding_up, self.kernel[axis] - 1) if any(self.pad) else rounding_up

    def output_size(self, size: Shape) -> Pair:
        height, width = (
            (size[i] + self.pad[i] + self.end_pad(i) - self.kernel[i]) // self.stride[i] + 1
            for i in (0, 1)
        )
        if height < 0 or width < 0:
            raise ShapeError(f"the kernel {show(self.kernel)} is too large for size {show(size)}")
        return height, width

    def margins(self) -> tuple[int, int, int, int]:
        return self.pad[1], self.end_pad(1), self.pad[0], self.end_pad(0)

    def padded(self, x: Tensor, value: float) -> Tensor:
        return F.pad(x, self.margins(), value=value)

    def plane_index(self, padded_index: Tensor, width: int) -> Tensor:
        """Positions in the padded plane, as positions in the plane itself."""
        padded_width = self.pad[1] + width + self.end_pad(1)
        row = padded_index // padded_width - self.pad[0]
        return row * width + padded_index % padded_width - self.pad[1]


def max_values(x: Tensor, window: Window | None) -> Tensor:
    """MAX pooling without indices, of values that hold no NaN. No window means the whole plane."""
    if window is None:
        return x.amax((2, 3), keepdim=True)
    if window.is_native():
        return F.max_pool2d(x, window.kernel, window.stride, window.pad, ceil_mode=window.round_up)
    return F.max_pool2d(window.padded(x, lowest(x)), window.kernel, window.stride)


def max_with_index(x: Tensor, window: Window | None, finite: bool = False) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and the position of the first one; -1 if nothing beats -FLT_MAX."""
    y, index = _max_with_index(x if finite else without_nan(x), window)
    return y, index.masked_fill(y == lowest(y), -1)


def _max_with_index(x: Tensor, window: Window | None) -> tuple[Tensor, Tensor]:
    if window is None:
        y, index = (part.unsqueeze(3) for part in x.flatten(2).max(2, keepdim=True))
        return y, index
    if window.is_native():
        kernel, stride, pad, round_up = window
        return aten.max_pool2d_with_indices(x, kernel, stride, pad, (1, 1), round_up)
    padded = window.padded(x, lowest(x))
    y, index = aten.max_pool2d_with_indices(padded, window.kernel, window.stride)
    return y, window.plane_index(index, x.shape[3])


def max_backward(g: Tensor, index: Tensor, window: Window | None, shape: Shape) -> Tensor:
    """`route_back`, for the indices of `max_with_index`."""
    diff = kernels.max_gradient(g, index, window, shape) if window and window.is_native() else None
    return route_back(g, index, shape) if diff is None else diff


def route_back(g: Tensor, index: Tensor, shape: Shape) -> Tensor:
    """Add each top diff at its position in the plane. Caffe writes before it for -1; we drop it."""
    g = g.masked_fill(index < 0, 0)
    planes, rows = g.new_zeros(*shape[:2], count(shape[2:])), (*g.shape[:2], count(g.shape[2:]))
    return planes.scatter_add(2, index.clamp(min=0).reshape(rows), g.reshape(rows)).view(shape)


def average(x: Tensor, window: Window | None) -> Tensor:
    if window is None:
        return x.mean((2, 3), keepdim=True)
    if window.has_native_mean():
        kernel, stride, pad, _ = window
        return F.avg_pool2d(x, kernel, stride, pad, window.overhangs(), count_include_pad=any(pad))
    y = F.avg_pool2d(window.padded(x, 0), window.kernel, window.stride)
    return y * _overhang_factor(y, window, x.shape)


def average_backward(g: Tensor, window: Window | None, shape: Shape) -> Tensor:
    if window is None:
        return (g / (shape[2] * shape[3])).expand(shape)
    kernel, stride, pad, round_up = window
    if window.has_native_mean():
        x = kernels.laid_out_like(g, shape, g.dtype)
        return aten.avg_pool2d_backward(g, x, kernel, stride, pad, round_up, True, None)
    x = g.new_empty(*shape[:2], *[pad[i] + shape[2 + i] + window.end_pad(i) for i in (0, 1)])
    g = g * _overhang_factor(g, window, shape)
    diff = aten.avg_pool2d_backward(g, x, kernel, stride, (0, 0), False, True, None)
    return diff.narrow(2, pad[0], shape[2]).narrow(3, pad[1], shape[3])


def sample(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """STOCHASTIC in TRAIN: an element drawn in proportion to its value, and its position."""
    positions = torch.arange(x.shape[2] * x.shape[3], device=x.device).view(1, 1, *x.shape[2:])
    values = _patches(window.padded(x, 0), window)
    sums = values.cumsum(4)
    threshold = torch.rand_like(sums[..., -1:]) * sums[..., -1:]
    choice = (sums >= threshold).int().argmax(4, keepdim=True)
    index = _patches(window.padded(positions, -1), window).expand_as(values).gather(4, choice)
    return values.gather(4, choice).squeeze(4), index.squeeze(4)


def expectation(x: Tensor, window: Window) -> Tensor:
    """STOCHASTIC in TEST: sum(x^2) / sum(x), or 0 unless that sum is positive."""
    mean = average(x, window)
    return torch.where(mean > 0, average(x * x, window) / mean, 0)


def expectation_backward(g: Tensor, x: Tensor, window: Window) -> Tensor:
    # Caffe routes by the indices of an earlier TRAIN pass here. This is the true derivative.
    mean = average(x, window)
    to_squares = torch.where(mean > 0, g / mean, 0)
    to_mean = to_squares * expectation(x, window)
    shape = tuple(x.shape)
    from_squares = 2 * x * average_backward(to_squares, window, shape)
    return from_squares - average_backward(to_mean, window, shape)


def lowest(x: Tensor) -> float:
    return max(torch.finfo(x.dtype).min, -FLT_MAX)


def without_nan(x: Tensor) -> Tensor:
    # Caffe starts from -FLT_MAX and compares strictly, so NaN and -inf never win.
    return x.nan_to_num(lowest(x), torch.inf, lowest(x))


def _overhang_factor(y: Tensor, window: Window, shape: Shape) -> Tensor:
    """Corrects a mean over the kernel: padding counts in Caffe's divisor, overhang does not."""
    extents = []
    for i in (0, 1):
        starts = torch.arange(y.shape[2 + i], device=y.device) * window.stride[i]
        extents.append((shape[2 + i] + 2 * window.pad[i] - starts).clamp(max=window.kernel[i]))
    area = (extents[0][:, None] * extents[1]).to(y.dtype)
    return window.kernel[0] * window.kernel[1] / area


def _patches(padded: Tensor, window: Window) -> Tensor:
    rows = padded.unfold(2, window.kernel[0], window.stride[0])
    return rows.unfold(3, window.kernel[1], window.stride[1]).flatten(4)
