"""Hands what lies between the convolutions and inner products to torch.compile.

Those keep their own kernels: the compiler's are no quicker, and would need the weights as
constants, which keeps a graph out of torch's cache on disk.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core.precision import exact
from ...errors import UsageError, warn
from ...kernels.compiling import CompilerMissing, Untraceable, compile_once
from ...kernels.onednn import Kernel
from ...layers import Context, Source
from ..conditions import Conditions, conditions_for
from ..loop import Runner
from ..program import Program, Step
from .composite import Composite
from .constants import Remembered
from .products import FusedProduct

MOST_SIZES = 8  # each takes seconds to compile. Further ones run as without `compile`
LEAST_VALUES = 2**18  # on the CPU, fewer gain less than a call to compiled code costs


class Compiled(Composite):
    mixed_precision = "any"
    keeps_layout = takes_any_layout = True

    def __init__(
        self, parts: Sequence[Step], outputs: Sequence[int], narrow: torch.dtype | None
    ) -> None:
        super().__init__(parts, outputs)
        self._narrow, self._is_untraceable = narrow, False
        self.graphs: dict[object, Callable[..., list[Tensor]]] = {}

    def forward(self, ctx: Context, *bottoms: Tensor) -> list[Tensor]:
        conditions = conditions_for(bottoms)
        if self._narrow is not None:
            conditions = conditions._replace(narrow=self._narrow)
        return self.runner.run({}, bottoms, conditions)

    def kernel(self, ctx: Context, *bottoms: Tensor) -> Kernel:
        is_little = all(x.is_cpu and x.numel() < LEAST_VALUES for x in bottoms)
        return self.forward if is_little else self._through_graph

    def top_bound(self, largest: float, *params: Tensor) -> float:
        return self.largest_on_the_way(largest)

    def _through_graph(self, ctx: Context, *bottoms: Tensor) -> list[Tensor]:
        # Compiled code insists on the strides that it was made for. And a tensor that it was
        # given twice, it would take for one ever after.
        key = tuple((x.shape, x.stride(), x.dtype) for x in bottoms)
        arguments = self.runner, [x.detach() for x in bottoms], self._narrow
        if key not in self.graphs:
            tops = self.forward(ctx, *bottoms)  # first, so that a layer's own error is not buried
            if self._is_untraceable or len(self.graphs) >= MOST_SIZES:
                return tops
            with exact(bottoms[0].device):
                self._compile(key, arguments)
            if self._is_untraceable:
                return tops
        with exact(bottoms[0].device):  # a compiled convolution obeys cuDNN's global TF32 flag
            return self.graphs[key](*arguments)

    def _compile(self, key: object, arguments: tuple[object, ...]) -> None:
        label = self.units[0].site.label
        try:
            self.graphs[key] = compile_once(_traced, arguments)
        except CompilerMissing as error:
            raise UsageError(
                f"{label}: torch.compile failed; install a C++ compiler, or leave compile=True "
                f"out. It said: {error}"
            ) from error
        except Untraceable as error:
            self._is_untraceable = True
            hint = "; set is_opaque on its class to say so" * is_users(self.program.steps[0])
            warn(f"{label} runs uncompiled, as it cannot be traced ({error}){hint}")


def _traced(runner: Runner, bottoms: list[Tensor], narrow: torch.dtype | None) -> list[Tensor]:
    return runner.run({}, bottoms, Conditions(tracing=True, tuned=False, narrow=narrow))


def compile_between_products(program: Program, narrow: torch.dtype | None) -> Program:
    readers, steps = program.readers(), list[Step]()
    # A user's layer is compiled alone, since it may turn out not to trace.
    runs = itertools.groupby(program.steps, lambda s: _is_wanted(s) and (not is_users(s) or s))
    for is_wanted, run in runs:
        parts = list(run)
        inside = set[Step | None](parts)
        outputs = [v for part in parts for v in part.tops if not inside.issuperset(readers[v])]
        if is_wanted and outputs and not all(map(_only_copies, parts)):
            parts = [Compiled(parts, outputs, narrow).as_step({})]
        steps += parts
    return program.with_steps(steps)


def _is_wanted(step: Step) -> bool:
    if step.unit is None or not is_traceable(step):
        return False
    layer = step.unit.layer
    # MAX pooling is quickest where it can act on what was measured, and compiled code cannot.
    wants_gauge = layer.trusts_finite and layer.as_rectifier() is None
    return not (wants_gauge or isinstance(layer, FusedProduct | Remembered))


def _only_copies(step: Step) -> bool:
    return step.unit is not None and step.unit.layer.only_moves_values


def is_traceable(step: Step) -> bool:
    if step.unit is None:
        return False
    layer = step.unit.layer
    varies = layer.shapes_depend_on_values or layer.carries_state
    return not (varies or layer.is_opaque or isinstance(layer, Source))


def is_users(step: Step) -> bool:
    unit = step.unit
    if unit is not None and isinstance(unit.layer, Compiled):
        return is_users(unit.layer.program.steps[0])
    return unit is not None and unit.site.message is not None and unit.layer.comes_from == "user"
