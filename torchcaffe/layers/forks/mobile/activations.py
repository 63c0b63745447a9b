"""ReLU6 and Mish, which many forks have."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.shapes import Shape
from ....formats.schema import Message
from ....kernels.modes import can_read
from ....kernels.onednn import Rectifier
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...helpers import aten
from ...registry import fork_layer


@fork_layer("ReLU6", block="relu6_param")
class ReLU6(Layer):
    """ReLU with `negative_slope`, cut off at 6."""

    keeps_positions = True
    reads_inputs = reads_own_overwrite = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.negative_slope: float = spec.relu6_param.negative_slope

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if self.negative_slope:
            return F.leaky_relu(x, self.negative_slope).clamp(max=6)
        return F.relu6(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x = ctx.inputs[0]
        diff: Tensor = aten.leaky_relu_backward(g, x, self.negative_slope, False)
        return diff * (x < 6)

    def as_rectifier(self) -> Rectifier:
        return Rectifier(self.negative_slope, 6.0)

    def top_bound(self, largest: float) -> float:
        return largest * max(1, abs(self.negative_slope))

    def keeps_signs(self) -> bool:
        return self.negative_slope >= 0

    def survives_own_overwrite(self) -> bool:
        return self.keeps_signs()

    def describe(self) -> dict[str, object]:
        return super().describe() if self.negative_slope else {}

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return (
            [nn.LeakyReLU(self.negative_slope), lambda x: x.clamp(max=6)]
            if self.negative_slope
            else nn.ReLU6()
        )


@fork_layer("Mish")
class Mish(Layer):
    """x * tanh(softplus(x))."""

    keeps_positions = True
    reads_inputs = True

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.mish(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x = ctx.inputs[0]
        if can_read(g) and not torch.is_grad_enabled():  # torch's kernel has no derivative
            return aten.mish_backward(g, x)
        gate = F.softplus(x).tanh()
        return g * (gate + x * x.sigmoid() * (1 - gate * gate))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Mish()
