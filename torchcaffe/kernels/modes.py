"""What torch is doing with the code that runs. Most of these questions have no public form."""

import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., object])

# Torch 2.11 traces torch.compiler.is_exporting() as True under torch.compile too.
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_PLAIN_TYPES = (Tensor, nn.Parameter)


def is_exporting() -> bool:
    exporting = torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting()
    return exporting or torch.jit.is_tracing()


def is_tracing() -> bool:
    """For a compiler or for an export."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_transforming() -> bool:
    """Under torch.func, or in forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """By a FLOP counter, a profiler or the like, which know only the usual operators."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._autograd._profiler_enabled()


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def is_plain(x: Tensor) -> bool:
    """No subclass, and none of the batches that `is_grads_batched` makes."""
    return type(x) in _PLAIN_TYPES and not torch._C._functorch.is_legacy_batchedtensor(x)


def can_read(x: Tensor) -> bool:
    """Whether code may look at its values: nothing waits for them, or records what happens."""
    return not is_tracing() and x.is_cpu and is_plain(x) and not is_transforming()


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether any kernel may serve, also one that has no gradient."""
    return can_read(x) and not (torch.is_grad_enabled() or is_observed())


def is_on_gpu(x: Tensor) -> bool:
    """On CUDA, or on the meta device, which stands for that where kernels are counted."""
    return x.is_cuda or x.is_meta


def is_eager_on_gpu(x: Tensor) -> bool:
    """Whether any of the usual operators may serve there, also one that has no gradient."""
    is_recorded = is_tracing() or is_transforming() or torch.is_grad_enabled()
    return not is_recorded and is_on_gpu(x) and is_plain(x)


def is_batching() -> bool:
    """Under torch.func.vmap."""
    return bool(_transforms(torch._C._functorch.TransformType.Vmap))


def forward_mode_depth() -> int:
    """How many of torch.func's forward-mode transforms are nested."""
    return _transforms(torch._C._functorch.TransformType.Jvp)


def _transforms(kind: object) -> int:
    return sum(level.key() == kind for level in torch._C._functorch.get_interpreter_stack() or ())


def runs_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that its import takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def assert_in_graph(condition: Tensor, text: str) -> None:
    """Make an exported program raise where it does not hold."""
    torch._assert_async(condition, text)


def uncompiled(function: _Function) -> _Function:
    """The function, out of torch.compile's reach. Unlike `disable`, this never imports that."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def is_undisturbed() -> bool:
    """Whether nothing records, traces, transforms, watches or casts. Each call of a net asks."""
    core, hooks = torch._C, nn.modules.module
    return not (
        torch.compiler.is_compiling()
        or core.is_grad_enabled()
        or core._is_tracing()
        or core._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or core._len_torch_dispatch_stack()
        or core._autograd._profiler_enabled()
        or core._is_any_autocast_enabled()
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or not core._get_mkldnn_enabled()
    )


# Operators skip autograd's bookkeeping in it. Unlike those of inference mode, results are ordinary.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
