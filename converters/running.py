"""Runs a loaded model for a conversion, and finds the input sizes that it takes."""

import copy
import itertools
import keyword
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from torchcaffe.core.names import claim_name
from torchcaffe.core.shapes import Shape
from torchcaffe.errors import CaffeError
from torchcaffe.layers.helpers import as_tuple
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.runtime.net_module import program_of, set_program

_Model = TypeVar("_Model", bound=nn.Module)
Shapes = dict[str, Shape]
TopShapes = list[tuple[str, Shape]]  # each after its layer's name

# What torch's traced modules have beyond the attributes of their class.
_TRACED_ATTRIBUTES = ("meta", "range_constraints", "validate_inputs")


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
    originals = [(net, vars(net)["_modules"], program_of(net)) for net in nets]
    try:
        for net, children, program in originals:
            taken = set(children)
            keys = {key: claim_name(key, taken) for key in children if _is_taken_in_a_trace(key)}
            vars(net)["_modules"] = {keys.get(key, key): child for key, child in children.items()}
            steps = [replace(step, key=keys.get(step.key, step.key)) for step in program.steps]
            set_program(net, program.with_steps(steps))
        yield
    finally:
        for net, children, program in originals:
            vars(net)["_modules"] = children
            set_program(net, program)


def _is_taken_in_a_trace(key: str) -> bool:
    return keyword.iskeyword(key) or hasattr(torch.fx.GraphModule, key) or key in _TRACED_ATTRIBUTES


def run(model: CaffeModule, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """The outputs by name. Recurrent layers start from a zero state."""
    for layer in layers_of(model):
        layer.carried = ()
    with torch.no_grad():
        result = model(*inputs)
    return result if isinstance(result, dict) else {model.output_names[0]: result}


def layers_of(model: nn.Module) -> list[LayerModule]:
    return [module for module in model.modules() if isinstance(module, LayerModule)]


def shape_tracer(model: CaffeModule) -> Callable[[Shapes], TopShapes | None]:
    """A function that gives the tops' shapes without computing anything.

    It gives None for inputs that the model refuses, or that change the length of a sequence.
    """
    ghost = working_copy(model, "meta")
    steps: list[int] = []
    tops: TopShapes = []

    def note(layer: LayerModule, bottoms: Sequence[Tensor], result: object) -> None:
        tops.extend((layer.name, tuple(top.shape)) for top in as_tuple(result))
        if layer.layer.unrolls_axis_0:
            steps.append(bottoms[0].shape[0])

    for layer in layers_of(ghost):
        layer.register_forward_hook(note)

    def sequence_lengths(shapes: Shapes) -> list[int] | None:
        steps.clear()
        tops.clear()
        inputs = [torch.empty(s, dtype=torch.float32, device="meta") for s in shapes.values()]
        try:
            run(ghost, inputs)
        except NotImplementedError:  # from here on, shapes depend on values
            pass
        except (CaffeError, RuntimeError):
            return None
        return list(steps)

    declared = sequence_lengths(dict(model.input_shapes))
    return lambda shapes: (
        list(tops) if declared is not None and sequence_lengths(shapes) == declared else None
    )


def resized(shapes: Mapping[str, Shape], sizes: Mapping[tuple[str, int], int]) -> Shapes:
    """The shapes, with new sizes for some (input, axis) pairs."""
    return {
        name: tuple(sizes.get((name, axis), size) for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def batch_axes(shapes: Mapping[str, Shape], axis: int = 0) -> list[tuple[str, int]]:
    """That axis of the first input, and of every other one that has the same size there."""
    first = next(iter(shapes.values()), ())[axis : axis + 1]
    return [
        (name, axis) for name, shape in shapes.items() if first and shape[axis : axis + 1] == first
    ]
