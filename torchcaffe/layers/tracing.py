"""What layers and the module need in order to be compiled and exported."""

import torch


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


# Torch 2.11 traces the first call as True under torch.compile too, so have it run instead. This is
# torch.compiler.assume_constant_result, without the second that importing the compiler takes.
vars(is_exporting)["_dynamo_marked_constant"] = True


def at_least(size: int, floor: int) -> int:
    """`max` that keeps a symbolic size symbolic, instead of fixing the outcome in the graph."""
    return max(size, floor) if isinstance(size, int) else torch.sym_max(size, floor)
