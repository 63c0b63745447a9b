"""Modules that take no input."""

from typing import Any

import torch
from torch import Tensor, nn


class Learned(nn.Module):
    """Gives its weight."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self) -> Tensor:
        return self.weight.clone()


class Filled(nn.Module):
    """Gives a number or rows of them, plus normal noise and noise up to `span`."""

    constant: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        value: Any = 0.0,
        std: float = 0.0,
        span: float = 0.0,
    ) -> None:
        super().__init__()
        self.shape, self.value, self.std, self.span = shape, value, std, span
        constant = torch.tensor(value, dtype=torch.float32).expand(shape).clone()
        self.register_buffer("constant", constant, persistent=False)

    def forward(self) -> Tensor:
        x = self.constant.clone()
        if self.std != 0:
            x = x + torch.randn_like(x) * self.std
        if self.span != 0:
            x = x + torch.rand_like(x) * self.span
        return x
