"""What layers and the module need in order to be compiled and exported."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    # Run, not traced: torch 2.11 traces this call as True under torch.compile too.
    return torch.compiler.is_exporting()


def at_least(size: int, floor: int) -> int:
    """`max` that keeps a symbolic size symbolic, instead of fixing the outcome in the graph."""
    return max(size, floor) if isinstance(size, int) else torch.sym_max(size, floor)
