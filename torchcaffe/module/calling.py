"""How a net is called: with its inputs by position or by blob name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..allocator import SizeWatch
from ..blob import to_tensor
from ..errors import UsageError, quoted
from ..layers.tracing import in_row_order, is_eager_on_cpu
from ..shapes import Shape
from .signature import with_signature


class NamedInputs(nn.Module):
    """It returns its one output as a tensor, or several as a dict by blob name.

    A subclass has `_run(given, extra, named)`, which `forward` calls.
    """

    def __init__(self, shapes: Mapping[str, Shape], outputs: Sequence[str], source: str) -> None:
        super().__init__()
        self.input_names, self.input_shapes = list(shapes), dict(shapes)
        self.output_names, self._source = list(outputs), source
        self._sizes = SizeWatch()
        self.__class__ = with_signature(type(self), self.input_names)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__base__, self.input_names), self.__getstate__()

    def _bind(
        self,
        given: list[Any],
        extra: Sequence[Any],
        named: dict[str, Any],
        reference: Tensor | None,
    ) -> list[Tensor]:
        """The inputs in order, checked against the type and device of `reference`."""
        names = self.input_names
        missing = [name for name, value in zip(names, given, strict=True) if value is None]
        if extra or sorted(named) != sorted(missing):
            absent = quoted([name for name in missing if name not in named])
            surplus = len(extra) + len([name for name in named if name not in missing])
            raise UsageError(
                f"{self._source}: the inputs are {quoted(names)}; the call lacks {absent}, and "
                f"has {surplus} other argument(s)"
            )
        inputs = [
            self._as_input(name, named.get(name, value), reference)
            for name, value in zip(names, given, strict=True)
        ]
        if all(map(is_eager_on_cpu, inputs)) and not torch.compiler.is_compiling():
            self._sizes.note([x.shape for x in inputs])
        return inputs

    def _as_input(self, name: str, value: Any, reference: Tensor | None) -> Tensor:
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

    def _results(self, outputs: Sequence[Tensor]) -> Tensor | dict[str, Tensor]:
        outputs = in_row_order(outputs)
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self.output_names, outputs, strict=True))

    def extra_repr(self) -> str:
        return f"inputs={self.input_shapes}, outputs={self.output_names}"


def _goes_with(value: Tensor, parameter: Tensor) -> bool:
    if value.dtype == parameter.dtype:
        return True
    if torch.float64 in (value.dtype, parameter.dtype):
        return False
    may_be_labels = value.dim() < 3 and value.dtype == torch.float32  # which half would round
    return may_be_labels or torch.is_autocast_enabled(value.device.type)


def _blank(base: type, input_names: Sequence[str]) -> Any:
    """What pickle and deepcopy fill."""
    return object.__new__(with_signature(base, input_names))
