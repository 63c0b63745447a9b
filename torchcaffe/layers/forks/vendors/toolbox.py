"""The layers of Intel's training toolbox."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Layer, Param
from ...context import Context
from ...forms import Form
from ...helpers import copied
from ...plain.vendors import RandomChannelScale
from ...registry import fork_layer
from ...stock.sources import Parameter


@fork_layer("GRN", block="grn_param")
class GRN(Layer):
    """Divides by sqrt(bias + the sum of squares over the channels)."""

    keeps_positions = True

    def __init__(self, spec: Message) -> None:
        self.bias: float = spec.grn_param.bias
        self.dummy_backward: bool = spec.grn_param.dummy_backward
        self.reads_inputs = self.reads_tops = not self.dummy_backward
        if not self.bias >= 0:
            raise DefinitionError("bias must be 0 or more")

    def reshape(self, x: Shape) -> list[Shape]:
        if not 2 <= len(x) <= 4:
            raise ShapeError(f"the bottom needs 2 to 4 axes, but has shape {show(x)}")
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x / self._norm(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        if self.dummy_backward:
            return g
        x, norm = ctx.inputs[0], self._norm(ctx.inputs[0])
        return (g - x * ((g * ctx.tops[0]).sum(1, keepdim=True) / norm)) / norm

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: x / self._norm(x)

    def _norm(self, x: Tensor) -> Tensor:
        return (x.square().sum(1, keepdim=True) + self.bias).sqrt()


@fork_layer("Parameter", lambda spec: spec.parameter_param.HasField("filler"))
class FilledParameter(Parameter):
    """The toolbox's, whose blob starts from a `filler`."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self._filler = Filler.from_message(spec.parameter_param.filler)

    def setup(self) -> list[Param]:
        return [Param("weight", self.shape, self._filler)]


@fork_layer("ScaleFilter", block="scale_filter_param")
class ScaleFilter(Layer):
    """In TRAIN, multiplies each channel of each item by a factor between two limits."""

    keeps_positions = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        self.min_scale: float = spec.scale_filter_param.min_scale
        self.max_scale: float = spec.scale_filter_param.max_scale
        if not self.min_scale <= self.max_scale:
            raise DefinitionError("min_scale must not be above max_scale")

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if not ctx.training:
            return copied(x)
        chance = torch.rand(*x.shape[:2], 1, 1, dtype=x.dtype, device=x.device)
        factors = self.min_scale + (self.max_scale - self.min_scale) * chance
        ctx.save(factors, constant=True)
        return x * factors

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * ctx.saved[0] if ctx.training else g

    def passes_through(self, training: bool) -> bool:
        return not training

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return RandomChannelScale(self.min_scale, self.max_scale)
