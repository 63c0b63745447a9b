"""Parameters that one chain of kernels updates, however many layers and multipliers they have."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..kernels import foreach

Group = dict[str, Any]


class Batch:
    """Groups that differ only in rate and decay. `settings` gives the rest.

    `divisor` clips the gradients. Where `skip` is 1 nothing changes, and the host need not know.
    """

    def __init__(self, settings: Group, divisor: Tensor | None, skip: Tensor | None) -> None:
        self.settings, self.divisor, self.skip = settings, divisor, skip
        self.weights: list[Tensor] = []
        self.grads: list[Tensor] = []
        self.rates: list[float] = []
        self.groups: list[tuple[Group, slice]] = []

    def add(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        self.groups.append((group, slice(len(self.weights), len(self.weights) + len(weights))))
        self.weights += weights
        self.grads += grads
        self.rates += [float(group["lr"])] * len(weights)

    def regularize(self) -> None:
        """Clip the gradients, divide them by `iter_size`, and add decay."""
        if self.divisor is not None:
            foreach.div_(self.grads, self.divisor)
        if self.settings["iter_size"] != 1:
            foreach.mul_(self.grads, 1 / self.settings["iter_size"])
        decaying: dict[float, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for group, members in self.groups:
            if decay := group["weight_decay"]:
                decaying[decay][0].extend(self.weights[members])
                decaying[decay][1].extend(self.grads[members])
        for decay, (weights, grads) in decaying.items():
            l1 = self.settings["regularization_type"] == "L1"
            foreach.add_(grads, foreach.sign(weights) if l1 else weights, alpha=decay)
        if self.skip is not None:  # a product would keep the NaNs
            flat = torch.cat([grad.flatten() for grad in self.grads])
            parts = flat.masked_fill_(self.skip.bool(), 0).split([g.numel() for g in self.grads])
            foreach.copy_(self.grads, list(map(Tensor.view_as, parts, self.grads)))

    def fade(self, history: list[Tensor], factor: float) -> None:
        if self.skip is None:
            foreach.mul_(history, factor)
        else:
            foreach.mul_(history, torch.where(self.skip.bool(), 1.0, factor))

    def average_squares(self, history: list[Tensor], decay: float) -> None:
        """Add the gradients' squares to their moving average."""
        self.fade(history, decay)
        foreach.addcmul_(history, self.grads, self.grads, 1 - decay)

    def normalise(self, squares: list[Tensor], correction: float = 1.0) -> None:
        """`grads *= correction * rates / (sqrt(squares) + delta)`."""
        roots = foreach.sqrt(squares)
        foreach.add_(roots, self.settings["delta"])
        foreach.div_(self.grads, roots)
        foreach.mul_(self.grads, [rate * correction for rate in self.rates])

    def clear_if_skipped(self) -> None:
        if self.skip is not None:
            foreach.mul_(self.grads, 1 - self.skip)
