"""Runs a model's BatchNorm and the Scale after it as one autograd Function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CaffeError
from ..kernels import batch_norm
from ..kernels.batch_norm import Trace
from ..kernels.modes import is_plain
from ..layers.base import Normaliser
from ..layers.normalising import Tally, fits, normalise
from .unit import Unit, is_unwatched


def run_natively(
    norm: Unit, x: Tensor, follower: object, tally: Tally, recording: bool
) -> tuple[Tensor, bool] | None:
    """The top, and whether it is already that of the follower; or None, to run as any layer does.

    `follower` is the module that alone reads the BatchNorm's top, if there is one.
    """
    how = norm.acting_layer().as_normaliser(norm.mode())
    if how is None or (how.uses_stored and not recording):
        return None
    sums = _tensors(norm)
    if not (all(map(is_plain, (x, *sums))) and fits(how, x, sums)):
        return None
    if any(total.requires_grad for total in sums):
        return None
    params = _scale_and_bias(follower, sums[0])
    scale, bias = (*params, None, None)[:2]
    return BatchNorm.apply(x, scale, bias, how, sums, tally), bool(params)


def _scale_and_bias(follower: object, like: Tensor) -> list[Tensor]:
    """Its parameters, if it is a Scale that the call can take in."""
    if not (is_unwatched(follower) and follower.layer.scales_channels()):
        return []
    params = _tensors(follower)
    if all(is_plain(p) and (p.shape, p.device) == (like.shape, like.device) for p in params):
        return [p.to(like.dtype) for p in params]
    return []


def _tensors(unit: Unit) -> list[Tensor]:
    try:
        return unit.tensors()
    except CaffeError as error:
        raise unit.named(error) from None


class BatchNorm(torch.autograd.Function):
    """Its name is what a `grad_fn` and a profiler show."""

    @staticmethod
    def forward(
        tape: Any,
        x: Tensor,
        scale: Tensor | None,
        bias: Tensor | None,
        how: Normaliser,
        sums: Sequence[Tensor],
        tally: Tally,
    ) -> Tensor:
        y, trace = normalise(how, x, sums, scale, bias, tally)
        *tensors, tape.back_end, tape.eps = trace
        tape.save_for_backward(scale, *tensors)
        return y.detach()  # autograd would forbid a ReLU in place on a view

    @staticmethod
    def backward(tape: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        scale, *tensors = tape.saved_tensors
        trace = Trace._make((*tensors, tape.back_end, tape.eps))
        return (*batch_norm.gradients(g, trace, scale, tape.needs_input_grad[:3]), None, None, None)
