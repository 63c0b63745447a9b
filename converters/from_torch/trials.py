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
from ..probing import Shapes, batch_axes
from ..running import layers_of, run
from ..trees import tree_leaves, tree_map_only


@dataclass
class Trials:
    model: nn.Module
    args: tuple[Any, ...]
    inputs: Sequence[str]  # the net's names for the tensors in `args`
    outputs: Sequence[str]
    written: CaffeModule
    batch_axis: int = 0

    @property
    def example(self) -> Shapes:
        pairs = zip(self.inputs, tensors_in(self.args), strict=True)
        return {name: tuple(x.shape) for name, x in pairs}

    @property
    def batch(self) -> list[tuple[str, int]]:
        return batch_axes(self.example, self.batch_axis)

    def draw(self, shapes: Shapes) -> tuple[Any, ...]:
        """Arguments like the example's, in those shapes. Each call gives the same."""
        with repeatable():
            return self.arguments(shapes, _random_like)

    def arguments(self, shapes: Shapes, make: Callable[[Tensor, Shape], Tensor]) -> tuple[Any, ...]:
        sizes = iter(shapes.values())
        return tree_map_only(Tensor, lambda x: make(x, next(sizes)), self.args)

    def run_model(self, args: tuple[Any, ...], model: nn.Module | None = None) -> dict[str, Tensor]:
        model = self.model if model is None else model
        for layer in layers_of(model):
            layer.carried = ()
        copies = tree_map_only(Tensor, lambda x: x.detach().clone(), args)  # it may work in place
        with repeatable(), exact(device_of(args)):
            return dict(zip(self.outputs, tensors_in(model(*copies)), strict=True))

    def run_net(self, args: tuple[Any, ...]) -> list[Tensor]:
        given = dict(zip(self.inputs, tensors_in(args), strict=True))
        inputs = [
            given[name].to("cpu", torch.float32, copy=True) for name in self.written.input_names
        ]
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
    """Values with the example's mean, spread and range, or from -1 to 1 if it has no range."""
    if not example.numel():
        return example.new_zeros(shape)
    example = example.detach()
    low, high = float(example.min()), float(example.max())
    if not example.is_floating_point() or (low < high and example.eq(example.round()).all()):
        # Whole numbers may be labels or indices, so only their order changes.
        places = torch.randperm(torch.Size(shape).numel()) % example.numel()
        return example.flatten()[places].view(shape)
    noise = torch.empty(shape, dtype=torch.float32, device="cpu")
    if not 0 < high - low < 1e30:
        return noise.uniform_(-0.999, 1.0).to(example)
    wide = example.cpu().double()
    return noise.normal_(float(wide.mean()), float(wide.std())).clamp(low, high).to(example)
