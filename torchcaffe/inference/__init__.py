"""`optimize`: rewrites that hold only where no gradient is wanted and no weight changes."""

import copy

import torch

from ..errors import UsageError
from ..module import CaffeModule
from .compiled import CompiledModule
from .copies import drop_copies
from .fold import fold_affine
from .fuse import fuse_products
from .model import OptimizedModule
from .pooling import trust_maxima
from .precision import lower_precision
from .priors import remember_priors
from .program import Program

__all__ = ["OptimizedModule", "optimize"]


def optimize(
    model: CaffeModule, *, compile: bool = False, dtype: torch.dtype | None = None
) -> OptimizedModule:
    """A faster copy of a loaded model, for inference. It computes as in eval mode.

    `compile` also runs it through torch.compile, once for each input size. `dtype=torch.bfloat16`
    runs convolutions and inner products in that type.
    """
    if not isinstance(model, CaffeModule):
        raise UsageError(f"optimize takes what torchcaffe.load gives, not {type(model).__name__}")
    program = rewritten(model, dtype)
    memo: dict[int, object] = {}
    for kernel in program.unchanged():
        kernel.module = copy.deepcopy(kernel.module, memo).eval().requires_grad_(False)
    return (CompiledModule if compile else OptimizedModule)(model, program)


@torch.no_grad()
def rewritten(model: CaffeModule, dtype: torch.dtype | None = None) -> Program:
    """The layers that no rewrite takes are still the model's own."""
    program = Program.of(model)
    drop_copies(program)
    fold_affine(program)
    fuse_products(program)
    trust_maxima(program)
    remember_priors(program)
    lower_precision(program, dtype)
    return program
