"""The base of layers that choose among boxes."""

from typing import Any

import torch
from torch import Tensor

from ....errors import ConversionError
from ....kernels.modes import is_exporting
from ...base import Diffs, Layer, Tops
from ...context import Context


class ChoosesBoxes(Layer):
    """How many rows its tops have depends on the values, and they pass no gradient."""

    shapes_depend_on_values = True
    allows_in_place = False
    constant_tops: tuple[int, ...] = (0, 1)

    def choose(self, /, *bottoms: Any, **unused: Any) -> Tops:
        """Compute the tops, from bottoms that are at least float32."""
        raise NotImplementedError

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tops:
        if is_exporting():
            raise ConversionError(
                "the number of its boxes depends on the values, so it cannot be exported; export "
                "up to its bottoms, with load(..., outputs=[...])"
            )
        if bottoms[0].is_meta:
            return [bottoms[0].new_empty(shape) for shape in self.reshape(*ctx.shapes)]
        choose = self.choose
        if torch.compiler.is_compiling():  # which would start anew for each number of boxes
            choose = torch.compiler.disable(choose)
        wide = torch.promote_types(bottoms[0].dtype, torch.float32)
        return choose(*(bottom.to(wide) for bottom in bottoms))

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Diffs:
        return None
