"""The small layers of FlowNet and LiteFlowNet."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, require_axes, with_size
from ....errors import DefinitionError
from ....formats.schema import Message, enum_name
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...plain import flow as plain
from ...registry import fork_layer
from .no_backward import NoBackward


@fork_layer("Eltwise", lambda spec: len(spec.bottom) == 1)
class Multiple(Layer):
    """FlowNet's, with one bottom: multiplies it by `coeff`."""

    makes_new_top = keeps_positions = True
    allows_in_place = False  # the fork would give zeros
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        settings = spec.eltwise_param
        if enum_name(settings, "operation") != "SUM":
            raise DefinitionError("PROD and MAX take 2 or more bottoms, but it has 1")
        if len(settings.coeff) > 1:
            raise DefinitionError("give one coeff for each bottom, or none")
        self.coeff: float = settings.coeff[0] if settings.coeff else 1.0

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x * self.coeff

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * self.coeff

    def top_bound(self, largest: float) -> float:
        return largest * abs(self.coeff)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: x * self.coeff


@fork_layer("ChannelNorm")
class ChannelNorm(Layer):
    """The Euclidean length of each pixel's channels."""

    reads_inputs = reads_tops = keeps_positions = True
    allows_in_place = False

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        return [with_size(x, 1, 1)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.square().sum(1, keepdim=True).sqrt()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return ctx.inputs[0] * (g / (ctx.tops[0] + 1e-9))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: torch.linalg.vector_norm(x, dim=1, keepdim=True)


@fork_layer("Grid")
class Grid(NoBackward):
    """LiteFlowNet's: the x and the y of each pixel of its bottom."""

    reads_values = allows_in_place = False

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        return [with_size(x, 1, 2)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return plain.pixel_grid(x)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.PixelGrid()


@fork_layer("NegSquare", block="negsquare_param")
class NegSquare(Layer):
    """LiteFlowNet's: -x²."""

    reads_inputs = makes_new_top = keeps_positions = True

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return -x.square()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        # The derivative. The fork multiplies by whatever the bottom's diff held before.
        return -2 * ctx.inputs[0] * g

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: -x.square()


@fork_layer("ExpMax", block="expmax_param")
class ExpMax(Layer):
    """LiteFlowNet's: Exp of each value less the largest of its pixel's channels."""

    reads_tops = keeps_positions = True

    def __init__(self, spec: Message) -> None:
        settings = spec.expmax_param
        if settings.base != -1 and not 0 < settings.base < math.inf:
            raise DefinitionError("base must be above 0, or -1 for e")
        log_base = 1.0 if settings.base == -1 else math.log(settings.base)
        self.scale: float = log_base * settings.scale
        self.shift: float = log_base * settings.shift

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        x = x - x.amax(1, keepdim=True)
        return (x if (self.scale, self.shift) == (1, 0) else x * self.scale + self.shift).exp()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * ctx.tops[0] * self.scale  # the largest value counts as a constant

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: ((x - x.detach().amax(1, keepdim=True)) * self.scale + self.shift).exp()
