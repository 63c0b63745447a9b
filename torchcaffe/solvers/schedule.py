"""Caffe's seven learning-rate policies, and four of its forks'."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import DefinitionError, UsageError, did_you_mean, quoted
from ..formats.solver_state import Plateau

POLICIES = (
    *("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid"),
    *("plateau", "multifixed", "stepdecr", "smoothstep"),
)


class LRPolicy(LRScheduler):
    """Scales each group's initial rate. Call `step()` after each of the optimizer's steps.

    The plateau policy also needs `observe(loss)` before each. The multifixed policy gives whole
    rates, which only a group's `lr_mult` scales.
    """

    min_lr: float | None = None  # the least rate, before `lr_mult`
    # The lowest loss and the last event: as the host last saw them, and on the loss's device.
    _plateau: tuple[float, int]
    _observed: tuple[Tensor, Tensor] | None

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
        plateau_winsize: Sequence[int] = (),
        stagelr: Sequence[float] = (),
        stageiter: Sequence[int] = (),
        min_lr: float | None = None,
    ) -> None:
        if lr_policy not in POLICIES:
            raise DefinitionError(
                f"lr_policy is {lr_policy!r}{did_you_mean(lr_policy, POLICIES)}, but must be one "
                f"of {quoted(POLICIES)}"
            )
        if gamma < 0 and lr_policy not in ("fixed", "poly", "multifixed"):
            raise DefinitionError(f"the {lr_policy} policy needs a gamma of 0 or more")
        if stepsize < 1 and lr_policy in ("step", "sigmoid", "stepdecr", "smoothstep"):
            raise DefinitionError(f"the {lr_policy} policy needs a stepsize above 0")
        if lr_policy == "multifixed" and not 0 < len(stagelr) == len(stageiter):
            raise DefinitionError("the multifixed policy needs a stagelr for each stageiter")
        self.lr_policy, self.gamma, self.power = lr_policy, gamma, power
        self.stepsize, self.stepvalue, self.max_iter = stepsize, list(stepvalue), max_iter
        self.stagelr, self.stageiter = list(stagelr), list(stageiter)
        self.min_lr = min_lr
        self.current_step = 0  # as of the last update, which is what a solver state holds
        self.plateau_winsize = list(plateau_winsize)
        self.plateau = Plateau()
        super().__init__(optimizer)

    @property
    def coming_step(self) -> int:
        """The power of gamma in the next update. Multistep moves on by at most one at a time."""
        if self.lr_policy in ("step", "stepdecr"):
            return self.last_epoch // self.stepsize
        due = self.stepvalue[self.current_step :][:1] if self.lr_policy == "multistep" else []
        return self.current_step + any(self.last_epoch >= value for value in due)

    def factor(self) -> float:
        """The next update's rate over the base rate. The bases are float32, as in Caffe."""
        if self.lr_policy in ("fixed", "multifixed"):
            return 1.0
        gamma, iteration = np.float32(self.gamma), np.float32(self.last_epoch)
        one = np.float32(1)
        with np.errstate(all="ignore"):
            match self.lr_policy:
                case "sigmoid":
                    return float(1 / (1 + np.exp(-gamma * (iteration - np.float32(self.stepsize)))))
                case "stepdecr":
                    return float(one - gamma * np.float32(self.coming_step))
                case "smoothstep":
                    base, exponent = gamma, float(iteration / np.float32(self.stepsize))
                case "exp":
                    base, exponent = gamma, float(self.last_epoch)
                case "inv":
                    base, exponent = one + gamma * iteration, -self.power
                case "poly" if self.max_iter < 1:  # a solver that only scores; it cannot update
                    return float("nan")
                case "poly":
                    base, exponent = one - iteration / np.float32(self.max_iter), self.power
                case _:
                    base, exponent = gamma, self.coming_step
            return float(np.float64(base) ** np.float64(exponent))

    def rate(self, base_lr: float) -> float:
        """The next update's rate, before `lr_mult`."""
        if self.lr_policy != "multifixed":
            return self._floored(base_lr * self.factor(), 1)
        stages = zip(self.stagelr, self.stageiter, strict=True)
        return next((rate for rate, last in stages if self.last_epoch <= last), self.stagelr[-1])

    def get_lr(self) -> list[float | Tensor]:
        """Each group's rate in the next update."""
        if self.lr_policy == "multifixed":
            return [self.rate(0) * group.get("lr_mult", 1) for group in self.optimizer.param_groups]
        factor = self.factor()
        return [
            self._floored(float(base) * factor, group.get("lr_mult", 1))
            for base, group in zip(self.base_lrs, self.optimizer.param_groups, strict=True)
        ]

    def _floored(self, rate: float, lr_mult: float) -> float:
        return rate if self.min_lr is None else max(rate, self.min_lr * lr_mult)

    def step(self, epoch: int | None = None) -> None:
        """Move on to the next update's rate."""
        if self.last_epoch >= 0:
            if self.lr_policy == "plateau" and self._observed is None:
                raise UsageError(
                    "the plateau policy follows the loss; call the scheduler's observe(loss) "
                    "before each of the optimizer's steps"
                )
            self.current_step = self.coming_step
        super().step(epoch)

    def move_to(self, iteration: int, current_step: int) -> None:
        """Go on from a solver state, or with new `base_lrs`."""
        self.last_epoch, self.current_step = iteration, current_step
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def observe(self, loss: Tensor | float) -> None:
        """Give the plateau policy the next update's loss, averaged as Caffe logs it.

        The rate drops once a window has passed without a new lowest loss. The host waits for a
        device only when that could be so.
        """
        if self.lr_policy != "plateau":
            return
        loss, now = torch.as_tensor(loss).detach(), self.last_epoch
        lowest, event = self._observed or [
            torch.full((), value, dtype=dtype, device=loss.device)
            for value, dtype in zip(self._plateau, (torch.float32, torch.int64), strict=True)
        ]
        lower = loss < lowest
        self._observed = torch.where(lower, loss, lowest), torch.where(lower, now, event)
        for window in self.plateau_winsize[self.current_step :][:1]:
            # The event that the host last saw can only be too early.
            if now >= self._plateau[1] + window and now >= self.plateau.iter_last_event + window:
                self._plateau = (self._plateau[0], now)
                self._observed = (self._observed[0], torch.full_like(event, now))
                self.move_to(now, self.current_step + 1)

    @property
    def plateau(self) -> Plateau:
        """The plateau policy's part of a solver state. To read it waits for the device."""
        if self._observed is not None:
            self._plateau = (float(self._observed[0]), int(self._observed[1]))
        return Plateau(*self._plateau)

    @plateau.setter
    def plateau(self, state: Plateau) -> None:
        self._plateau = (state.minimum_loss, state.iter_last_event)  # plain, for `state_dict`
        self._observed = None
