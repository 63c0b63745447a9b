"""Caffe's six update rules. torch.optim's SGD, Nesterov and Adam give other results."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import DefinitionError, UsageError
from ..kernels import foreach, fused_update
from .batch import Batch, Group

Params = Iterable[Tensor] | Iterable[Group]

# Groups that agree on these are updated together.
_SHARED = "iteration iter_size regularization_type momentum momentum2 rms_decay delta".split()  # noqa: SIM905


class CaffeOptimizer(torch.optim.Optimizer):
    """Clips the gradients by their joint norm, divides them by `iter_size`, adds decay, and
    subtracts the rule's update. As in Caffe, that update is left in each `.grad`.

    A parameter that requires a gradient and got none counts as having zeros.
    """

    history_names: ClassVar[tuple[str, ...]] = ("history",)

    def __init__(self, params: Params, lr: float, rule: Group, **common: Any) -> None:
        defaults = {"weight_decay": 0.0, "regularization_type": "L2", "clip_gradients": -1.0}
        defaults["iter_size"] = 1
        if strangers := sorted(common.keys() - defaults.keys()):
            raise TypeError(f"{type(self).__name__} has no setting {strangers[0]!r}")
        defaults |= {"lr": lr, "iteration": 0, **rule, **common}
        super().__init__(params, defaults)
        self.gradient_norm: Tensor | None = None  # before the last clipping

    def add_param_group(self, param_group: Group) -> None:
        settings = self.defaults | param_group
        if settings["weight_decay"] and settings["regularization_type"] not in ("L1", "L2"):
            raise DefinitionError('regularization_type must be "L1" or "L2"')
        if settings["iter_size"] < 1:
            raise DefinitionError("iter_size must be 1 or more")
        super().add_param_group(param_group)

    def history(self, param: Tensor) -> list[Tensor]:
        """What the rule remembers of a parameter, in the order of a solver state."""
        state = self.state[param]
        if not state:
            with torch.inference_mode(False):  # or it could not be updated outside that mode
                state.update({name: torch.zeros_like(param) for name in self.history_names})
        return [state[name] for name in self.history_names]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, skip: Tensor | None = None) -> Any:
        """Update the parameters. If `skip`, a float32 scalar on their device, is 1, they and
        their history stay as they are, whatever the gradients hold.
        """
        loss = None if closure is None else torch.enable_grad()(closure)()
        if any(math.isnan(group["lr"]) for group in self.param_groups):
            raise UsageError("the learning rate is NaN; the poly policy ends at max_iter")
        members = [_with_gradients(group["params"]) for group in self.param_groups]
        divisor = self._clipping([grad for _, grads in members for grad in grads])
        batches: dict[tuple[object, ...], Batch] = {}
        for group, (params, grads) in zip(self.param_groups, members, strict=True):
            group["iteration"] += 1
            if params:
                key = tuple(map(group.get, _SHARED))
                batches.setdefault(key, Batch(group, divisor, skip)).add(group, params, grads)
        for batch in batches.values():
            self._update(batch, *map(list, zip(*map(self.history, batch.weights), strict=True)))
        return loss

    def _clipping(self, grads: list[Tensor]) -> Tensor | None:
        """What to divide the gradients by."""
        limit = self.param_groups[0]["clip_gradients"]
        if limit < 0 or not grads:
            return None
        norms = torch.stack([norm.to(grads[0].device) for norm in foreach.norm(grads)])
        self.gradient_norm = norm = torch.linalg.vector_norm(norms)
        return torch.where(norm > limit, norm / limit, 1)

    def _update(self, batch: Batch, *history: list[Tensor]) -> None:
        batch.regularize()
        self._to_update(batch, *history)
        batch.clear_if_skipped()
        foreach.sub_(batch.weights, batch.grads)

    def _to_update(self, batch: Batch, /, *history: Any, **unused: Any) -> None:
        """Turn the gradients into the updates, in place."""
        raise NotImplementedError


class SGD(CaffeOptimizer):
    """The rate is inside the history, so a change of rate takes effect gradually."""

    _has_kernel = True

    def __init__(self, params: Params, lr: float, momentum: float = 0.0, **common: Any) -> None:
        super().__init__(params, lr, {"momentum": momentum}, **common)

    def _update(self, batch: Batch, *history: list[Tensor]) -> None:
        settings, (h,) = batch.settings, history
        fits = (
            self._has_kernel
            and settings["momentum"] > 0
            and settings["regularization_type"] == "L2"
        )
        scalars = [] if batch.divisor is None else [batch.divisor]
        if not (fits and fused_update.takes_sgd([*batch.weights, *batch.grads, *h, *scalars])):
            return super()._update(batch, h)
        for group, members in batch.groups:
            fused_update.sgd_(
                batch.weights[members],
                batch.grads[members],
                h[members],
                rate=float(group["lr"]) / settings["iter_size"],
                momentum=settings["momentum"],
                decay=group["weight_decay"] * settings["iter_size"],
                divisor=batch.divisor,
                skip=batch.skip,
            )
        foreach.copy_(batch.grads, h)
        return batch.clear_if_skipped()

    def _to_update(self, batch: Batch, h: list[Tensor]) -> None:
        _add_to_momentum(batch, h)
        foreach.copy_(batch.grads, h)


class Nesterov(SGD):
    """`(1 + m) * new history - m * old history`, which is `lr * g + m * new history`."""

    _has_kernel = False

    def _to_update(self, batch: Batch, h: list[Tensor]) -> None:
        _add_to_momentum(batch, h)
        foreach.add_(batch.grads, h, alpha=batch.settings["momentum"])


class AdaGrad(CaffeOptimizer):
    """Divides by the root of the sum of all squared gradients so far, plus `delta`."""

    def __init__(self, params: Params, lr: float, delta: float = 1e-8, **common: Any) -> None:
        super().__init__(params, lr, {"delta": delta}, **common)

    def _to_update(self, batch: Batch, h: list[Tensor]) -> None:
        foreach.addcmul_(h, batch.grads, batch.grads)
        batch.normalise(h)


class RMSProp(CaffeOptimizer):
    """Divides by the root of a moving average of the squared gradients, plus `delta`."""

    def __init__(
        self, params: Params, lr: float, rms_decay: float = 0.99, delta: float = 1e-8, **common: Any
    ) -> None:
        if not 0 <= rms_decay < 1:
            raise DefinitionError("rms_decay must be at least 0 and below 1")
        super().__init__(params, lr, {"rms_decay": rms_decay, "delta": delta}, **common)

    def _to_update(self, batch: Batch, h: list[Tensor]) -> None:
        batch.average_squares(h, batch.settings["rms_decay"])
        batch.normalise(h)


class AdaDelta(CaffeOptimizer):
    """`momentum` is the decay of both averages."""

    history_names = ("history", "history2")

    def __init__(
        self, params: Params, lr: float, momentum: float = 0.0, delta: float = 1e-8, **common: Any
    ) -> None:
        super().__init__(params, lr, {"momentum": momentum, "delta": delta}, **common)

    def _to_update(self, batch: Batch, h: list[Tensor], h2: list[Tensor]) -> None:
        decay, delta = batch.settings["momentum"], batch.settings["delta"]
        batch.average_squares(h, decay)
        ratio = foreach.add(h2, delta)
        foreach.div_(ratio, foreach.add(h, delta))
        foreach.sqrt_(ratio)
        foreach.mul_(batch.grads, ratio)
        batch.average_squares(h2, decay)
        foreach.mul_(batch.grads, batch.rates)


class Adam(CaffeOptimizer):
    """`delta` is added before the bias correction. `momentum` is beta 1, and 0 by default."""

    history_names = ("history", "history2")

    def __init__(
        self,
        params: Params,
        lr: float,
        momentum: float = 0.0,
        momentum2: float = 0.999,
        delta: float = 1e-8,
        **common: Any,
    ) -> None:
        if not (-1 < momentum < 1 and 0 <= momentum2 <= 1):
            raise DefinitionError("Adam's momentum and momentum2 must be from 0 to below 1")
        rule = {"momentum": momentum, "momentum2": momentum2, "delta": delta}
        super().__init__(params, lr, rule, **common)

    def _to_update(self, batch: Batch, h: list[Tensor], h2: list[Tensor]) -> None:
        beta1, beta2, t = (batch.settings[name] for name in ("momentum", "momentum2", "iteration"))
        batch.fade(h, beta1)
        foreach.add_(h, batch.grads, alpha=1 - beta1)
        batch.average_squares(h2, beta2)
        foreach.copy_(batch.grads, h)
        batch.normalise(h2, math.sqrt(1 - beta2**t) / (1 - beta1**t))


OPTIMIZERS: dict[str, tuple[type[CaffeOptimizer], tuple[str, ...]]] = {
    "SGD": (SGD, ("momentum",)),
    "Nesterov": (Nesterov, ("momentum",)),
    "AdaGrad": (AdaGrad, ("delta",)),
    "RMSProp": (RMSProp, ("rms_decay", "delta")),
    "AdaDelta": (AdaDelta, ("momentum", "delta")),
    "Adam": (Adam, ("momentum", "momentum2", "delta")),
}


def _with_gradients(params: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Those that take part, and their gradients."""
    members, grads = [], []
    for param in params:
        if (grad := param.grad) is None and param.requires_grad:
            param.grad = grad = torch.zeros_like(param)
        if grad is not None:
            members.append(param)
            grads.append(grad)
    return members, grads


def _add_to_momentum(batch: Batch, history: list[Tensor]) -> None:
    """This leaves the gradients times their rates."""
    foreach.mul_(batch.grads, batch.rates)
    batch.fade(history, batch.settings["momentum"])
    foreach.add_(history, batch.grads)
