"""Quicker kernels for eager code on the CPU. Each use of these has a plain path beside it.

The operators in `torch.ops.mkldnn` are private and have no gradients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .tracing import is_eager_on_cpu

# Below this many multiply-adds, setting a oneDNN kernel up takes longer than the work.
LEAST_WORK = 2**20
_OPERATORS = (
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_linear_pointwise",
    "_reorder_convolution_weight",
    "_reorder_linear_weight",
)
ops = torch.ops.mkldnn
_DTYPES: tuple[torch.dtype, ...] = ()
if torch.backends.mkldnn.is_available() and all(hasattr(ops, name) for name in _OPERATORS):
    _DTYPES = (torch.float32, torch.bfloat16)[: 1 + ops._is_mkldnn_bf16_supported()]


def has_kernels_for(weight: Tensor) -> bool:
    enabled = torch.compiler.is_compiling() or torch._C._get_mkldnn_enabled()
    return enabled and weight.is_cpu and weight.dtype in _DTYPES


def serves(x: Tensor, weight: Tensor) -> bool:
    return (
        is_eager_on_cpu(x)
        and x.dtype == weight.dtype
        and has_kernels_for(weight)
        and not torch.is_autocast_enabled("cpu")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, outside autograd. On AMD processors, MKL's product is half as fast as this."""
    if serves(x, weight) and x.numel() * weight.shape[0] >= LEAST_WORK:
        return ops._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
