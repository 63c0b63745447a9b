"""Computes an SSD's prior boxes, and joins them, only when the input's size changes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..layers.forks.ssd import DetectionOutput, PriorBox
from ..layers.joining import Concat
from .kernels import Kernel
from .program import Op, Program


class Remembered(Kernel):
    """Keeps a kernel's last result. It depends on its inputs' shapes, or on which they are."""

    def __init__(self, kernel: Kernel, by_shape: bool) -> None:
        super().__init__()
        self.kernel, self._by_shape = kernel, by_shape
        self._last: tuple[object, Sequence[Tensor], Sequence[Tensor]] = (None, (), ())

    def run(self, inputs: Sequence[Tensor], finite: bool) -> Sequence[Tensor]:
        if torch.compiler.is_compiling():
            return self.kernel.run(inputs, finite)
        key = [(x.shape, x.dtype, x.device) if self._by_shape else id(x) for x in inputs]
        last = self._last
        if key != last[0]:  # inputs that go by id are held, so that no other tensor gets theirs
            self._last = last = (
                key,
                self.kernel.run(inputs, finite),
                () if self._by_shape else inputs,
            )
        return last[1]


def remember_priors(program: Program) -> None:
    readers, constant = program.readers(), set[int]()
    for op in program.ops:
        is_prior = isinstance(op.layer, PriorBox)
        joins_priors = type(op.layer) is Concat and constant.issuperset(op.inputs)
        if (is_prior or joins_priors) and all(map(_keeps_it_private, readers[op.outputs[0]])):
            op.kernel = Remembered(op.kernel, by_shape=is_prior)
            constant.update(op.outputs)


def _keeps_it_private(reader: Op | None) -> bool:
    """The caller must not get the remembered tensor, or a view of it, to write into."""
    return reader is not None and isinstance(reader.layer, Concat | DetectionOutput)
