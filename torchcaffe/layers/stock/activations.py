"""Activation functions."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.fillers import Filler
from ...core.shapes import Shape, count, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ...kernels import elementwise
from ...kernels.onednn import Kernel, Rectifier
from ..base import Diffs, Layer, Param
from ..context import Context
from ..forms import Form, holding
from ..helpers import aten, largest_of
from ..registry import stock_layer


class _ReadsBottom(Layer):
    """Backward reads the bottom. In place, that is the layer's own result."""

    reads_inputs = True
    reads_own_overwrite = True
    mixed_precision = "any"


@stock_layer("ReLU")
class ReLU(_ReadsBottom):
    """With `negative_slope`, which is also the gradient at 0."""

    keeps_positions = True
    makes_new_top = trusts_finite = True

    def __init__(self, spec: Message) -> None:
        self.negative_slope: float = spec.relu_param.negative_slope

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if self.negative_slope:
            return F.leaky_relu(x, self.negative_slope)
        # Caffe multiplies even by a slope of 0, so -inf gives NaN. Adding 0 turns -0 into 0.
        return x.relu() if ctx.finite else F.leaky_relu(x, 0.0) + 0

    def kernel(self, ctx: Context, x: Tensor) -> Kernel:
        return elementwise.rectifier(
            x, self.negative_slope, bool(ctx.spare), ctx.finite, ctx.any_zero
        )

    def as_rectifier(self) -> Rectifier:
        return Rectifier(self.negative_slope)

    def top_bound(self, largest: float) -> float:
        return largest * max(1, abs(self.negative_slope))

    def keeps_signs(self) -> bool:
        return self.negative_slope >= 0

    def reads_signs(self) -> bool:
        return True

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x = ctx.inputs[0]
        diff = aten.leaky_relu_backward(g, x, self.negative_slope, False)
        return torch.where(x.isnan(), 0, diff) if self.negative_slope else diff

    def describe(self) -> dict[str, object]:
        return super().describe() if self.negative_slope else {}

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.LeakyReLU(self.negative_slope) if self.negative_slope else nn.ReLU()


@stock_layer("PReLU")
class PReLU(Layer):
    """A learned slope for each channel, or one with `channel_shared`."""

    keeps_positions = True
    reads_inputs = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        settings = spec.prelu_param
        self.channel_shared: bool = settings.channel_shared
        given = settings.HasField("filler")
        self._filler = Filler.from_message(settings.filler) if given else Filler(value=0.25)

    def setup(self, x: Shape) -> list[Param]:
        self._slope_shape = () if self.channel_shared else x[1:2]
        return [Param("weight", self._slope_shape, self._filler)]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, count(stored.get(0, ())))]

    def reshape(self, x: Shape) -> list[Shape]:
        if len(x) < 2 or not (self.channel_shared or x[1:2] == self._slope_shape):
            raise ShapeError(
                f"the bottom has shape {show(x)}, but needs a channel axis that matches the "
                f"slopes' shape {show(self._slope_shape)}"
            )
        return [x]

    def forward(self, ctx: Context, x: Tensor, slope: Tensor) -> Tensor:
        return F.prelu(x, slope)

    def kernel(self, ctx: Context, x: Tensor, slope: Tensor) -> Kernel | None:
        is_simple = ctx.fixed_params and x.dtype == slope.dtype
        return elementwise.fixed_prelu(x, slope) if is_simple else None

    def top_bound(self, largest: float, slope: Tensor) -> float:
        return largest * (1 + largest_of(slope))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, slope = ctx.inputs
        dx = dw = None
        if ctx.needs[0]:
            dx = g * torch.where(x > 0, 1, slope.reshape(-1, *[1] * (x.dim() - 2)) * (x <= 0))
        if ctx.needs[1]:
            terms = g * x * (x <= 0)
            dw = terms.sum() if self.channel_shared else terms.sum([0, *range(2, x.dim())])
        return dx, dw

    def as_torch(self, bottoms: Sequence[Shape], slope: Tensor) -> Form:
        return holding(nn.PReLU(slope.numel()), weight=slope)


@stock_layer("ELU")
class ELU(_ReadsBottom):
    """x above 0, else alpha * (exp(x) - 1)."""

    keeps_positions = True
    reads_tops = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        self.alpha: float = spec.elu_param.alpha

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, y = ctx.inputs[0], ctx.tops[0]
        return g * ((x > 0) + (y + self.alpha) * (x <= 0))

    def keeps_signs(self) -> bool:
        return self.alpha >= 0

    def reads_signs(self) -> bool:
        return True

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.ELU(self.alpha)


@stock_layer("Sigmoid")
class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    keeps_positions = True
    reads_tops = makes_new_top = True
    mixed_precision = "any"

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.sigmoid()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return aten.sigmoid_backward(g, ctx.tops[0])

    def kernel(self, ctx: Context, x: Tensor) -> Kernel | None:
        return (lambda _, x: x.sigmoid_()) if ctx.spare else None

    def top_bound(self, largest: float) -> float:
        return largest + 1

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Sigmoid()


@stock_layer("TanH")
class TanH(Layer):
    """The hyperbolic tangent."""

    keeps_positions = True
    reads_tops = makes_new_top = True
    mixed_precision = "any"

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.tanh()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return aten.tanh_backward(g, ctx.tops[0])

    def kernel(self, ctx: Context, x: Tensor) -> Kernel | None:
        return (lambda _, x: x.tanh_()) if ctx.spare else None

    def top_bound(self, largest: float) -> float:
        return largest + 1

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Tanh()


@stock_layer("BNLL")
class BNLL(_ReadsBottom):
    """log(1 + exp(x))."""

    keeps_positions = True

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.softplus(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * ctx.inputs[0].sigmoid()

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Softplus()


@stock_layer("Clip")
class Clip(_ReadsBottom):
    """Limits x to `min` and `max`. The gradient passes at the bounds."""

    keeps_positions = True
    newer_than_1_0 = True

    def __init__(self, spec: Message) -> None:
        if not (spec.clip_param.HasField("min") and spec.clip_param.HasField("max")):
            raise DefinitionError("clip_param needs both min and max")
        self.min: float = spec.clip_param.min
        self.max: float = spec.clip_param.max

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        y = x.clamp(max=self.max)
        return torch.where(y > self.min, y, self.min)  # Caffe's comparison turns NaN into min

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x = ctx.inputs[0]
        return g * ((x >= self.min) & (x <= self.max))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if self.min < self.max:
            return nn.Hardtanh(self.min, self.max)
        return lambda x: torch.full_like(x, self.min)


@stock_layer("Swish")
class Swish(Layer):
    """x * sigmoid(beta * x)."""

    keeps_positions = True
    reads_tops = newer_than_1_0 = True

    def __init__(self, spec: Message) -> None:
        self.beta: float = spec.swish_param.beta

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        gate = (x if self.beta == 1 else self.beta * x).sigmoid()
        ctx.save(gate)
        return x * gate

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        scaled = self.beta * ctx.tops[0]
        return g * (scaled + ctx.saved[0] * (1 - scaled))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.SiLU() if self.beta == 1 else lambda x: x * torch.sigmoid(self.beta * x)
