"""The losses of a run. They stay on their device until someone asks for a number."""

from collections import deque

import torch
from torch import Tensor

_MOST_UNCHECKED = 256


class Losses:
    def __init__(self, window: int, device: torch.device) -> None:
        self._recent: deque[Tensor] = deque(maxlen=window)
        self._unchecked: list[Tensor] = []  # of consecutive iterations, up to `_iteration`
        self._iteration = 0
        self._none = torch.iinfo(torch.int64).max
        self._first_bad = torch.full((), self._none, device=device)

    def restart(self) -> None:
        self._recent.clear()

    def add(self, loss: Tensor, iteration: int) -> None:
        if iteration != self._iteration + 1 or len(self._unchecked) == _MOST_UNCHECKED:
            self._check()
        self._recent.append(loss)
        self._unchecked.append(loss)
        self._iteration = iteration

    def _check(self) -> None:
        """Many at once, so that a step launches no kernel for it."""
        if self._unchecked:
            losses, end = torch.stack(self._unchecked), self._iteration + 1
            iterations = torch.arange(end - len(losses), end, device=losses.device)
            first = iterations.masked_fill(losses.isfinite(), self._none).min()
            self._first_bad = torch.minimum(self._first_bad, first)
            self._unchecked.clear()

    @property
    def smoothed(self) -> Tensor | None:
        """The mean over the last `average_loss` iterations."""
        return torch.stack(tuple(self._recent)).mean() if self._recent else None

    def first_not_finite(self) -> int | None:
        self._check()
        iteration = int(self._first_bad)
        return None if iteration == self._none else iteration
