"""ReLU with limits, HardSwish, and Add and Mul with broadcasting."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .....core.shapes import Shape, show
from .....errors import ShapeError
from .....formats.schema import Message
from .....kernels.onednn import Rectifier
from ....base import Diffs, Layer, Param
from ....context import Context
from ....forms import Form, holding
from ....helpers import aten, largest_of
from ....plain.vendors import Multiply
from ....registry import fork_layer


def _has_limits(spec: Message) -> bool:
    settings = spec.relu_param
    return bool(settings.relu6 or settings.maximum > 0 or settings.minimum)


@fork_layer("ReLU", _has_limits)
class LimitedReLU(Layer):
    """Synopsys': cut off by `relu6` and a `maximum` above 0, then raised to any `minimum`."""

    keeps_positions = True
    reads_inputs = reads_own_overwrite = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        settings = spec.relu_param
        self.negative_slope: float = settings.negative_slope
        limits = (6.0 * settings.relu6, settings.maximum)
        self.maximum: float | None = min((limit for limit in limits if limit > 0), default=None)
        self.minimum: float | None = settings.minimum or None

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if self.negative_slope:
            return F.leaky_relu(x, self.negative_slope).clamp(*self._bounds())
        return x.clamp(*self._bounds())

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        # The fork compares the bottom with the limits, whatever the slope makes of it.
        x = ctx.inputs[0]
        diff: Tensor = aten.leaky_relu_backward(g, x, self.negative_slope, False)
        diff = diff if self.maximum is None else diff * (x < self.maximum)
        return diff if self.minimum is None else diff * (x > self.minimum)

    def as_rectifier(self) -> Rectifier | None:
        return Rectifier(self.negative_slope, self.maximum) if self.minimum is None else None

    def top_bound(self, largest: float) -> float:
        return max(largest * max(1, abs(self.negative_slope)), self.minimum or 0)

    def keeps_signs(self) -> bool:
        return self.negative_slope >= 0 and self.minimum is None

    def survives_own_overwrite(self) -> bool:
        return self.keeps_signs() or not self.negative_slope

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        low, high = self._bounds()
        if (low, high, self.negative_slope) == (0, 6, 0):
            return nn.ReLU6()
        leak = [nn.LeakyReLU(self.negative_slope)] if self.negative_slope else []
        return [*leak, lambda x: x.clamp(low, high)]

    def _bounds(self) -> tuple[float | None, float | None]:
        low = self.minimum if self.negative_slope else max(self.minimum or 0.0, 0.0)
        return low, self.maximum if None in (low, self.maximum) else max(
            low or 0, self.maximum or 0
        )


@fork_layer("HardSwish")
class HardSwish(Layer):
    """x * relu6(x + 3) / 6."""

    keeps_positions = True
    reads_inputs = makes_new_top = True
    mixed_precision = "any"

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.hardswish(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x = ctx.inputs[0]
        return torch.where(x >= 3, g, g * (x / 3 + 0.5) * (x > -3))

    def top_bound(self, largest: float) -> float:
        return 6 * largest

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Hardswish()


@fork_layer("Add")
class Add(Layer):
    """Synopsys': the sum of two bottoms, which broadcast as in NumPy."""

    bottom_count = (2, 2)
    makes_new_top = True
    allows_in_place = False
    mixed_precision = "any"

    def reshape(self, a: Shape, b: Shape) -> list[Shape]:
        return [_broadcast(a, b)]

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return [g.sum_to_size(ctx.shapes[i]) if ctx.needs[i] else None for i in (0, 1)]

    def top_bound(self, largest: float) -> float:
        return 2 * largest

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda a, b: a + b


@fork_layer("Mul", block="mul_param")
class Mul(Layer):
    """Synopsys': times a second bottom, or a blob of `mul_shape`. They broadcast as in NumPy."""

    bottom_count = (1, 2)
    reads_inputs = makes_new_top = True
    allows_in_place = False
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.mul_shape: Shape = tuple(spec.mul_param.mul_shape)

    def setup(self, x: Shape, *other: Shape) -> list[Param]:
        return [] if other else [Param("weight", self.mul_shape)]

    def guess_bottoms(self, stored: object) -> list[Shape]:
        return [self.mul_shape]

    def reshape(self, x: Shape, *other: Shape) -> list[Shape]:
        return [_broadcast(x, other[0] if other else self.mul_shape)]

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return [
            (g * ctx.inputs[1 - i]).sum_to_size(ctx.shapes[i]) if ctx.needs[i] else None
            for i in (0, 1)
        ]

    def top_bound(self, largest: float, weight: Tensor | None = None) -> float:
        return largest * (largest if weight is None else largest_of(weight))

    def as_torch(self, bottoms: Sequence[Shape], weight: Tensor | None = None) -> Form:
        if weight is None:
            return lambda a, b: a * b
        return holding(Multiply(self.mul_shape), weight=weight)


def _broadcast(a: Shape, b: Shape) -> Shape:
    pairs = list(zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ShapeError(
            f"shapes {show(a)} and {show(b)} do not broadcast: sizes must match or be 1"
        )
    return tuple(n if m == 1 else m for m, n in pairs)
