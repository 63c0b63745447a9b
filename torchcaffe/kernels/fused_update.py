"""Torch's own kernels for a whole update, and for scaling a loss. They have no public form."""

from functools import cache

import torch
from torch import Tensor

unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
update_scale_ = torch._amp_update_scale_


def takes_sgd(tensors: list[Tensor]) -> bool:
    """Whether `sgd_` serves for them. It walks through memory, and heeds no strides."""
    device = tensors[0].device
    return all(
        type(x) in (Tensor, torch.nn.Parameter)
        and x.dtype is torch.float32
        and x.device == device
        and x.is_contiguous()
        for x in tensors
    ) and _is_exact_on(device)


def sgd_(
    weights: list[Tensor],
    grads: list[Tensor],
    history: list[Tensor],
    *,
    rate: float,
    momentum: float,
    decay: float,
    divisor: Tensor | None = None,
    skip: Tensor | None = None,
) -> None:
    """`history = momentum * history + rate * (grads / divisor + decay * weights)`, and
    `weights -= history`, unless `skip` is 1. `momentum` must be above 0.
    """
    # Caffe's rate is inside the history, where torch has 1 - dampening.
    torch._fused_sgd_(
        weights,
        grads,
        history,
        weight_decay=decay,
        momentum=momentum,
        lr=1.0,
        dampening=1 - rate,
        nesterov=False,
        maximize=False,
        is_first_step=False,
        grad_scale=divisor,
        found_inf=skip,
    )
    torch.autograd.graph.increment_version(weights)  # the kernel does not


@cache
def _is_exact_on(device: torch.device) -> bool:
    """A kernel that rounds the dampening to float32 would lose a small rate."""
    if device.type not in ("cpu", "cuda"):
        return False
    weight, grad, history = (torch.full((1,), x, dtype=torch.float32).to(device) for x in (1, 3, 0))
    sgd_([weight], [grad], [history], rate=1e-9, momentum=0.5, decay=2.0)
    return abs(float(history) / 5e-9 - 1) < 1e-6
