"""The table of aten operators that have a Caffe form."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .draft import Blob, Inexpressible

# Takes the Draft, then every argument of the operator's schema, in order. An argument is a Blob
# if it depends on the input, and otherwise its value.
_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(*operators: str) -> Callable[[_Rule], _Rule]:
    """Register for operators such as "conv2d", or for one overload, such as "max.dim"."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def require_constant(*values: Blob | Tensor | None) -> None:
    if any(isinstance(value, Blob) for value in values):
        raise Inexpressible("its weights depend on the input")
