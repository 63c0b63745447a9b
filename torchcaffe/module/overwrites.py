"""Gives the module Caffe's numbers where an in-place layer changes what other layers see.

The module never writes into a tensor. These two Functions stand for the effects of doing so.
"""

from typing import Any

import torch
from torch import Tensor

from ..layers.tracing import is_exporting


def overwrite(old: Tensor, new: Tensor) -> Tensor:
    """A blob after a write through another view of its memory: new values, but its own diff."""
    values = new.detach().reshape(old.shape)
    if torch.is_grad_enabled() and old.requires_grad and not is_exporting():
        return _Overwrite.apply(old, values)
    return values


def deliver(outputs: list[Tensor], probes: list[Tensor], finals: list[Tensor]) -> list[Tensor]:
    """The outputs, tied to the probes so that backward hands each its blob's final value."""
    tied = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not tied:
        return outputs
    values = [final.detach().reshape(p.shape) for p, final in zip(probes, finals, strict=True)]
    results = _Deliver.apply(
        len(tied), *[outputs[i].view_as(outputs[i]) for i in tied], *probes, *values
    )
    outputs = list(outputs)
    for index, result in zip(tied, results, strict=True):
        outputs[index] = result
    return outputs


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(tape: Any, old: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(tape: Any, g: Tensor) -> tuple[Tensor, None]:
        return g, None


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(tape: Any, output_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        probe_count = (len(tensors) - output_count) // 2
        tape.save_for_backward(*tensors[-probe_count:])
        if not torch.compiler.is_compiling():
            tape.set_materialize_grads(False)
        return tuple(output.clone() for output in tensors[:output_count])

    @staticmethod
    def backward(tape: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        finals = tape.saved_tensors
        return (None, *grads, *finals, *[None] * len(finals))
