"""Local response normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import DefinitionError
from ..formats.schema import Message, enum_name
from ..shapes import Shape, require_axes
from .base import Context, Layer
from .registry import register_layer


@register_layer("LRN")
class LRN(Layer):
    """x * (k + alpha * mean of x² nearby)^-beta, across channels or within one."""

    reads_inputs = True

    def __init__(self, spec: Message) -> None:
        settings = spec.lrn_param
        self.local_size: int = settings.local_size
        if self.local_size % 2 == 0:
            raise DefinitionError(f"local_size must be odd, not {self.local_size}")
        self.alpha: float = settings.alpha
        self.beta: float = settings.beta
        self.norm_region = enum_name(settings, "norm_region")
        self._across = self.norm_region == "ACROSS_CHANNELS"
        self.k: float = settings.k if self._across else 1.0  # within a channel Caffe ignores k
        self.reads_tops = self.writes_all_diffs = self._across

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        base = self._window_sum(x * x) * self._weight() + self.k
        ctx.save(base)
        return x * self._power(base)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, base = ctx.inputs[0], ctx.saved[0]
        factor = self._power(base)
        y = ctx.tops[0] if self._across else x * factor
        spread = self._window_sum(g * y / base)
        return torch.addcmul(g * factor, x, spread, value=-2 * self.beta * self._weight())

    def _weight(self) -> float:
        return self.alpha / (self.local_size if self._across else self.local_size**2)

    def _power(self, base: Tensor) -> Tensor:
        if self.beta != 0.75:
            return base.pow(-self.beta)
        root = base.rsqrt()  # the usual beta needs only square roots, which are far faster
        return root * root.sqrt()

    def _window_sum(self, x: Tensor) -> Tensor:
        half = self.local_size // 2
        if not self._across:
            return F.avg_pool2d(x, self.local_size, 1, half) * self.local_size**2
        padded = F.pad(x, (0, 0, 0, 0, half, half))
        total = padded.narrow(1, 0, x.shape[1]).clone()
        for start in range(1, self.local_size):
            total += padded.narrow(1, start, x.shape[1])
        return total
