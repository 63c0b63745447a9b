"""`optimize`: a net under rewrites that hold where no gradient is wanted and no weight changes."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..core.precision import NARROW_TYPES, without_autocast
from ..errors import UsageError
from ..kernels.cuda_graph import RECORDERS
from ..kernels.modes import below_autograd
from .conditions import PLAIN, Conditions, conditions_for
from .loop import Trail
from .net_module import NetModule, program_of, set_program, source_of
from .passes import rewritten
from .replaying import Replayer
from .unit import is_unwatched


def optimize(
    model: NetModule,
    *,
    compile: bool = False,
    dtype: torch.dtype | None = None,
    cuda_graphs: bool = True,
) -> "OptimizedModule":
    """A faster copy of a loaded model, for inference. It computes as in eval mode.

    `dtype=torch.bfloat16` runs convolutions and inner products in that type. `compile` runs the
    layers between them through torch.compile, once for each input size. On a GPU, calls of one size
    are replayed as a CUDA graph, unless `cuda_graphs` is off.
    """
    if not isinstance(model, NetModule) or isinstance(model, OptimizedModule):
        raise UsageError(f"optimize takes what torchcaffe.load gives, not {type(model).__name__}")
    if "forward" in vars(model):
        raise UsageError(f"{source_of(model)}: optimize cannot follow a forward that was replaced")
    return OptimizedModule(copy.deepcopy(model), compile, dtype, cuda_graphs)


optimize.__module__ = "torchcaffe"  # where pickles find it

# What an unpickled copy gets again from its model. Hooks and the user's attributes are kept.
_DERIVED = (
    *("_modules", "_runner", "_sizes", "_source", "_options", "_like", "_narrow", "_children"),
    *("_replayer", "_is_stale", "_needs_autograd_keys", "step_names", "laps"),
)


class OptimizedModule(NetModule):
    """What `optimize` returns. Call it as you would its source. Its results have no gradients."""

    def __init__(
        self,
        model: NetModule,
        compile: bool = False,
        dtype: torch.dtype | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        """It takes the model over."""
        shapes, outputs = model.input_shapes, model.output_names
        super().__init__(program_of(model), shapes, outputs, source_of(model), None)
        self.laps: list[float] | None = None  # if set, each call adds the time after each step
        self._options: dict[str, Any] = {"compile": compile, "dtype": dtype}
        self._options |= {} if cuda_graphs else {"cuda_graphs": False}
        self.model = model.eval().requires_grad_(False)
        self.training = False
        vars(self).update(_hooks_of(model))
        self._rewrite(**self._options)

    def _rewrite(self, compile: bool, dtype: torch.dtype | None, cuda_graphs: bool = True) -> None:
        model = self.model
        tensors = (*model.parameters(), *model.buffers(), torch.empty(0, device="cpu"))
        self._like = like = tensors[0].new_empty(0)
        self._narrow = None if dtype == like.dtype else dtype
        if self._narrow not in (None, *NARROW_TYPES):
            raise UsageError(f"dtype must be torch.bfloat16 or torch.float16, not {dtype!r}")
        self._children = children = dict(vars(model)["_modules"])
        steps = [
            replace(step, unit=child) if step.unit is None and is_unwatched(child) else step
            for step in program_of(model).steps
            for child in [children[step.key]]
        ]
        with torch.inference_mode(False), torch.no_grad(), without_autocast(like.device):
            program = rewritten(program_of(model).with_steps(steps), like, self._narrow, compile)
        set_program(self, program)
        self.steps = nn.ModuleList(
            children[step.key] if step.unit is None else step.unit for step in program.steps
        )
        self.step_names = [getattr(children[step.key], "name", step.key) for step in program.steps]
        replays = cuda_graphs and like.device.type in RECORDERS
        self._replayer = Replayer(program, self._source, like.device) if replays else None
        self._needs_autograd_keys = compile or not all(
            step.unit is not None and step.unit.layer.comes_from != "user" for step in steps
        )
        self._is_stale = False

    def _reference(self) -> Tensor:
        return self._like

    def _compute(
        self, inputs: Sequence[Tensor], conditions: Conditions, trail: Trail | None = None
    ) -> list[Tensor]:
        if self._is_stale:
            self._rewrite(**self._options)
        if conditions is PLAIN and self._narrow is None:
            with nullcontext() if self._needs_autograd_keys else below_autograd():
                return self._run_steps(inputs, PLAIN, trail)
        if conditions.exporting:
            raise UsageError(f"{self._source}: export the loaded model, not its optimized copy")
        if conditions.transforming:
            self._refuse("used under torch.func or in forward mode")
        like = self._like
        inputs = [x.to(like.dtype) if x.dtype in NARROW_TYPES else x for x in inputs]
        with torch.no_grad(), without_autocast(like.device):
            conditions = conditions_for(inputs)
            if self._narrow is not None:
                conditions = conditions._replace(narrow=self._narrow)
            outputs = self._run_steps(inputs, conditions, None)
        return [y.to(like.dtype) if y.dtype in NARROW_TYPES else y for y in outputs]

    def _run_steps(
        self, inputs: Sequence[Tensor], conditions: Conditions, trail: Trail | None
    ) -> list[Tensor]:
        if self._replayer is not None:
            return self._replayer.run(self._children, inputs, conditions, self.laps)
        return self._runner.run(self._children, inputs, conditions, trail, self.laps)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        del self.steps
        super()._apply(fn, recurse)
        self._rewrite(**self._options)
        return self

    def _own_state(self) -> dict[str, Any]:
        return {k: x for k, x in nn.Module.__getstate__(self).items() if k not in _DERIVED}

    def __reduce__(self) -> tuple[Any, ...]:
        state = {**self._own_state(), "model": self.model}
        return partial(optimize, **self._options), (self.model,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch.save's format before zip fills tensors last, so the first call rewrites again.
        super().__setstate__({key: x for key, x in state.items() if key != "model"})
        if "model" in state:
            self.model, self._is_stale = state["model"], True

    def __deepcopy__(self, memo: dict[int, object]) -> "OptimizedModule":
        twin = OptimizedModule(copy.deepcopy(self.model, memo), **self._options)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(self._own_state(), memo))
        return twin

    def __repr__(self) -> str:
        lines = [self.extra_repr(), *map(repr, self.steps)]
        return "\n  ".join(["OptimizedModule(", *lines]) + "\n)"

    def train(self, mode: bool = True) -> "OptimizedModule":
        if mode:
            self._refuse("trained")
        return self

    def state_dict(self, *args: Any, **named: Any) -> NoReturn:
        self._refuse("saved as a state_dict")

    def load_state_dict(self, *args: Any, **named: Any) -> NoReturn:
        self._refuse("given other weights")

    def _load_from_state_dict(self, *args: Any, **named: Any) -> NoReturn:
        self._refuse("given other weights")

    def _refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"{self._source}: an optimized copy cannot be {what}; do that with the loaded model, "
            "and optimize it again"
        )


def _hooks_of(module: nn.Module) -> dict[str, Any]:
    """Copies of the tables that hold the hooks around its forward."""
    tables = vars(module).items()
    return {name: table.copy() for name, table in tables if name.startswith("_forward_")}
