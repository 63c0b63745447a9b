"""What a layer's `as_torch` returns. docs/extending.md explains it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

# A module, or a function of tensors that is written out as an expression.
Part = nn.Module | Callable[..., Any]


class ForEach:
    """Runs one form on each bottom, with the same weights."""

    def __init__(self, form: "Form") -> None:
        self.form = form


class Branches:
    """Gives all the bottoms to each of several forms, which make one top each."""

    def __init__(self, *forms: "Form") -> None:
        self.forms = forms


# In a list, the first takes the bottoms, and each of the others what the one before it gave.
Form = Part | ForEach | Branches | Sequence["Form"]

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


def pair(sizes: Sequence[int]) -> Any:
    """One number where all are equal, as people write it."""
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def with_trailing_axes(x: Tensor, count: int) -> Tensor:
    return x[(..., *[None] * count)] if count > 0 else x
