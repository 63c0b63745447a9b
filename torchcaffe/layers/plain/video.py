"""Pooling over clips. Margins are in the order of `F.pad`: the last axis first."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def overhang_factor(
    y: Tensor, size: list[int], kernel: list[int], stride: list[int], margins: list[int]
) -> Tensor:
    """Corrects means over the kernel: padding counts in Caffe's, overhang does not."""
    factor = torch.ones([], dtype=y.dtype, device=y.device)
    for axis in range(len(kernel)):
        starts = torch.arange(y.shape[2 + axis], device=y.device) * stride[axis]
        end = size[axis] + 2 * margins[-2 - 2 * axis]
        extents = (end - starts).clamp(max=kernel[axis]).to(y.dtype)
        factor = factor.unsqueeze(-1) * (kernel[axis] / extents)
    return factor


@torch.fx.wrap
def clip_means(
    x: Tensor, kernel: list[int], stride: list[int], margins: list[int]
) -> Tensor:
    if len(kernel) == 2:
        y = F.avg_pool2d(F.pad(x, margins), kernel, stride)
    else:
        y = F.avg_pool3d(F.pad(x, margins), kernel, stride)
    return y * overhang_factor(y, list(x.shape[2:]), kernel, stride, margins)


class ClipAvgPool(nn.Module):
    """Average pooling over two or three axes, with Caffe's windows and divisor."""

    def __init__(
        self,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        margins: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = list(kernel_size), list(stride)
        self.margins = list(margins)

    def forward(self, x: Tensor) -> Tensor:
        return clip_means(x, self.kernel_size, self.stride, self.margins)
