"""Copies, runs and traces a loaded model for a conversion."""

import copy
import itertools
import keyword
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from torchcaffe.core.names import claim_name
from torchcaffe.layers import Layer
from torchcaffe.layers.plain.recurrent import Recurrence
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.runtime.net_module import program_of, set_program

from .trees import tree_leaves

_Model = TypeVar("_Model", bound=nn.Module)
_Kind = TypeVar("_Kind", bound=Layer)

# What torch's traced modules have beyond the attributes of their class.
_TRACED_ATTRIBUTES = ("meta", "range_constraints", "validate_inputs")
_HOOK_TABLES = [name for name in vars(nn.Module()) if name.startswith("_forward_")]


def working_copy(model: _Model, device: str = "cpu") -> _Model:
    """A float32 copy in eval mode. It shares the parameters where it can."""
    memo: dict[int, object] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        learned = isinstance(tensor, nn.Parameter)
        moved = tensor.detach().to(device, dtype, copy=not learned)
        memo[id(tensor)] = nn.Parameter(moved, False) if learned else moved
    for module in model.modules():  # deepcopy refuses what a hook, such as pruning's, computed
        memo |= {id(t): t.detach() for t in vars(module).values() if getattr(t, "grad_fn", None)}
    return copy.deepcopy(model, memo).eval()


@contextmanager
def traceable_keys(model: nn.Module) -> Iterator[None]:
    """For a while, layers named like `class` or `graph` get an underscore after their key.

    Torch writes the keys into Python code, as attributes of a GraphModule.
    """
    nets = [m for m in model.modules() if isinstance(m, CaffeModule)]
    originals = [(net, net._modules, program_of(net)) for net in nets]  # noqa: SLF001
    try:
        for net, children, program in originals:
            taken = set(children)
            keys = {key: claim_name(key, taken) for key in children if _is_taken_in_a_trace(key)}
            net._modules = {keys.get(key, key): m for key, m in children.items()}  # noqa: SLF001
            steps = [replace(step, key=keys.get(step.key, step.key)) for step in program.steps]
            set_program(net, program.with_steps(steps))
        yield
    finally:
        for net, children, program in originals:
            net._modules = children  # noqa: SLF001
            set_program(net, program)


def _is_taken_in_a_trace(key: str) -> bool:
    return keyword.iskeyword(key) or hasattr(torch.fx.GraphModule, key) or key in _TRACED_ATTRIBUTES


def run(model: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """The outputs by name. Recurrent layers start from a zero state."""
    forget_states(model)
    with torch.no_grad():
        return named_results(model, model(*inputs))


def forget_states(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, LayerModule):
            module.carried = ()
        elif isinstance(module, Recurrence):
            module.kept = module.kept[:0, :0, :0]


def named_results(model: nn.Module, result: object) -> dict[str, Any]:
    """By a dict's keys, or else by the model's `output_names`, or else numbered."""
    leaves = [leaf for leaf in tree_leaves(result) if leaf is not None]
    names = list(result) if isinstance(result, dict) else getattr(model, "output_names", None)
    if not isinstance(names, list) or len(names) != len(leaves):
        names = ["output"] if len(leaves) == 1 else [f"output_{i}" for i in range(len(leaves))]
    return dict(zip(map(str, names), leaves, strict=True))


def is_hooked(module: nn.Module) -> bool:
    return any(_hooks(module).values())


def copy_hooks(source: nn.Module, target: _Model) -> _Model:
    """Those of forward. Torch has no public way to list them."""
    vars(target).update({name: copy.copy(hooks) for name, hooks in _hooks(source).items()})
    return target


def _hooks(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name in _HOOK_TABLES}


def discrete_outputs(model: nn.Module) -> list[str]:
    if not isinstance(model, CaffeModule):
        return []
    program, children = program_of(model), dict(model.named_modules(remove_duplicate=False))
    discrete = {
        top
        for step in program.steps
        if isinstance(module := children[step.key], LayerModule) and step.unit is None
        for index, top in enumerate(step.tops)
        if index in module.layer.discrete_tops
    }
    outputs = zip(model.output_names, program.outputs, strict=True)
    return [name for name, value in outputs if value in discrete]


def computes_as(layer: Layer, kind: type[_Kind]) -> TypeGuard[_Kind]:
    """A subclass does, unless it has a forward of its own."""
    return isinstance(layer, kind) and type(layer).forward is kind.forward


def layers_of(model: nn.Module) -> list[LayerModule]:
    return [module for module in model.modules() if isinstance(module, LayerModule)]
