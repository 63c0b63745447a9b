"""Keeps float16's gradients within its range, without the host's help."""

import torch
from torch import Tensor

from ..kernels import fused_update

_FIRST, _LEAST = 2.0**12, 2.0**-16
_CALM_ITERATIONS = 1000


class LossScale:
    """Halves at each overflow, whose update is skipped, and doubles after a while without one."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.factor = torch.full((), _FIRST, dtype=torch.float32, device=device)
            self._calm = torch.zeros((), dtype=torch.int32, device=device)
            self._skipped = torch.zeros_like(self.factor)

    def __str__(self) -> str:
        return f"Loss scale = {self.factor:g}, after {self._skipped:.0f} skipped updates"

    def remove_from(self, gradients: list[Tensor]) -> Tensor:
        """Return 1 if any of them overflowed, and otherwise 0."""
        overflow = torch.zeros_like(self.factor)
        if gradients:
            fused_update.unscale_(gradients, overflow, self.factor.reciprocal())
        fused_update.update_scale_(self.factor, self._calm, overflow, 2.0, 0.5, _CALM_ITERATIONS)
        self.factor.clamp_(min=_LEAST)
        self._skipped += overflow
        return overflow

    def is_exhausted(self) -> bool:
        """Whether no scale has helped. This waits for the device."""
        return float(self.factor) == _LEAST
