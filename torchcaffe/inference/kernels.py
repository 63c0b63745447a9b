"""What a program's operations run."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import CaffeError
from ..layers import Layer
from ..layers.base import as_tuple
from ..layers.tracing import in_row_order
from ..module import LayerModule
from ..module.layer import is_unwatched
from ..shapes import Shape


class Kernel(nn.Module):
    makes_new_top = False  # as for a Layer
    spare: Sequence[int] = ()  # the inputs that it may overwrite
    trusts_finite = False  # whether `finite` makes a difference to it

    def run(self, inputs: Sequence[Tensor], finite: bool) -> Sequence[Tensor]:
        """Unless `finite`, the inputs may hold NaN or infinities."""
        raise NotImplementedError


class Unchanged(Kernel):
    """A layer of the model, or whatever module a user put in its place."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.layer = module.layer if is_unwatched(module) else None
        self.makes_new_top = self.layer is not None and self.layer.makes_new_top
        self.input_dtype: torch.dtype | None = None

    def run(self, inputs: Sequence[Tensor], finite: bool) -> Sequence[Tensor]:
        module = self._modules["module"]
        if self.input_dtype:
            inputs = [x.to(self.input_dtype) for x in inputs]
        if self.layer is not None and isinstance(module, LayerModule):
            return module._tops(inputs, None, () if torch.compiler.is_compiling() else self.spare)
        return as_tuple(self.module(*in_row_order(inputs)))


class Overwritten(Kernel):
    """A blob after an in-place layer has written through another view of its memory."""

    def run(self, inputs: Sequence[Tensor], finite: bool) -> Sequence[Tensor]:
        before, written = inputs
        return (written.reshape(before.shape),)


class ShapeRule:
    """A layer's check of its bottoms, for a kernel that has taken over its arithmetic."""

    def __init__(self, module: LayerModule) -> None:
        self._layer: Layer = module.layer
        self._label = module._label

    def top(self, *bottoms: Shape) -> Shape:
        try:
            return self._layer.reshape(*map(tuple, bottoms))[0]
        except CaffeError as error:
            raise type(error)(f"{self._label}: {error}") from None
