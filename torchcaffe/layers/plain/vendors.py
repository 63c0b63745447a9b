"""TensorFlow's padding, resizing and blocks. Margins are left, right, top, bottom."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.fx.wrap
def same_margins(
    size: list[int], kernel: list[int], stride: list[int], dilation: list[int]
) -> list[int]:
    """What gives ceil(size / stride) windows. What dilation adds comes at the end."""
    margins: list[int] = []
    for axis in [-1, -2]:
        short = kernel[axis] - 1 - (size[axis] - 1) % stride[axis]
        total = (short + abs(short)) // 2  # at least 0, with no branch on a size
        spread = (dilation[axis] - 1) * (kernel[axis] - 1)
        margins += [total // 2, total - total // 2 + spread]
    return margins


class SamePad(nn.Module):
    """TensorFlow's "SAME" padding, for the windows that follow."""

    def __init__(
        self,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        dilation: tuple[int, ...] = (1, 1),
        value: float = 0.0,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = list(kernel_size), list(stride)
        self.dilation, self.value = list(dilation), value

    def forward(self, x: Tensor) -> Tensor:
        size = [x.shape[-2], x.shape[-1]]
        margins = same_margins(size, self.kernel_size, self.stride, self.dilation)
        return F.pad(x, margins, value=self.value)


@torch.fx.wrap
def inner_shares(
    x: Tensor, size: list[int], kernel: list[int], stride: list[int], margins: list[int]
) -> Tensor:
    """How much of each window lies inside a picture of that size."""
    inside = x.new_ones([1, 1, size[0], size[1]])
    return F.avg_pool2d(F.pad(inside, margins), kernel, stride)


class InnerAvgPool(nn.Module):
    """Average pooling that leaves the margins out. By default they are "SAME"."""

    margins: list[int] | None

    def __init__(
        self,
        kernel_size: tuple[int, int],
        stride: tuple[int, int],
        margins: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = list(kernel_size), list(stride)
        self.margins = margins

    def forward(self, x: Tensor) -> Tensor:
        margins, size = self.margins, [x.shape[2], x.shape[3]]
        if margins is None:
            margins = same_margins(size, self.kernel_size, self.stride, [1, 1])
        means = F.avg_pool2d(F.pad(x, margins), self.kernel_size, self.stride)
        return means / inner_shares(x, size, self.kernel_size, self.stride, margins)


@torch.fx.wrap
def source_positions(x: Tensor, before: int, after: int, grid: str) -> Tensor:
    """Where each new cell lies among the old. In float32, which decides the ties."""
    cells = torch.arange(after, device=x.device).float()
    one = cells.new_ones([1])
    if grid == "corners":
        return cells * (one * (before - 1) / (one * (after - 1)).clamp(min=1))
    step = one * before / (one * after)
    if grid == "origin":
        return cells * step
    if grid == "middles":
        return (cells + 0.5) * step
    centres = (cells + 0.5) * step - 0.5
    return centres * (one * (after - 1)).clamp(max=1) if grid == "torch" else centres


@torch.fx.wrap
def neighbours(
    x: Tensor, before: int, after: int, grid: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The cells on both sides of each position, and the second one's share."""
    positions = source_positions(x, before, after, grid)
    low, high = positions.floor(), positions.ceil()
    first, second = low.long().clamp(0, before - 1), high.long().clamp(0, before - 1)
    return first, second, (positions - low).to(x.dtype)


@torch.fx.wrap
def nearest_cells(x: Tensor, before: int, after: int, grid: str) -> Tensor:
    positions = source_positions(x, before, after, grid)
    low = positions.floor()
    cells = low.long() + (positions - low >= 0.5).long() * int(grid == "corners")
    return cells.clamp(0, before - 1)


@torch.fx.wrap
def resize_axis(
    x: Tensor, axis: int, size: int, times: int, parts: int, grid: str, linear: bool
) -> Tensor:
    before = x.shape[axis]
    after = size + before * times // parts
    if not linear:
        return x.index_select(axis, nearest_cells(x, before, after, grid))
    first, second, share = neighbours(x, before, after, grid)
    low, high = x.index_select(axis, first), x.index_select(axis, second)
    return low + (high - low) * share.reshape([-1] + [1] * (3 - axis))


class Resize(nn.Module):
    """Resizes `axis` and the next. A side becomes `size + side * times // parts`.

    `grid` is what lines up: "origin", "corners" or "centres". "middles" picks the cell
    under each centre, and "torch" is "centres" but that a lone cell is the first.
    """

    def __init__(
        self,
        axis: int,
        size: tuple[int, ...],
        times: tuple[int, ...],
        parts: tuple[int, ...],
        grid: str,
        linear: bool,
    ) -> None:
        super().__init__()
        self.axis, self.grid, self.linear = axis, grid, linear
        self.size, self.times, self.parts = list(size), list(times), list(parts)

    def forward(self, x: Tensor) -> Tensor:
        for i in [1, 0]:
            size, times, parts = self.size[i], self.times[i], self.parts[i]
            x = resize_axis(
                x, self.axis + i, size, times, parts, self.grid, self.linear
            )
        return x


@torch.fx.wrap
def blocks_to_batch(x: Tensor, block_shape: list[int]) -> Tensor:
    for i in range(len(block_shape) - 1, -1, -1):
        x = x.unflatten(i + 1, [-1, block_shape[i]]).movedim(i + 2, 0).flatten(0, 1)
    return x


@torch.fx.wrap
def batch_to_blocks(x: Tensor, block_shape: list[int]) -> Tensor:
    for i, block in enumerate(block_shape):
        x = x.unflatten(0, [block, -1]).movedim(0, i + 2).flatten(i + 1, i + 2)
    return x


class SpaceToBatch(nn.Module):
    """Makes an item of each position within a block, on the axes from 1 on."""

    def __init__(self, block_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.block_shape = list(block_shape)

    def forward(self, x: Tensor) -> Tensor:
        return blocks_to_batch(x, self.block_shape)


class BatchToSpace(nn.Module):
    """The inverse of SpaceToBatch."""

    def __init__(self, block_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.block_shape = list(block_shape)

    def forward(self, x: Tensor) -> Tensor:
        return batch_to_blocks(x, self.block_shape)


class RandomChannelScale(nn.Module):
    """In training, multiplies each channel of each item by a factor drawn evenly."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def forward(self, x: Tensor) -> Tensor:
        return scale_by_chance(x, self.low, self.high, self.training)


@torch.fx.wrap
def scale_by_chance(x: Tensor, low: float, high: float, training: bool) -> Tensor:
    if not training:
        return x
    return x * (low + (high - low) * torch.rand_like(x[:, :, :1, :1]))


class Multiply(nn.Module):
    """Multiplies by a learned tensor, which broadcasts from the last axis."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


@torch.fx.wrap
def adjust_priors(
    priors: Tensor, insets: list[float], clip: bool, yx_order: bool
) -> Tensor:
    """Shrinks each of a cell's boxes on all sides, and may put y before x."""
    corners = priors[0, 0].reshape(-1, len(insets), 2, 2)
    moves = [[[inset], [-inset]] for inset in insets]
    corners = corners + torch.tensor(moves, dtype=priors.dtype, device=priors.device)
    corners = corners.clamp(0, 1) if clip else corners
    corners = corners.flip(3) if yx_order else corners
    return torch.stack([corners.flatten(), priors[0, 1]])[None]


class AdjustPriors(nn.Module):
    """Turns SSD's default boxes into those of TensorFlow's detectors."""

    def __init__(self, insets: list[float], clip: bool, yx_order: bool) -> None:
        super().__init__()
        self.insets, self.clip, self.yx_order = insets, clip, yx_order

    def forward(self, priors: Tensor) -> Tensor:
        return adjust_priors(priors, self.insets, self.clip, self.yx_order)
