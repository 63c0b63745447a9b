"""Runs a program through torch.compile, with its weights as constants."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..devices import exact
from ..errors import UsageError
from ..layers import Source
from ..layers.registry import is_built_in
from ..module import CaffeModule
from .kernels import Kernel, Unchanged
from .model import OptimizedModule
from .program import Program

_MOST_SIZES = 8  # each takes seconds to compile. Further ones run as without `compile`

_Results = tuple[dict[int, Tensor], list[Tensor]]  # the values, and the sums from `_follow`


class CompiledModule(OptimizedModule):
    """Compiles the steps up to the first that runs users' code, reads values or keeps state."""

    def __init__(self, source: CaffeModule, program: Program) -> None:
        super().__init__(source, program)
        self._head = list(takewhile(lambda step: _is_traceable(step.kernel), self._steps))
        self._compiled: dict[object, Callable[..., _Results]] = {}

    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        key, on_cpu = tuple((x.shape, x.dtype) for x in inputs), self._like.is_cpu
        is_new = key not in self._compiled
        too_many = is_new and len(self._compiled) >= _MOST_SIZES
        if too_many or not self._head or (on_cpu and not self._starts_finite(inputs)):
            return super()._compute(inputs)
        # Compiled code insists on the strides that it was made for, those of axes of 1 included.
        inputs = [x.detach().flatten().view(x.shape).contiguous() for x in inputs]
        with exact(self._like.device):
            found, sums = (
                self._compile(key, inputs) if is_new else self._compiled[key](self, inputs)
            )
        if sums and not self._starts_finite(sums):  # the fused kernels may have made it 0
            return super()._compute(inputs)
        # A CUDA graph writes its next results into the same memory, and a result may be a constant.
        values = {value: y.clone() for value, y in found.items()}
        if rest := self._steps[len(self._head) :]:
            self._follow(rest, values, self._starts_finite(values.values()))
        return [values[value] for value in self._outputs]

    def _compile(self, key: object, inputs: Sequence[Tensor]) -> _Results:
        """Compile for these inputs, and run them."""
        from torch._dynamo.exc import BackendCompilerFailed
        from torch._inductor import config

        # A wrong shape gets its layer's own error here, which the tracer would bury.
        self._follow(self._head, dict(zip(self._inputs, inputs, strict=True)), finite=False)
        # The key stands for the guards, which would check every layer's settings on each call.
        # That is sound for a whole graph, from a code object that nothing else runs.
        function = FunctionType(_run_head.__code__.replace(), globals())
        options: dict[str, Any] = {
            "freezing": True,
            "triton.cudagraphs" if self._like.is_cuda else "cpp_wrapper": True,
            "guard_filter_fn": lambda guards: [False] * len(guards),
        }
        compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        try:
            with config.patch(freezing=True):  # the tracer reads it before any option applies
                results = compiled(self, inputs)
        except BackendCompilerFailed as error:
            raise UsageError(
                f"{self._source}: torch.compile failed; install a C++ compiler, or leave "
                f"compile=True out. It said: {error}"
            ) from error
        self._compiled[key] = compiled
        return results

    def _apply(self, *args: Any, **named: Any) -> Any:
        self._compiled = {}
        return super()._apply(*args, **named)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}


def _run_head(model: CompiledModule, inputs: Sequence[Tensor]) -> _Results:
    values = dict(zip(model._inputs, inputs, strict=True))
    return values, model._follow(model._head, values, finite=model._like.is_cpu)


def _is_traceable(kernel: Kernel) -> bool:
    layers = [part.layer for part in kernel.modules() if isinstance(part, Unchanged)]
    return all(
        layer is not None
        and is_built_in(type(layer))
        and not (layer.shapes_depend_on_values or layer.carries_state or isinstance(layer, Source))
        for layer in layers
    )
