"""Modules for face recognition."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def unit_rows(rows: Tensor, eps: float) -> Tensor:
    """Divides each row by the root of its sum of squares and `eps`."""
    return rows * (rows.square().sum(1, keepdim=True) + eps).rsqrt()


class UnitLinear(nn.Module):
    """A Linear that scales each row of its weight to a length of 1."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.randn(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, unit_rows(self.weight, 1e-6), self.bias)


class RandomLeak(nn.Module):
    """A leaky ReLU. In training it divides by draws from `lower` to `upper`."""

    def __init__(self, lower: float, upper: float, slope: float) -> None:
        super().__init__()
        self.lower, self.upper, self.slope = lower, upper, slope

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.leaky_relu(x, self.slope)
        draws = self.lower + (self.upper - self.lower) * torch.rand_like(x)
        return torch.where(x > 0, x, x / draws)


class AdditiveMargin(nn.Module):
    """In training, adds `margin` to each label's score if the sum is above 0."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        if not self.training:
            return scores.clone()
        rows, labels = scores.flatten(1), labels.reshape(-1, 1).long()
        own = rows.gather(1, labels)
        own = torch.where(own > -self.margin, own + self.margin, own)
        return rows.scatter(1, labels, own).reshape_as(scores)
