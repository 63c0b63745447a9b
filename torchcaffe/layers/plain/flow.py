"""Optical flow: matching, warping and resizing as FlowNet's Caffe does them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.fx.wrap
def correlate(
    a: Tensor,
    b: Tensor,
    rows: list[int],
    columns: list[int],
    margins: list[int],
    kernel_size: int,
    stride: int,
    subtract: bool,
) -> Tensor:
    a, b = F.pad(a, margins), F.pad(b, margins_for_shifts(margins, rows, columns))
    height, width = a.shape[2], a.shape[3]
    step = stride if kernel_size == 1 else 1
    a = a[:, :, ::step, ::step]
    planes = []
    for row in rows:
        for column in columns:
            top, left = row - rows[0], column - columns[0]
            moved = b[:, :, top : top + height : step, left : left + width : step]
            planes.append(((a - moved).abs() if subtract else a * moved).mean(1))
    y = torch.stack(planes, 1)
    return y if kernel_size == 1 else F.avg_pool2d(y, kernel_size, stride)


def margins_for_shifts(
    margins: list[int], rows: list[int], columns: list[int]
) -> list[int]:
    left, right = margins[0] - columns[0], margins[1] + columns[-1]
    return [left, right, margins[2] - rows[0], margins[3] + rows[-1]]


class Correlation(nn.Module):
    """A channel for each shift of b: the mean of a * b, or of |a - b|, in a window.

    `margins` pad or crop a: left, right, top and bottom.
    """

    def __init__(
        self,
        rows: tuple[int, ...],
        columns: tuple[int, ...],
        margins: tuple[int, ...],
        kernel_size: int = 1,
        stride: int = 1,
        subtract: bool = False,
    ) -> None:
        super().__init__()
        self.rows, self.columns, self.margins = list(rows), list(columns), list(margins)
        self.kernel_size, self.stride, self.subtract = kernel_size, stride, subtract

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        rows, columns, size = self.rows, self.columns, self.kernel_size
        return correlate(
            a, b, rows, columns, self.margins, size, self.stride, self.subtract
        )


@torch.fx.wrap
def pixel_grid(like: Tensor) -> Tensor:
    """Each pixel's x and y, as (N, 2, H, W)."""
    columns = torch.arange(like.shape[3], device=like.device).to(like.dtype)
    rows = torch.arange(like.shape[2], device=like.device).to(like.dtype)
    zeros = torch.zeros_like(like[:, 0])
    return torch.stack([zeros + columns, zeros + rows[:, None]], 1)


class PixelGrid(nn.Module):
    """Gives each pixel's x and y."""

    def forward(self, like: Tensor) -> Tensor:
        return pixel_grid(like)


def bordered_pixels(image: Tensor) -> Tensor:
    """A row for each pixel of the pictures, which get a border of zeros."""
    return F.pad(image.permute(0, 2, 3, 1), [0, 0, 1, 1, 1, 1]).flatten(0, 2)


