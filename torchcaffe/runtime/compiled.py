"""Runs a program through torch.compile, with its weights as constants."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ..core.precision import exact
from ..errors import UsageError, warn
from ..kernels.compiling import CompilerMissing, Untraceable, compile_frozen
from ..layers import Source
from .conditions import Conditions
from .gauges import SMALL
from .loop import Children, Runner
from .program import Program, Step

MOST_SIZES = 8  # each takes seconds to compile. Further ones run as without `compile`

_Results = tuple[list[Tensor], list[Tensor]]  # the outputs, and the sizes of the gauged values


class _Head(nn.Module):
    """The compiler freezes only the tensors of modules that it is given."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.units = nn.ModuleList(step.unit for step in program.steps if step.unit is not None)
        self.runner = Runner(program)


class Compiler:
    """Compiles the steps up to the first that runs foreign code, reads values or keeps state."""

    def __init__(self, program: Program, source: str, like: Tensor, cuda_graphs: bool) -> None:
        self._program, self._source, self._device = program, source, like.device
        self._cuda_graphs = cuda_graphs
        self._cut(lambda step: not is_traceable(step))

    def _cut(self, ends_head: Callable[[Step], bool]) -> None:
        steps = self._program.steps
        self.length = next((i for i, step in enumerate(steps) if ends_head(step)), len(steps))
        head, rest = self._program.split(self.length)
        self._head, self._rest = _Head(head), Runner(rest)
        self.graphs: dict[object, Callable[..., _Results]] = {}

    def run(
        self, children: Children, inputs: Sequence[Tensor], conditions: Conditions
    ) -> list[Tensor] | None:
        """The outputs; None where the program must run as it is."""
        key = tuple((x.shape, x.dtype) for x in inputs)
        # Compiled code insists on the strides that it was made for, those of axes of 1 included.
        inputs = [x.detach().flatten().view(x.shape).contiguous() for x in inputs]
        traced = Conditions(tracing=True, tuned=False, narrow=conditions.narrow)
        with exact(self._device):
            if key not in self.graphs and self.length and len(self.graphs) < MOST_SIZES:
                # A wrong shape gets its layer's own error here, which the tracer would bury.
                Runner(self._head.runner.program).run({}, inputs, conditions)
                self._compile(key, inputs, traced)
            if key not in self.graphs:
                return None
            values, sizes = self.graphs[key](self._head, inputs, traced)
        if not all(size.item() <= SMALL for size in sizes):
            return None
        # This copies what is an output: that may be a constant, or a CUDA graph's own memory.
        return self._rest.run(children, values, conditions)

    def _compile(self, key: object, inputs: Sequence[Tensor], conditions: Conditions) -> None:
        try:
            arguments = (self._head, inputs, conditions)
            self.graphs[key] = compile_frozen(_run_head, arguments, self._device, self._cuda_graphs)
        except CompilerMissing as error:
            raise UsageError(
                f"{self._source}: torch.compile failed; install a C++ compiler, or leave "
                f"compile=True out. It said: {error}"
            ) from error
        except Untraceable as error:
            # Which layer it was is not known, so the last suspect goes first.
            suspects = list(filter(is_users, self._program.steps[: self.length]))
            if not suspects:
                raise
            self._cut(lambda step: step is suspects[-1])
            length = self.length
            if length:
                self._compile(key, inputs, conditions)
            if self.length == length:
                warn(
                    f"{self._source}: compilation ends at layer {suspects[-1].key!r}, which cannot "
                    f"be traced ({error}); set is_opaque on its class to say so"
                )


def _run_head(head: _Head, inputs: Sequence[Tensor], conditions: Conditions) -> _Results:
    sizes: list[Tensor] = []
    return head.runner.run({}, inputs, conditions, sizes=sizes), sizes


def is_traceable(step: Step) -> bool:
    if step.unit is None:
        return False
    layer = step.unit.layer
    varies = layer.shapes_depend_on_values or layer.carries_state
    return not (varies or layer.is_opaque or isinstance(layer, Source))


def is_users(step: Step) -> bool:
    unit = step.unit
    return unit is not None and unit.site.message is not None and unit.layer.comes_from == "user"
