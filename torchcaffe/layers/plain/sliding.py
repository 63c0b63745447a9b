"""What a convolution needs where torch's own does not reach."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.fx.wrap
def padded_to(x: Tensor, size: list[int]) -> Tensor:
    margins: list[int] = []
    for back in range(1, len(size) + 1):
        short = size[-back] - x.shape[-back]
        margins += [
            0,
            (short + abs(short)) // 2,
        ]  # at least 0, with no branch on a size
    return F.pad(x, margins)


class PadTo(nn.Module):
    """Appends zeros up to `size`, since Caffe lets a kernel overshoot a small input."""

    def __init__(self, size: tuple[int, ...]) -> None:
        super().__init__()
        self.size = list(size)

    def forward(self, x: Tensor) -> Tensor:
        return padded_to(x, self.size)


class OverLeadingAxes(nn.Module):
    """Runs a module for which the first `axes` axes together are the batch."""

    def __init__(self, module: nn.Module, axes: int) -> None:
        super().__init__()
        self.module, self.axes = module, axes

    def forward(self, x: Tensor) -> Tensor:
        y = self.module(x.unsqueeze(0).flatten(0, self.axes))
        return y.reshape(x.shape[: self.axes] + y.shape[1:])


class Patches(nn.Module):
    """Stacks the patches that a convolution reads along the channel axis."""

    def __init__(
        self,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: tuple[int, ...],
        dilation: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = list(kernel_size), list(stride)
        self.padding, self.dilation = list(padding), list(dilation)
        self.margins = [size for size in reversed(padding) for _ in range(2)]
        axes = len(kernel_size)
        self.order = [0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes)]

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, self.margins)
        for axis, size in enumerate(self.kernel_size):
            step = self.dilation[axis]
            x = x.unfold(2 + axis, step * (size - 1) + 1, self.stride[axis])
            x = x[..., ::step]
        return x.permute(self.order).flatten(1, 1 + len(self.kernel_size))


class ConvNd(nn.Module):
    """A convolution over any number of axes, as a product with its patches."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        patches: Patches,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.patches, self.groups = patches, groups
        self.taps = in_channels // groups * math.prod(patches.kernel_size)
        self.weight = nn.Parameter(torch.zeros(out_channels, self.taps, 1))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x)
        rows = x.reshape(x.shape[0], x.shape[1], -1)
        y = F.conv1d(rows, self.weight, self.bias, groups=self.groups)
        return y.reshape(y.shape[:2] + x.shape[2:])