def pixel_index(image: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The rows of `bordered_pixels` at whole coordinates, which are (N, H, W)."""
    height, width = image.shape[2], image.shape[3]
    items = torch.arange(image.shape[0], device=image.device)[:, None, None]
    column = x.nan_to_num().clamp(-1, width).long() + 1
    row = y.nan_to_num().clamp(-1, height).long() + 1
    return ((items * (height + 2) + row) * (width + 2) + column).flatten()


def next_pixel(at: Tensor, size: int, edge: str) -> Tensor:
    if edge == "cut":
        return at.ceil()
    return at.floor() + 1 if edge == "fade" else (at.floor() + 1).clamp(max=size - 1)


def is_inside(image: Tensor, x: Tensor, y: Tensor, edge: str) -> Tensor:
    height, width = image.shape[2], image.shape[3]
    if edge == "cut":
        return (x >= 0) & (y >= 0) & (x <= width - 1) & (y <= height - 1)
    return (x >= 0) & (y >= 0) & (x < width) & (y < height)


def corners(
    image: Tensor, x: Tensor, y: Tensor, edge: str
) -> list[tuple[Tensor, Tensor]]:
    """The index and the weight of the four pixels around each point."""
    left, right = x.floor(), next_pixel(x, image.shape[3], edge)
    top, bottom = y.floor(), next_pixel(y, image.shape[2], edge)
    across, down = (x - left).reshape(-1, 1), (y - top).reshape(-1, 1)
    return [
        (pixel_index(image, left, top), (1 - across) * (1 - down)),
        (pixel_index(image, right, top), across * (1 - down)),
        (pixel_index(image, left, bottom), (1 - across) * down),
        (pixel_index(image, right, bottom), across * down),
    ]


@torch.fx.wrap
def warp(image: Tensor, points: Tensor, edge: str, nan_outside: bool) -> Tensor:
    x, y, pixels = points[:, 0], points[:, 1], bordered_pixels(image)
    around = corners(image, x, y, edge)
    total = pixels.index_select(0, around[0][0]) * around[0][1]
    for index, weight in around[1:]:
        total = torch.addcmul(total, pixels.index_select(0, index), weight)
    total = total.reshape(x.shape[0], x.shape[1], x.shape[2], image.shape[1])
    if edge != "fade":
        inside = is_inside(image, x, y, edge)[:, :, :, None]
        total = torch.where(inside, total, math.nan if nan_outside else 0.0)
    return total.permute(0, 3, 1, 2)


class Warp(nn.Module):
    """Samples pictures bilinearly, at points or at offsets from each pixel.

    At the `edge`, values "fade" to 0 within a pixel; are "cut" at once; or "stay" for
    one pixel after the last.
    """

    def __init__(self, by_offsets: bool, edge: str, nan_outside: bool = False) -> None:
        super().__init__()
        self.by_offsets, self.edge, self.nan_outside = by_offsets, edge, nan_outside

    def forward(self, image: Tensor, points: Tensor) -> Tensor:
        if self.by_offsets:
            points = points + pixel_grid(points)
        return warp(image, points, self.edge, self.nan_outside)


def positions(count: int, like: Tensor) -> Tensor:
    """The fork finds positions and weights in single precision, for any net."""
    return torch.arange(count, device=like.device).float()


def ratio(a: int, b: int, like: Tensor) -> Tensor:
    return torch.full([], a, dtype=torch.float32, device=like.device) / b


def filtered(
    x: Tensor, axis: int, centres: Tensor, spread: Tensor, radius: int, cubic: bool
) -> Tensor:
    """Along axis 2 or 3, a weighted mean of the values around each centre."""
    size = x.shape[axis]
    taps = (centres + 0.5).floor()[:, None] + positions(2 * radius + 1, x) - radius
    d = (centres[:, None] - taps).abs() / spread
    if cubic:
        far = (d * (d * (2.5 - 0.5 * d) - 4) + 2) * (d < 2)
        weights = torch.where(d <= 1, d * d * (1.5 * d - 2.5) + 1, far)
    else:
        weights = (1 - d).clamp(min=0)
    weights = weights * ((taps >= 0) & (taps < size))
    total = weights.sum(1, keepdim=True)
    weights = torch.where(total == 0, 0.0, weights / total).to(x.dtype)
    values = x.transpose(2, axis).contiguous()[:, :, taps.long().clamp(0, size - 1)]
    return (values * weights[:, :, None]).sum(3).transpose(2, axis)


@torch.fx.wrap
def resample(x: Tensor, size: list[int], mode: str, antialias: bool) -> Tensor:
    old = [x.shape[2], x.shape[3]]
    steps = [ratio(old[0], size[0], x), ratio(old[1], size[1], x)]
    widens = ((steps[0] > 1) | (steps[1] > 1)) & antialias
    for i in range(2):
        # The fork centres each axis by the other's step.
        centres = positions(size[i], x) * steps[i] + steps[1 - i] / 2 - 0.5
        if mode == "nearest":
            x = x.index_select(2 + i, (centres + 0.5).floor().long())
        else:
            reach = 2 if mode == "cubic" else 1
            radius = (reach * old[i] + size[i] - 1) // size[i] + reach - 1
            spread = torch.where(widens, steps[i], 1.0)
            x = filtered(x, 2 + i, centres, spread, radius, mode == "cubic")
    return x


@torch.fx.wrap
def downsample(x: Tensor, size: list[int]) -> Tensor:
    if size[0] == 1 or size[1] == 1:  # which is defined only where nothing changes
        return x.reshape(x.shape[0], x.shape[1], size[0], size[1]).clone()
    is_nan = x.isnan()
    both = torch.cat([x.masked_fill(is_nan, 0.0), is_nan.to(x.dtype)], 1)
    for i in range(2):
        old, new = x.shape[2 + i] - 1, size[i] - 1
        centres, radius = positions(new + 1, x) / new * old, (old + new - 1) // new
        both = filtered(both, 2 + i, centres, ratio(old, new, x), radius, False)
    values, missing = both[:, : x.shape[1]], both[:, x.shape[1] :]
    return torch.where(missing > (1 - missing) / 2, math.nan, values / (1 - missing))


class Resample(nn.Module):
    """Resizes to `size`, or to that of a second input. No gradient passes."""

    def __init__(self, size: tuple[int, ...], mode: str, antialias: bool) -> None:
        super().__init__()
        self.size, self.mode, self.antialias = list(size) or [0, 0], mode, antialias

    def forward(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        size = self.size if like is None else [like.shape[2], like.shape[3]]
        return resample(x.detach(), size, self.mode, self.antialias)


class Downsample(nn.Module):
    """The same, by a tent-weighted mean that aligns the corners and skips NaN."""

    def __init__(self, size: tuple[int, ...]) -> None:
        super().__init__()
        self.size = list(size) or [0, 0]

    def forward(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        size = self.size if like is None else [like.shape[2], like.shape[3]]
        return downsample(x.detach(), size)


@torch.fx.wrap
def crop_centre(x: Tensor, size: list[int]) -> Tensor:
    """Bilinear, and no further than 1.05 from the end, so the last pixels blend."""
    for i in range(2):
        old = x.shape[2 + i]
        last = ratio(old, 1, x) - 1.05
        at = torch.minimum(positions(size[i], x) + ratio(old - size[i], 2, x), last)
        index, x = at.long(), x.transpose(2, 2 + i)
        part = (at - index).to(x.dtype)[:, None]
        x = (x[:, :, index] * (1 - part) + x[:, :, index + 1] * part).transpose(
            2, 2 + i
        )
    return x


class CropAndCentre(nn.Module):
    """Crops to `size` unless that is 0, and subtracts a mean. No gradient passes."""

    mean: Tensor

    def __init__(self, size: tuple[int, int], mean_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.size, self.mean_shape = list(size), mean_shape
        self.register_buffer("mean", torch.zeros(mean_shape))

    def forward(self, x: Tensor) -> Tensor:
        x = x.detach()
        return (crop_centre(x, self.size) if self.size[0] else x) - self.mean


class L1Loss(nn.Module):
    """The sum of |a - b|, for each item of the batch."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return (a.flatten() - b.flatten()).abs().sum() / a.shape[0]
