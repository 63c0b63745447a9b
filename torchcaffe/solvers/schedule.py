"""Caffe's seven learning-rate policies."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import DefinitionError, did_you_mean, quoted

POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid")


class LRPolicy(LRScheduler):
    """Scales each group's initial rate. Call `step()` after each of the optimizer's steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_policy: str,
        *,
        gamma: float = 0.0,
        power: float = 0.0,
        stepsize: int = 0,
        stepvalue: Sequence[int] = (),
        max_iter: int = 0,
    ) -> None:
        if lr_policy not in POLICIES:
            raise DefinitionError(
                f"lr_policy is {lr_policy!r}{did_you_mean(lr_policy, POLICIES)}, but must be one "
                f"of {quoted(POLICIES)}"
            )
        if gamma < 0 and lr_policy not in ("fixed", "poly"):
            raise DefinitionError(f"the {lr_policy} policy needs a gamma of 0 or more")
        if stepsize < 1 and lr_policy in ("step", "sigmoid"):
            raise DefinitionError(f"the {lr_policy} policy needs a stepsize above 0")
        if max_iter < 1 and lr_policy == "poly":
            raise DefinitionError("the poly policy needs a max_iter above 0")
        self.lr_policy, self.gamma, self.power = lr_policy, gamma, power
        self.stepsize, self.stepvalue, self.max_iter = stepsize, list(stepvalue), max_iter
        self.current_step = 0  # as of the last update, which is what a solver state holds
        super().__init__(optimizer)

    @property
    def coming_step(self) -> int:
        """The power of gamma in the next update. Multistep moves on by at most one at a time."""
        if self.lr_policy == "step":
            return self.last_epoch // self.stepsize
        due = self.stepvalue[self.current_step :][:1] if self.lr_policy == "multistep" else []
        return self.current_step + any(self.last_epoch >= value for value in due)

    def factor(self) -> float:
        """The next update's rate over the base rate. The bases are float32, as in Caffe."""
        gamma, iteration = np.float32(self.gamma), np.float32(self.last_epoch)
        one = np.float32(1)
        with np.errstate(all="ignore"):
            if self.lr_policy == "sigmoid":
                return float(1 / (1 + np.exp(-gamma * (iteration - np.float32(self.stepsize)))))
            base, exponent = {
                "fixed": (one, 1),
                "step": (gamma, self.coming_step),
                "multistep": (gamma, self.coming_step),
                "exp": (gamma, self.last_epoch),
                "inv": (one + gamma * iteration, -self.power),
                "poly": (one - iteration / np.float32(self.max_iter), self.power),
            }[self.lr_policy]
            return float(np.float64(base) ** np.float64(exponent))

    def get_lr(self) -> list[float | Tensor]:
        factor = self.factor()
        return [base * factor for base in self.base_lrs]

    def step(self, epoch: int | None = None) -> None:
        if self.last_epoch >= 0:
            self.current_step = self.coming_step
        super().step(epoch)

    def move_to(self, iteration: int, current_step: int) -> None:
        """Go on from a solver state, or with new `base_lrs`."""
        self.last_epoch, self.current_step = iteration, current_step
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
