"""Learned factors and offsets."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Scale(nn.Module):
    """Multiplies by a weight, whose axes lie before the input's `trailing` last."""

    def __init__(
        self, shape: tuple[int, ...], trailing: int = 0, bias: bool = False
    ) -> None:
        super().__init__()
        self.shape, self.trailing = shape, trailing
        self.spread = [*shape] + [1] * trailing or [1]
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.weight.reshape(self.spread)
        bias = self.bias
        return x if bias is None else x + bias.reshape(self.spread)


class Bias(nn.Module):
    """Adds a bias, whose axes lie before the input's `trailing` last."""

    def __init__(self, shape: tuple[int, ...], trailing: int = 0) -> None:
        super().__init__()
        self.shape, self.trailing = shape, trailing
        self.spread = [*shape] + [1] * trailing or [1]
        self.bias = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias.reshape(self.spread)


class TransposedLinear(nn.Module):
    """A Linear whose weight is (in, out), so that it can be tied to another's."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.zeros(in_features, out_features))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.t(), self.bias)
