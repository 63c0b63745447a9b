"""Runs a module and the net that was written for it, on the same inputs of any shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.core.precision import exact
from torchcaffe.core.shapes import Shape
from torchcaffe.graph import Graph
from torchcaffe.module import CaffeModule
from torchcaffe.module.model import selection_of

from ..check import repeatable
from ..probing import Shapes
from ..running import layers_of, run
from ..trees import tree_leaves, tree_map_only


@dataclass
class Trials:
    model: nn.Module
    args: tuple[Any, ...]
    inputs: Sequence[str]  # the net's names for the tensors in `args`
    outputs: Sequence[str]
    written: CaffeModule

    @property
    def example(self) -> Shapes:
        pairs = zip(self.inputs, tensors_in(self.args), strict=True)
        return {name: tuple(x.shape) for name, x in pairs}

    def draw(self, shapes: Shapes) -> tuple[Any, ...]:
        """Arguments like the example's, in those shapes. Each call gives the same."""
        with repeatable():
            return self.arguments(shapes, _random_like)

    def arguments(self, shapes: Shapes, make: Callable[[Tensor, Shape], Tensor]) -> tuple[Any, ...]:
        sizes = iter(shapes.values())
        return tree_map_only(Tensor, lambda x: make(x, next(sizes)), self.args)

    def run_model(self, args: tuple[Any, ...]) -> dict[str, Tensor]:
        for layer in layers_of(self.model):
            layer.carried = ()
        with repeatable(), exact(device_of(args)):
            return dict(zip(self.outputs, tensors_in(self.model(*args)), strict=True))

    def run_net(self, args: tuple[Any, ...]) -> list[Tensor]:
        given = dict(zip(self.inputs, tensors_in(args), strict=True))
        inputs = [given[name].to("cpu", torch.float32) for name in self.written.input_names]
        with repeatable():
            results = run(self.written, inputs)
        return [results[name] for name in self.outputs]

    def graph(self, shapes: Shapes) -> Graph:
        """The written net, set up anew for those inputs."""
        return replace(selection_of(self.written), input_shapes=shapes).resolve()[0]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def device_of(args: tuple[Any, ...]) -> torch.device:
    return next((x.device for x in tensors_in(args)), torch.device("cpu"))


def _random_like(example: Tensor, shape: Shape) -> Tensor:
    """Values in the example's range, or from -1 to 1 if it has none."""
    if not example.numel():
        return example.new_zeros(shape)
    low, high = float(example.min()), float(example.max())
    if not example.is_floating_point() or (low < high and example.eq(example.round()).all()):
        # Whole numbers may be labels or indices, so only their order changes.
        places = torch.randperm(torch.Size(shape).numel()) % example.numel()
        return example.flatten()[places].view(shape)
    low, high = (low, high) if 0 < high - low < 1e30 else (-0.999, 1.0)
    return torch.empty(shape, device="cpu").uniform_(low, high).to(example)
