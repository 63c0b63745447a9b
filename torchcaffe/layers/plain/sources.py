"""Modules that take no input."""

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
    """Gives `value`, plus normal noise of size `std` and uniform noise up to `span`."""

    constant: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        value: float = 0.0,
        std: float = 0.0,
        span: float = 0.0,
    ) -> None:
        super().__init__()
        self.shape, self.value, self.std, self.span = shape, value, std, span
        self.register_buffer("constant", torch.full(shape, value), persistent=False)

    def forward(self) -> Tensor:
        x = self.constant.clone()
        if self.std != 0:
            x = x + torch.randn_like(x) * self.std
        if self.span != 0:
            x = x + torch.rand_like(x) * self.span
        return x
