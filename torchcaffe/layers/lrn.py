"""Local response normalisation."""

import torch.nn.functional as F
from torch import Tensor

from ..errors import DefinitionError
from ..formats.schema import Message, enum_name
from ..shapes import Shape, require_axes
from .base import Context, Layer
from .registry import register_layer
from .tracing import is_eager_on_cpu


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
        base = self._window_sum(x * x).mul_(self._weight()).add_(self.k)
        ctx.save(base)
        return self._power(base).mul_(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, base = ctx.inputs[0], ctx.saved[0]
        factor = self._power(base)
        y = ctx.tops[0] if self._across else x * factor
        spread = self._window_sum((y * g).div_(base))
        return (factor * g).addcmul_(x, spread, value=-2 * self.beta * self._weight())

    def _weight(self) -> float:
        return self.alpha / (self.local_size if self._across else self.local_size**2)

    def _power(self, base: Tensor) -> Tensor:
        if self.beta != 0.75:
            return base.pow(-self.beta)
        root = base.rsqrt()  # the usual beta needs only square roots, which are far faster
        return root.sqrt().mul_(root)

    def _window_sum(self, x: Tensor) -> Tensor:
        half, channels = self.local_size // 2, x.shape[1]
        if not self._across:
            return F.avg_pool2d(x, self.local_size, 1, half) * self.local_size**2
        if is_eager_on_cpu(x):
            total = x.clone()
            for shift in range(1, min(half + 1, channels)):
                total[:, shift:].add_(x[:, :-shift])
                total[:, :-shift].add_(x[:, shift:])
            return total
        padded = F.pad(x, (0, 0, 0, 0, half, half))
        total = padded.narrow(1, 0, channels).clone()
        for start in range(1, self.local_size):
            total += padded.narrow(1, start, channels)
        return total
