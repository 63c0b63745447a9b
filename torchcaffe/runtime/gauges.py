"""Measures values, so that kernels which would hide a NaN run only where none can arise."""

import torch
from torch import Tensor

SMALL = 1e10  # what a measured value is known not to pass
SAFE = 1e30  # sums of such values stay well below float32's largest


def is_small(x: Tensor) -> bool:
    """The norm is at least the size of its largest value, and NaN if it holds one."""
    return torch.linalg.vector_norm(x).item() <= SMALL
