"""Spares MAX pooling its search for NaN, while the values are known to be finite."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.pooling import Pooling
from ..layers.pooling_window import Window
from ..shapes import Shape, count
from .kernels import Kernel, ShapeRule
from .program import Program


class MaxPool(Kernel):
    makes_new_top = trusts_finite = True

    def __init__(self, exact: Kernel, window: Window, rule: ShapeRule) -> None:
        super().__init__()
        self.exact, self._window, self._rule = exact, window, rule
        self._checked: Shape | None = None

    def run(self, inputs: Sequence[Tensor], finite: bool) -> Sequence[Tensor]:
        (x,), compiling = inputs, torch.compiler.is_compiling()
        is_new = compiling or x.shape != self._checked
        if not finite or (is_new and not count(self._rule.top(x.shape))):
            return self.exact.run(inputs, finite)
        if not compiling:
            self._checked = x.shape
        kernel, stride, pad, round_up = self._window
        return (F.max_pool2d(x, kernel, stride, pad, ceil_mode=round_up),)


def trust_maxima(program: Program) -> None:
    for op in program.ops:
        layer = op.layer
        window = layer.window if type(layer) is Pooling and layer.pool == "MAX" else None
        if window is not None and window.is_native() and len(op.outputs) == 1:
            op.kernel = MaxPool(op.kernel, window, ShapeRule(op.source))
