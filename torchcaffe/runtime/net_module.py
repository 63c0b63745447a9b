"""A Program as an nn.Module, which is called with its inputs by position or by blob name."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.allocator import SizeWatch
from ..core.blob import to_tensor
from ..core.precision import is_autocasting
from ..core.shapes import Shape
from ..errors import UsageError, quoted
from ..kernels.modes import is_undisturbed
from .conditions import PLAIN, Conditions, conditions_for
from .loop import Runner, Trail
from .program import Program
from .signature import with_signature


class NetModule(nn.Module):
    """It returns its one output as a tensor, or several as a dict by blob name."""

    def __init__(
        self,
        program: Program,
        shapes: Mapping[str, Shape],
        outputs: Sequence[str],
        source: str,
        net: object,
    ) -> None:
        """Modules for which `net` is equal have one class."""
        super().__init__()
        self.input_names, self.input_shapes = list(shapes), dict(shapes)
        self.output_names, self._source = list(outputs), source
        self._runner, self._sizes = Runner(program), SizeWatch()
        self.__class__ = with_signature(type(self), self.input_names, (net, *outputs))

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return copy_module(self, memo)

    def _run(self, given: list[Any], extra: Sequence[Any], named: dict[str, Any]) -> Any:
        # Inputs like those of the last plain call need no checks.
        if not (extra or named) and is_undisturbed() and (trail := self._runner.trail_for(given)):
            outputs = self._compute(given, PLAIN, trail)
        else:
            inputs = self._bind(given, extra, named)
            outputs = self._compute(inputs, conditions_for(inputs))
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self.output_names, outputs, strict=True))

    def _compute(
        self, inputs: Sequence[Tensor], conditions: Conditions, trail: Trail | None = None
    ) -> list[Tensor]:
        return self._runner.run(self._modules, inputs, conditions, trail)

    def _reference(self) -> Tensor | None:
        """A tensor with the type and the device that inputs must have."""
        return next(self.parameters(), None)

    def _bind(self, given: list[Any], extra: Sequence[Any], named: dict[str, Any]) -> list[Tensor]:
        """The inputs in order, checked."""
        names, reference = self.input_names, self._reference()
        missing = [name for name, value in zip(names, given, strict=True) if value is None]
        if extra or sorted(named) != sorted(missing):
            absent = quoted([name for name in missing if name not in named])
            surplus = len(extra) + len([name for name in named if name not in missing])
            raise UsageError(
                f"{self._source}: the inputs are {quoted(names)}; the call lacks {absent}, and "
                f"has {surplus} other argument(s)"
            )
        inputs = [
            _as_input(name, named.get(name, value), reference)
            for name, value in zip(names, given, strict=True)
        ]
        if not torch.compiler.is_compiling():
            self._sizes.note([x.shape for x in inputs if x.is_cpu])
        return inputs

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._runner.forget()
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"inputs={self.input_shapes}, outputs={self.output_names}"


# These would be attributes, but that a module's public names belong to its layers.


def program_of(model: NetModule) -> Program:
    return model._runner.program  # noqa: SLF001


def set_program(model: NetModule, program: Program) -> None:
    model._runner = Runner(program)  # noqa: SLF001


def source_of(model: NetModule) -> str:
    """The name of its prototxt, for messages."""
    return model._source  # noqa: SLF001


def copy_module(module: nn.Module, memo: dict[int, object]) -> Any:
    """`deepcopy` member by member, for a module that pickles in another way."""
    twin = memo[id(module)] = object.__new__(type(module))
    vars(twin).update(copy.deepcopy(nn.Module.__getstate__(module), memo))
    return twin


def _as_input(name: str, value: Any, reference: Tensor | None) -> Tensor:
    wide = reference is not None and reference.dtype == torch.float64
    exact_dtype = torch.float64 if wide else torch.float32
    if isinstance(value, np.ndarray):
        value = to_tensor(value, exact_dtype)
        value = value if reference is None else value.to(reference)
    if not isinstance(value, Tensor):
        raise UsageError(f"input {name!r} must be a tensor, not {type(value).__name__}")
    if not value.is_floating_point():
        value = value.to(exact_dtype)  # Caffe keeps labels and indices as floats too
    elif reference is not None and not _goes_with(value, reference):
        raise UsageError(
            f"input {name!r} is {value.dtype}, but the model is {reference.dtype}; "
            "convert one of them with .to()"
        )
    if reference is not None and value.device != reference.device:
        raise UsageError(
            f"input {name!r} is on {value.device}, but the model is on {reference.device}; "
            "move one of them with .to()"
        )
    return value


def _goes_with(value: Tensor, parameter: Tensor) -> bool:
    if value.dtype == parameter.dtype:
        return True
    if torch.float64 in (value.dtype, parameter.dtype):
        return False
    may_be_labels = value.dim() < 3 and value.dtype == torch.float32  # which half would round
    return may_be_labels or is_autocasting(value.device)
