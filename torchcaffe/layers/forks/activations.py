"""ReLU6 and Mish, which many forks have."""

import torch.nn.functional as F
from torch import Tensor

from ...formats.schema import Message
from ..base import Context, Layer, aten
from ..registry import register_layer


@register_layer("ReLU6")
class ReLU6(Layer):
    """ReLU with `negative_slope`, cut off at 6."""

    reads_inputs = True
    reads_own_overwrite = True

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

    def describe(self) -> dict[str, object]:
        return super().describe() if self.negative_slope else {}


@register_layer("Mish")
class Mish(Layer):
    """x * tanh(softplus(x))."""

    reads_inputs = True

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.mish(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        diff: Tensor = aten.mish_backward(g, ctx.inputs[0])
        return diff
