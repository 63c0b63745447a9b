"""The losses of a run. They stay on their device until someone asks for a number."""

from collections import deque

import torch
from torch import Tensor


class Losses:
    def __init__(self, window: int, device: torch.device) -> None:
        self._recent: deque[Tensor] = deque(maxlen=window)
        self._none = torch.iinfo(torch.int64).max
        self._first_bad = torch.full((), self._none, device=device)

    def restart(self) -> None:
        self._recent.clear()

    def add(self, loss: Tensor, iteration: int) -> None:
        self._recent.append(loss)
        marked = self._first_bad.clamp(max=iteration)
        self._first_bad = torch.where(loss.isfinite(), self._first_bad, marked)

    @property
    def smoothed(self) -> Tensor | None:
        """The mean over the last `average_loss` iterations."""
        return torch.stack(tuple(self._recent)).mean() if self._recent else None

    def first_not_finite(self) -> int | None:
        iteration = int(self._first_bad)
        return None if iteration == self._none else iteration
