"""What torch is doing around a call. It is asked once for a net, not once for each layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import is_autocasting
from ..kernels import modes, onednn


class Conditions(NamedTuple):
    recording: bool = False  # autograd wants Caffe's backward
    transforming: bool = False  # under torch.func, or in forward mode
    tracing: bool = False
    exporting: bool = False
    tuned: bool = True  # layers may choose kernels
    hooked: bool = False  # every module must be called, for hooks on all of them or for a tracer
    autocasting: bool = False
    narrow: torch.dtype | None = None  # the type of products, in mixed precision

    @property
    def is_eager(self) -> bool:
        """Whether each operator runs as it is called, on ordinary tensors."""
        return not (self.tracing or self.transforming)


PLAIN = Conditions()  # nothing is recorded, watched or cast


def conditions_for(inputs: Sequence[Tensor]) -> Conditions:
    if modes.is_undisturbed():
        return PLAIN
    transforming, casting = modes.is_transforming(), _autocast(inputs)
    if modes.is_tracing() and not transforming:
        exporting = modes.is_exporting()
        recording = torch.is_grad_enabled() and not exporting
        return Conditions(recording, False, True, exporting, False, True, *casting)
    # Only the CPU's kernels use operators that an observer would not know.
    on_cpu = not len(inputs) or inputs[0].is_cpu
    tuned = not transforming and not (on_cpu and (modes.is_observed() or not onednn.is_enabled()))
    recording, hooked = torch.is_grad_enabled() or transforming, modes.has_global_hooks()
    return Conditions(recording, transforming, False, False, tuned, hooked, *casting)


def _autocast(inputs: Sequence[Tensor]) -> tuple[bool, torch.dtype | None]:
    device = inputs[0].device if len(inputs) else torch.device("cpu")
    return (
        (True, torch.get_autocast_dtype(device.type)) if is_autocasting(device) else (False, None)
    )
