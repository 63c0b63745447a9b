"""What a layer's `as_torch` returns. docs/extending.md explains it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

# A module, or a function of tensors that is written out as an expression.
Part = nn.Module | Callable[..., Any]
# The first part takes the bottoms, and each of the others what the one before it gave.
Form = Part | Sequence[Part]

_Module = TypeVar("_Module", bound=nn.Module)


def holding(module: _Module, **tensors: Tensor | None) -> _Module:
    """Gives a module, which may be made on the meta device, copies of those tensors."""
    for name, tensor in tensors.items():
        if tensor is not None:
            blank = getattr(module, name)
            values = tensor.detach().reshape(blank.shape).contiguous().clone()
            is_learned = isinstance(blank, nn.Parameter)
            setattr(
                module, name, nn.Parameter(values, tensor.requires_grad) if is_learned else values
            )
    return module


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Its parameters, then its statistics."""
    return [*module.parameters(), *(x for x in module.buffers() if x.is_floating_point())]
