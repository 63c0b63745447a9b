"""Element-wise arithmetic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.shapes import Shape
from ...errors import DefinitionError
from ...formats.schema import Message
from ..base import Layer
from ..context import Context
from ..forms import Form
from ..registry import stock_layer


class _OfAffine(Layer):
    """A function of shift + scale * x."""

    def _read(self, settings: Message) -> None:
        self.scale: float = settings.scale
        self.shift: float = settings.shift

    def _read_base(self, settings: Message) -> None:
        self.base: float = settings.base
        if not (self.base == -1 or 0 < self.base < math.inf):
            raise DefinitionError("base must be above 0, or -1 for e")
        self._log_base = 1.0 if self.base == -1 else math.log(self.base)

    def _affine(self, x: Tensor) -> Tensor:
        x = _times(x, self.scale)
        return x + self.shift if self.shift else x


@stock_layer("Power")
class Power(_OfAffine):
    """(shift + scale * x)^power."""

    keeps_positions = True

    def __init__(self, spec: Message) -> None:
        self.power: float = spec.power_param.power
        self._read(spec.power_param)
        self._slope = self.power * self.scale
        self.reads_inputs = self._slope != 0 and self.power != 1
        self.reads_tops = self.reads_inputs and self.power != 2

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        base = self._affine(x) if self._slope else torch.full_like(x, self.shift)
        return base if self.power == 1 else base.pow(self.power)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        if self._slope == 0:
            return torch.zeros_like(g)
        if self.power == 1:
            return _times(g, self._slope)
        base = self._affine(ctx.inputs[0])
        # Caffe divides the top by the base, so a base of 0 gives NaN.
        return g * (self._slope * (base if self.power == 2 else ctx.tops[0] / base))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if not self._slope:
            return lambda x: torch.full_like(x, self.shift).pow(self.power)
        return self._affine if self.power == 1 else lambda x: self._affine(x).pow(self.power)


@stock_layer("Exp")
class Exp(_OfAffine):
    """base^(shift + scale * x)."""

    keeps_positions = True
    reads_tops = True

    def __init__(self, spec: Message) -> None:
        self._read_base(spec.exp_param)
        self._read(spec.exp_param)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return _times(self._affine(x), self._log_base).exp()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return _times(g * ctx.tops[0], self._log_base * self.scale)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: torch.exp(_times(self._affine(x), self._log_base))


@stock_layer("Log")
class Log(_OfAffine):
    """The logarithm of shift + scale * x, to `base`."""

    keeps_positions = True
    reads_inputs = True

    def __init__(self, spec: Message) -> None:
        self._read_base(spec.log_param)
        self._read(spec.log_param)
        if self.base == 1:
            raise DefinitionError("a logarithm's base cannot be 1")

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return _times(self._affine(x).log(), 1 / self._log_base)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * (self.scale / self._log_base / self._affine(ctx.inputs[0]))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: _times(torch.log(self._affine(x)), 1 / self._log_base)


@stock_layer("AbsVal")
class AbsVal(Layer):
    """|x|. Not in place."""

    keeps_positions = True
    reads_inputs = True
    allows_in_place = False

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.abs()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * ctx.inputs[0].sign()

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return torch.abs


@stock_layer("Threshold")
class Threshold(Layer):
    """1 where x > `threshold`, else 0."""

    keeps_positions = True
    refused_bottoms = constant_tops = discrete_tops = (0,)

    def __init__(self, spec: Message) -> None:
        self.threshold: float = spec.threshold_param.threshold

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return (x > self.threshold).to(x.dtype)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: (x > self.threshold).to(x.dtype)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
