"""Runs a loaded model for a conversion, and finds the input sizes that it takes."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from torchcaffe.errors import CaffeError
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.shapes import Shape

Shapes = dict[str, Shape]


def working_copy(model: CaffeModule, device: str = "cpu") -> CaffeModule:
    """A float32 copy in eval mode. It shares the parameters where it can."""
    memo: dict[int, object] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        learned = isinstance(tensor, nn.Parameter)
        moved = tensor.detach().to(device, dtype, copy=not learned)
        memo[id(tensor)] = nn.Parameter(moved, False) if learned else moved
    return copy.deepcopy(model, memo).eval()


def run(model: CaffeModule, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """The outputs by name. Recurrent layers start from a zero state."""
    for layer in layers_of(model):
        layer._state = ()
    with torch.no_grad():
        result = model(*inputs)
    return result if isinstance(result, dict) else {model.output_names[0]: result}


def layers_of(model: nn.Module) -> list[LayerModule]:
    return [module for module in model.modules() if isinstance(module, LayerModule)]


def size_test(model: CaffeModule) -> Callable[[Shapes], bool]:
    """A function that says, without computing anything, whether the model takes those shapes."""
    ghost = working_copy(model, "meta")
    steps: list[int] = []
    for layer in layers_of(ghost):
        if layer.layer.unrolls_axis_0:
            layer.register_forward_pre_hook(lambda _, bottoms: steps.append(bottoms[0].shape[0]))

    def sequence_lengths(shapes: Shapes) -> list[int] | None:
        steps.clear()
        try:
            run(
                ghost,
                [
                    torch.empty(shape, dtype=torch.float32, device="meta")
                    for shape in shapes.values()
                ],
            )
        except NotImplementedError:  # from here on, shapes depend on values
            pass
        except (CaffeError, RuntimeError):
            return None
        return list(steps)

    declared = sequence_lengths(dict(model.input_shapes))
    return lambda shapes: declared is not None and sequence_lengths(shapes) == declared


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
