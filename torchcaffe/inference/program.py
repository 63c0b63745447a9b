"""A model as a list of operations, in which each value is made once and never changes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..layers import Layer
from ..module import CaffeModule
from .kernels import Kernel, Overwritten, Unchanged
from .product import Product


@dataclass(eq=False)
class Op:
    name: str  # of the layer whose time it counts as
    kernel: Kernel
    inputs: list[int]
    outputs: list[int]

    @property
    def layer(self) -> Layer | None:
        """The layer that it runs as it is, if no user's code watches or replaces that."""
        return self.kernel.layer if isinstance(self.kernel, Unchanged) else None

    @property
    def source(self) -> Any:
        """The module of that layer."""
        return self.kernel.module


@dataclass
class Program:
    ops: list[Op]
    inputs: list[int]
    outputs: list[int]
    like: Tensor  # has the model's dtype and device

    @classmethod
    def of(cls, model: CaffeModule) -> "Program":
        numbers, ops = count(), []
        values = {slot: next(numbers) for slot in model._input_slots}
        inputs = list(values.values())
        for step in model._steps:
            bottoms = [values[slot] for slot in step.bottoms]
            if step.key is None:
                values.update(dict.fromkeys(step.tops, bottoms[0]))
                continue
            values.update({slot: next(numbers) for slot in step.tops})
            kernel, name = Unchanged(module := getattr(model, step.key)), step.key
            if kernel.layer is not None:
                name = module.name
            made = Product(module) if Product.takes(kernel.layer) else kernel
            ops.append(Op(name, made, bottoms, [values[slot] for slot in step.tops]))
            for slot, written in step.overwritten:
                before, values[slot] = values[slot], next(numbers)
                ops.append(Op(name, Overwritten(), [before, values[written]], [values[slot]]))
        tensors = (*model.parameters(), *model.buffers(), torch.empty(0, device="cpu"))
        outputs = [values[slot] for slot in model._output_slots]
        return cls(ops, inputs, outputs, tensors[0].new_empty(0))

    def readers(self) -> dict[int, list[Op | None]]:
        """For each value, an entry for each use. None stands for the caller."""
        found: dict[int, list[Op | None]] = defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                found[value].append(op)
        for value in self.outputs:
            found[value].append(None)
        return found

    def sole_readers(self) -> dict[int, Op]:
        return {v: uses[0] for v, uses in self.readers().items() if len(uses) == 1 and uses[0]}

    def unchanged(self) -> list[Unchanged]:
        """The kernels that hold a module of the model, those inside other kernels too."""
        return [k for op in self.ops for k in op.kernel.modules() if isinstance(k, Unchanged)]

    def remove(self, ops: Iterable[Op]) -> None:
        gone = set(ops)
        self.ops = [op for op in self.ops if op not in gone]
