"""Normalisation that learns nothing."""

import torch.nn.functional as F
from torch import Tensor, nn


class WithinChannelNorm(nn.Module):
    """Local response normalisation over a square of each channel."""

    def __init__(self, size: int, alpha: float = 1.0, beta: float = 0.75) -> None:
        super().__init__()
        self.size, self.alpha, self.beta = size, alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        mean = F.avg_pool2d(x * x, self.size, 1, self.size // 2)
        return x * (1 + self.alpha * mean).pow(-self.beta)


class MeanVarianceNorm(nn.Module):
    """(x - mean) / (std + eps), for each channel of an item or for the whole item."""

    def __init__(
        self, across_channels: bool = False, variance: bool = True, eps: float = 1e-9
    ) -> None:
        super().__init__()
        self.across_channels, self.variance, self.eps = across_channels, variance, eps
        self.axes = [1, 2, 3] if across_channels else [2, 3]

    def forward(self, x: Tensor) -> Tensor:
        x = x - x.mean(self.axes, keepdim=True)
        if self.variance:
            x = x / (x.square().mean(self.axes, keepdim=True).sqrt() + self.eps)
        return x
