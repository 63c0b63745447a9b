"""Local response normalisation."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.shapes import Shape, require_axes
from ...errors import DefinitionError
from ...formats.schema import Message, enum_name
from ...kernels.normalisation import channel_sums, inverse_power
from ...kernels.onednn import Kernel
from ..base import Layer
from ..context import Context
from ..forms import Form
from ..plain.norms import WithinChannelNorm
from ..registry import stock_layer

_LARGE_ITEM = 2**17  # values. From here on, a whole batch's temporaries outgrow the cache


@stock_layer("LRN")
class LRN(Layer):
    """x * (k + alpha * mean of x² nearby)^-beta, across channels or within one."""

    keeps_positions = True
    reads_inputs = makes_new_top = passes_zeros = True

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
        return x * inverse_power(base, self.beta)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, base = ctx.inputs[0], ctx.saved[0]
        factor = inverse_power(base, self.beta)
        y = ctx.tops[0] if self._across else x * factor
        spread = self._window_sum(y * g / base)
        return (factor * g).addcmul(x, spread, value=-2 * self.beta * self._weight())

    def kernel(self, ctx: Context, x: Tensor) -> Kernel:
        outgrows_cache = x.is_cpu and len(x) > 1 and x[0].numel() >= _LARGE_ITEM
        return (
            self._item_by_item if outgrows_cache and not ctx.needs[0] else self._with_fewer_copies
        )

    def _item_by_item(self, ctx: Context, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        for item, place in zip(x.split(1), y.split(1), strict=True):
            torch.mul(inverse_power(self._base(item), self.beta), item, out=place)
        return y

    def _base(self, x: Tensor) -> Tensor:
        return self._window_sum(x * x).mul_(self._weight()).add_(self.k)

    def _with_fewer_copies(self, ctx: Context, x: Tensor) -> Tensor:
        base = self._base(x)
        ctx.save(base)
        return inverse_power(base, self.beta).mul_(x)

    def top_bound(self, largest: float) -> float:
        return largest if self.k >= 1 and min(self.alpha, self.beta) > 0 else math.inf

    def _weight(self) -> float:
        return self.alpha / (self.local_size if self._across else self.local_size**2)

    def _window_sum(self, x: Tensor) -> Tensor:
        if self._across:
            return channel_sums(x, self.local_size)
        return F.avg_pool2d(x, self.local_size, 1, self.local_size // 2) * self.local_size**2

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if self._across:
            return nn.LocalResponseNorm(self.local_size, self.alpha, self.beta, self.k)
        return WithinChannelNorm(self.local_size, self.alpha, self.beta)
