"""Rewrites for inference: each is a function from a Program to a Program.

They touch only the steps that have a unit, and know of a layer only what it says of itself.
"""

import torch
from torch import Tensor

from ..program import Program
from .affine import fold_affine
from .bounds import trust_bounded_steps
from .compiled import compile_between_products
from .constants import remember_constants
from .copies import drop_copies
from .products import fuse_products


def rewritten(program: Program, like: Tensor, narrow: torch.dtype | None, compile: bool) -> Program:
    """`like` has the net's type and device. Products compute in `narrow`, if that is given."""
    # Elsewhere, to measure a value would wait for the device; and float16 has no room to spare.
    gauges = like.is_cpu and torch.float16 not in (like.dtype, narrow)
    program = drop_copies(program)
    program = fuse_products(program, narrow, gauges)
    program = fold_affine(program, like)
    program = remember_constants(program)
    program = compile_between_products(program, narrow) if compile else program
    return trust_bounded_steps(program) if gauges else program
