"""Runs the products in a narrower type, along with the layers that only move or compare values."""

import torch

from ..errors import UsageError
from .product import Product
from .program import Program

_TAKE_ANY_TYPE = {"Concat", "Crop", "Eltwise", "Flatten", "Permute", "Pooling", "ReLU", "Reshape"}


def lower_precision(program: Program, dtype: torch.dtype | None) -> None:
    if dtype in (None, program.like.dtype):
        return
    if dtype not in (torch.bfloat16, torch.float16):
        raise UsageError(f"dtype must be torch.bfloat16 or torch.float16, not {dtype!r}")
    for op in program.ops:
        if isinstance(op.kernel, Product):
            op.kernel.to(dtype)
    for kernel in program.unchanged():
        # Pooling's second top holds positions, which a narrow type would round.
        layer = kernel.layer
        if layer is None or layer.type not in _TAKE_ANY_TYPE or getattr(layer, "_has_mask", False):
            kernel.input_dtype = program.like.dtype
