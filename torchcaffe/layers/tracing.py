"""What layers and the module need in order to be compiled and exported."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# Torch 2.11 traces torch.compiler.is_exporting() as True under torch.compile too.
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    exporting = torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting()
    return exporting or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether a layer may look at values and sizes to choose a kernel: nothing waits or records."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


def in_row_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For users' code. Only eager convolutions on the CPU bring in another layout."""
    return [x.contiguous() if is_eager_on_cpu(x) else x for x in tensors]


def at_least(size: int, floor: int) -> int:
    """`max` that keeps a symbolic size symbolic, instead of fixing the outcome in the graph."""
    return max(size, floor) if isinstance(size, int) else torch.sym_max(size, floor)
