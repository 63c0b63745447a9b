"""Runs a program."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..layers.lrn import LRN
from ..layers.pooling import Pooling
from ..layers.tracing import is_exporting
from ..module import CaffeModule
from ..module.calling import NamedInputs
from .kernels import Kernel, Unchanged
from .program import Op, Program

# With finite parameters, these give finite tops for finite bottoms, short of an overflow.
_KEEP_FINITE = frozenset(
    """Bias Concat Crop Eltwise Flatten Permute PReLU ReLU ReLU6 Reshape Scale
    ShuffleChannel Sigmoid Slice Softmax TanH""".split()  # noqa: SIM905
)


class _Step(NamedTuple):
    name: str
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    freed: tuple[int, ...]
    watched: bool  # it may make a NaN, of which a later kernel must know


class OptimizedModule(NamedInputs):
    """What `optimize` returns. Call it as you would its source. Its results have no gradients."""

    _like: Tensor

    def __init__(self, source: CaffeModule, program: Program) -> None:
        super().__init__(source.input_shapes, source.output_names, source._source)
        self.register_buffer("_like", program.like)
        self.kernels = nn.ModuleList(op.kernel for op in program.ops)
        self._inputs, self._outputs = program.inputs, program.outputs
        self._steps = _plan(program)
        weights = (*self.parameters(), *self.buffers())
        self._has_finite_weights = all(_is_finite(x.detach()) for x in weights if x.is_cpu)
        self._after_step: Callable[[str], None] | None = None
        self.training = False

    def _run(self, given: list[Any], extra: Sequence[Any], named: dict[str, Any]) -> Any:
        if is_exporting():
            raise UsageError(f"{self._source}: export the loaded model, not its optimized copy")
        like = self._like
        inputs = self._bind(given, extra, named, like)
        kind = like.device.type
        casting = kind != "meta" and torch.is_autocast_enabled(kind)
        with torch.no_grad(), torch.autocast(kind, enabled=False) if casting else nullcontext():
            outputs = self._compute(inputs)
        narrow = (torch.bfloat16, torch.float16)
        return self._results([y.to(like.dtype) if y.dtype in narrow else y for y in outputs])

    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self._inputs, inputs, strict=True))
        self._follow(self._steps, values, self._starts_finite(inputs))
        return [values[value] for value in self._outputs]

    def _follow(
        self, steps: Sequence[_Step], values: dict[int, Tensor], finite: bool
    ) -> list[Tensor]:
        """Compiled code cannot look for NaN as it goes. It returns sums that must prove finite."""
        after_step, sums = self._after_step, []
        for name, kernel, bottoms, tops, freed, watched in steps:
            results = kernel.run([values[value] for value in bottoms], finite)
            values.update(zip(tops, results, strict=True))
            if watched and finite:
                if torch.compiler.is_compiling():
                    sums += [y.sum() for y in results]
                else:
                    finite = all(map(_is_finite, results))
            for value in freed:
                del values[value]
            if after_step:
                after_step(name)
        return sums

    def _starts_finite(self, inputs: Iterable[Tensor]) -> bool:
        """Only the CPU has kernels that need to know, and elsewhere finding out would wait."""
        return self._has_finite_weights and all(x.is_cpu and _is_finite(x) for x in inputs)

    def train(self, mode: bool = True) -> "OptimizedModule":
        if mode:
            self._refuse("trained")
        return self

    def state_dict(self, *args: Any, **named: Any) -> NoReturn:
        self._refuse("saved as a state_dict")

    def _refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"{self._source}: an optimized copy cannot be {what}; do that with the loaded model, "
            "and optimize it again"
        )


def _plan(program: Program) -> list[_Step]:
    readers = program.readers()
    makers = {value: op for op in program.ops for value in op.outputs}
    trusting = [i for i, op in enumerate(program.ops) if op.kernel.trusts_finite]
    steps = []
    for position, op in enumerate(program.ops):
        spent = [v for v in dict.fromkeys(op.inputs) if readers[v][-1] is op]
        op.kernel.spare = [
            index
            for index, value in enumerate(op.inputs)
            if value in spent and _is_unshared(value, makers, readers[value], op)
        ]
        freed = (*spent, *(value for value in op.outputs if not readers[value]))
        watched = bool(trusting) and position < trusting[-1] and not _keeps_finite(op)
        steps.append(_Step(op.name, op.kernel, (*op.inputs,), (*op.outputs,), freed, watched))
    return steps


def _is_unshared(value: int, makers: dict[int, Op], readers: list[Op | None], last: Op) -> bool:
    """Whether its memory is its own, and no earlier reader can have kept a view of it."""
    users = [makers.get(value), *readers[:-1]]
    return all(op is not None and op is not last and op.kernel.makes_new_top for op in users)


def _keeps_finite(op: Op) -> bool:
    layer = op.layer
    if isinstance(layer, Pooling):
        return layer.window is None or layer.window.is_native()
    if isinstance(layer, LRN):
        return layer.k > 0 and layer.alpha >= 0
    return layer.type in _KEEP_FINITE if layer else not isinstance(op.kernel, Unchanged)


def _is_finite(x: Tensor) -> bool:
    return math.isfinite(x.sum())
