"""Caffe's six update rules. torch.optim's SGD, Nesterov and Adam give other results."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import DefinitionError, UsageError
from ..kernels import foreach

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]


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
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        if any(math.isnan(group["lr"]) for group in self.param_groups):
            raise UsageError("the learning rate is NaN; the poly policy ends at max_iter")
        members = [_with_gradients(group["params"]) for group in self.param_groups]
        grads = [[p.grad for p in params if p.grad is not None] for params in members]
        self._clip([grad for some in grads for grad in some])
        for group, params, g in zip(self.param_groups, members, grads, strict=True):
            group["iteration"] += 1
            if not params:
                continue
            if group["iter_size"] != 1:
                foreach.mul_(g, 1 / group["iter_size"])
            if group["weight_decay"]:
                l1 = group["regularization_type"] == "L1"
                pull = foreach.sign(params) if l1 else params
                foreach.add_(g, pull, alpha=group["weight_decay"])
            self._to_update(group, g, *map(list, zip(*map(self.history, params), strict=True)))
            foreach.sub_(params, g)
        return loss

    def _clip(self, grads: list[Tensor]) -> None:
        limit = self.param_groups[0]["clip_gradients"]
        if limit >= 0 and grads:
            self.gradient_norm = norm = torch.nn.utils.get_total_norm(grads)
            foreach.mul_(grads, torch.where(norm > limit, limit / norm, 1))

    def _to_update(self, group: Group, g: list[Tensor], /, *history: Any, **unused: Any) -> None:
        """Turn the gradients into the updates, in place."""
        raise NotImplementedError


class SGD(CaffeOptimizer):
    """The rate is inside the history, so a change of rate takes effect gradually."""

    def __init__(self, params: Params, lr: float, momentum: float = 0.0, **common: Any) -> None:
        super().__init__(params, lr, {"momentum": momentum}, **common)

    def _to_update(self, group: Group, g: list[Tensor], h: list[Tensor]) -> None:
        foreach.mul_(h, group["momentum"])
        foreach.add_(h, g, alpha=group["lr"])
        foreach.copy_(g, h)


class Nesterov(SGD):
    """`(1 + m) * new history - m * old history`, which is `lr * g + m * new history`."""

    def _to_update(self, group: Group, g: list[Tensor], h: list[Tensor]) -> None:
        foreach.mul_(g, group["lr"])
        foreach.mul_(h, group["momentum"])
        foreach.add_(h, g)
        foreach.add_(g, h, alpha=group["momentum"])


class AdaGrad(CaffeOptimizer):
    def __init__(self, params: Params, lr: float, delta: float = 1e-8, **common: Any) -> None:
        super().__init__(params, lr, {"delta": delta}, **common)

    def _to_update(self, group: Group, g: list[Tensor], h: list[Tensor]) -> None:
        foreach.addcmul_(h, g, g)
        _normalise(g, h, group["delta"], group["lr"])


class RMSProp(CaffeOptimizer):
    def __init__(
        self, params: Params, lr: float, rms_decay: float = 0.99, delta: float = 1e-8, **common: Any
    ) -> None:
        if not 0 <= rms_decay < 1:
            raise DefinitionError("rms_decay must be at least 0 and below 1")
        super().__init__(params, lr, {"rms_decay": rms_decay, "delta": delta}, **common)

    def _to_update(self, group: Group, g: list[Tensor], h: list[Tensor]) -> None:
        _average_squares(h, g, group["rms_decay"])
        _normalise(g, h, group["delta"], group["lr"])


class AdaDelta(CaffeOptimizer):
    """`momentum` is the decay of both averages."""

    history_names = ("history", "history2")

    def __init__(
        self, params: Params, lr: float, momentum: float = 0.0, delta: float = 1e-8, **common: Any
    ) -> None:
        super().__init__(params, lr, {"momentum": momentum, "delta": delta}, **common)

    def _to_update(self, group: Group, g: list[Tensor], h: list[Tensor], h2: list[Tensor]) -> None:
        _average_squares(h, g, group["momentum"])
        ratio = foreach.add(h2, group["delta"])
        foreach.div_(ratio, foreach.add(h, group["delta"]))
        foreach.sqrt_(ratio)
        foreach.mul_(g, ratio)
        _average_squares(h2, g, group["momentum"])
        foreach.mul_(g, group["lr"])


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

    def _to_update(self, group: Group, g: list[Tensor], h: list[Tensor], h2: list[Tensor]) -> None:
        beta1, beta2, t = group["momentum"], group["momentum2"], group["iteration"]
        foreach.mul_(h, beta1)
        foreach.add_(h, g, alpha=1 - beta1)
        _average_squares(h2, g, beta2)
        foreach.copy_(g, h)
        _normalise(g, h2, group["delta"], group["lr"] * math.sqrt(1 - beta2**t) / (1 - beta1**t))


OPTIMIZERS: dict[str, tuple[type[CaffeOptimizer], tuple[str, ...]]] = {
    "SGD": (SGD, ("momentum",)),
    "Nesterov": (Nesterov, ("momentum",)),
    "AdaGrad": (AdaGrad, ("delta",)),
    "RMSProp": (RMSProp, ("rms_decay", "delta")),
    "AdaDelta": (AdaDelta, ("momentum", "delta")),
    "Adam": (Adam, ("momentum", "momentum2", "delta")),
}


def _with_gradients(params: list[Tensor]) -> list[Tensor]:
    for param in params:
        if param.grad is None and param.requires_grad:
            param.grad = torch.zeros_like(param)
    return [param for param in params if param.grad is not None]


def _average_squares(history: list[Tensor], values: list[Tensor], decay: float) -> None:
    foreach.mul_(history, decay)
    foreach.addcmul_(history, values, values, 1 - decay)


def _normalise(values: list[Tensor], squares: list[Tensor], delta: float, rate: float) -> None:
    """`values = rate * values / (sqrt(squares) + delta)`."""
    roots = foreach.sqrt(squares)
    foreach.add_(roots, delta)
    foreach.div_(values, roots)
    foreach.mul_(values, rate)
