"""Pooling whose windows are not torch's. Margins are left, right, top and bottom."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.fx.wrap
def window_means(
    x: Tensor, kernel: list[int], stride: list[int], margins: list[int]
) -> Tensor:
    """The divisor counts padding as wide as the first margin, but no overhang."""
    left, top = margins[0], margins[2]
    sums = F.avg_pool2d(F.pad(x, margins), kernel, stride, divisor_override=1)
    rows = torch.arange(sums.shape[2], device=x.device) * stride[0]
    columns = torch.arange(sums.shape[3], device=x.device) * stride[1]
    heights = (x.shape[2] + 2 * top - rows).clamp(max=kernel[0])
    widths = (x.shape[3] + 2 * left - columns).clamp(max=kernel[1])
    return sums / (heights[:, None] * widths).to(x.dtype)


class AvgPool(nn.Module):
    """Average pooling with wide padding, or with windows that skip values."""

    def __init__(
        self,
        kernel_size: tuple[int, int],
        stride: tuple[int, int],
        margins: tuple[int, int, int, int],
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = list(kernel_size), list(stride)
        self.margins = list(margins)

    def forward(self, x: Tensor) -> Tensor:
        return window_means(x, self.kernel_size, self.stride, self.margins)


class MaxPoolWithMask(nn.Module):
    """Gives the maxima, and as floats their positions in the plane; -1 for none."""

    def __init__(
        self,
        kernel_size: tuple[int, int],
        stride: tuple[int, int],
        margins: tuple[int, int, int, int],
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = list(kernel_size), list(stride)
        self.margins = list(margins)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        lowest = -3.4028234663852886e38
        padded = F.pad(x, self.margins, value=lowest)
        y, index = F.max_pool2d_with_indices(padded, self.kernel_size, self.stride)
        row = index // padded.shape[3] - self.margins[2]
        mask = row * x.shape[3] + index % padded.shape[3] - self.margins[0]
        return y, mask.masked_fill(y == lowest, -1).to(y.dtype)


@torch.fx.wrap
def pool_by_chance(
    x: Tensor, kernel: list[int], stride: list[int], margins: list[int], training: bool
) -> Tensor:
    rows = F.pad(x, margins).unfold(2, kernel[0], stride[0])
    values = rows.unfold(3, kernel[1], stride[1]).flatten(4)
    total = values.sum(4, keepdim=True)
    if training:
        reached = values.cumsum(4) >= torch.rand_like(total) * total
        return values.gather(4, reached.int().argmax(4, keepdim=True)).squeeze(4)
    total = torch.where(total > 0, total, torch.inf)
    return (values.square() / total).sum(4)


class StochasticPool(nn.Module):
    """Draws a value in proportion to its size; in eval mode, gives the expectation."""

    def __init__(
        self,
        kernel_size: tuple[int, int],
        stride: tuple[int, int],
        margins: tuple[int, int, int, int],
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = list(kernel_size), list(stride)
        self.margins = list(margins)

    def forward(self, x: Tensor) -> Tensor:
        return pool_by_chance(
            x, self.kernel_size, self.stride, self.margins, self.training
        )


@torch.fx.wrap
def pool_into_bins(x: Tensor, bins: int, method: str, training: bool) -> Tensor:
    height, width = x.shape[2], x.shape[3]
    kernel = [(height + bins - 1) // bins, (width + bins - 1) // bins]
    top = (kernel[0] * bins - height + 1) // 2
    left = (kernel[1] * bins - width + 1) // 2
    margins = [left, kernel[1] - 1, top, kernel[0] - 1]
    if method == "MAX":
        return F.max_pool2d(F.pad(x, margins, value=-torch.inf), kernel)
    if method == "AVE":
        return window_means(x, kernel, kernel, margins)
    return pool_by_chance(x, kernel, kernel, margins, training)


class PyramidPool(nn.Module):
    """Ordinary, not adaptive, pooling into 1, 2x2, 4x4, ... bins, which it joins."""

    def __init__(self, levels: int, method: str = "MAX") -> None:
        super().__init__()
        self.levels, self.method = levels, method

    def forward(self, x: Tensor) -> Tensor:
        if self.levels == 1:
            return pool_into_bins(x, 1, self.method, self.training)
        levels = [
            pool_into_bins(x, 1 << level, self.method, self.training).flatten(1)
            for level in range(self.levels)
        ]
        return torch.cat(levels, 1)
