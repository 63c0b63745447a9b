"""Finds the input sizes that a loaded model takes."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from torchcaffe.core.shapes import Shape
from torchcaffe.errors import CaffeError
from torchcaffe.layers.helpers import as_tuple
from torchcaffe.module import CaffeModule, LayerModule

from .running import layers_of, run, working_copy

Shapes = dict[str, Shape]
TopShapes = list[tuple[str, Shape]]  # each after its layer's name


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
