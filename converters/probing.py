"""Finds the input sizes that a model takes."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from torchcaffe.core.shapes import Shape
from torchcaffe.errors import CaffeError
from torchcaffe.layers import Source
from torchcaffe.layers.helpers import as_tuple
from torchcaffe.layers.plain.recurrent import Recurrence
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.runtime.net_module import program_of
from torchcaffe.runtime.program import Program
from torchcaffe.runtime.unit import Unit, is_unwatched

from .check import repeatable
from .running import forget_states, is_hooked, working_copy

Shapes = dict[str, Shape]
TopShapes = list[tuple[str, Shape]]  # each after its layer's name


class ShapeTracer:
    """Gives the tops' shapes, if it can without computing anything.

    It gives None for inputs that the model refuses, or that change the length of a sequence.
    """

    def __init__(self, model: nn.Module, declared: Mapping[str, Shape]) -> None:
        self._tops: TopShapes = []
        self._lengths: list[int] = []
        self.fault = ""  # why it last refused
        self.lengths: list[int] | None = None  # of its sequences, at the declared shapes
        if isinstance(model, CaffeModule) and (units := _units(model)) is not None:
            self._run = partial(self._walk, program_of(model), units)
        else:
            self._run = partial(self._call, self._watched(model, "meta"), "meta")
            if not self._takes(declared):  # it reads values, or the shapes are wrong
                self._run = partial(self._call, self._watched(model, "cpu"), "cpu")
        if self._takes(declared):
            self.lengths = list(self._lengths)

    def __call__(self, shapes: Shapes, any_length: bool = False) -> TopShapes | None:
        if self.lengths is None or not self._takes(shapes):
            return None
        return list(self._tops) if any_length or self._lengths == self.lengths else None

    def _takes(self, shapes: Mapping[str, Shape]) -> bool:
        self._tops.clear()
        self._lengths.clear()
        try:
            self._run(list(shapes.values()))
        except NotImplementedError:  # from here on, shapes depend on values
            pass
        except (CaffeError, RuntimeError, TypeError, ValueError, IndexError) as error:
            self.fault = str(error)
            return False
        return True

    def _walk(self, program: Program, units: Sequence[Unit], inputs: Sequence[Shape]) -> None:
        values = dict(zip(program.inputs, inputs, strict=True))
        for step, unit in zip(program.steps, units, strict=True):
            bottoms = [values[value] for value in step.bottoms]
            is_source = isinstance(unit.layer, Source)
            tops = unit.site.top_shapes if is_source else unit.top_shapes(bottoms)
            values.update(zip(step.tops, tops, strict=False))
            if step.unit is None:
                self._note(unit, bottoms, tops)

    def _note(self, unit: Unit, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> None:
        self._tops += [(unit.name, tuple(top)) for top in tops]
        if unit.layer.unrolls_axis_0:
            self._lengths.append(bottoms[0][0])

    def _watched(self, model: nn.Module, device: str) -> nn.Module:
        def note(module: nn.Module, bottoms: Sequence[Tensor], result: object) -> None:
            if isinstance(module, Unit):
                self._note(module, [x.shape for x in bottoms], [y.shape for y in as_tuple(result)])
            else:
                self._lengths.append(bottoms[0].shape[int(getattr(module, "batch_first", 0))])

        ghost = working_copy(model, device)
        outer = [module for module in ghost.modules() if isinstance(module, Recurrence)]
        inner = {child for module in outer for child in module.children()}
        for module in ghost.modules():
            if isinstance(module, LayerModule | Recurrence | nn.RNNBase) and module not in inner:
                module.register_forward_hook(note)
        return ghost

    def _call(self, ghost: nn.Module, device: str, inputs: Sequence[Shape]) -> None:
        forget_states(ghost)
        with repeatable():
            ghost(*(torch.zeros(shape, dtype=torch.float32, device=device) for shape in inputs))


def _units(model: CaffeModule) -> list[Unit] | None:
    """One for each step, if nothing but our layers runs."""
    found = [step.unit or getattr(model, step.key) for step in program_of(model).steps]
    units = [module for module in found if is_unwatched(module)]
    return units if len(units) == len(found) and not is_hooked(model) else None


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
