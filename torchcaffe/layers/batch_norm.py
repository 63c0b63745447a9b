"""BatchNorm."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import ShapeError
from ..formats.schema import Message, optional
from ..shapes import Shape, count, show
from .base import Context, Layer, Param, aten
from .registry import register_layer
from .tracing import at_least


@register_layer("BatchNorm")
class BatchNorm(Layer):
    """Batch or stored statistics, kept as sums over a weight. A Scale layer adds gamma and beta."""

    writes_all_diffs = True

    def __init__(self, spec: Message) -> None:
        settings = spec.batch_norm_param
        self.eps: float = settings.eps
        self.moving_average_fraction: float = settings.moving_average_fraction
        self.use_global_stats: bool | None = optional(settings, "use_global_stats")

    def setup(self, x: Shape) -> list[Param]:
        self.channels = _channels(x)
        return [
            Param("mean_sum", (self.channels,), learned=False),
            Param("variance_sum", (self.channels,), learned=False),
            Param("weight_sum", (1,), learned=False),
        ]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, count(stored.get(0, ())))]

    def reshape(self, x: Shape) -> list[Shape]:
        if _channels(x) != self.channels:
            raise ShapeError(
                f"the bottom has shape {show(x)}, but the statistics have ({self.channels})"
            )
        return [x]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        # Files from before Caffe's N-d BatchNorm hold (1, C, 1, 1).
        return max(stored, default=1) == wanted[0]

    def forward(
        self, ctx: Context, x: Tensor, mean_sum: Tensor, variance_sum: Tensor, weight_sum: Tensor
    ) -> Tensor:
        values = x if x.dim() > 1 else x[:, None]
        if self._uses_stored(ctx):
            share = torch.where(weight_sum == 0, 0, 1 / weight_sum)
            mean, variance = mean_sum * share, variance_sum * share
            if ctx.needs[0]:
                ctx.save((variance + self.eps).rsqrt())
            y = torch.batch_norm(values, None, None, mean, variance, False, 0.0, self.eps, False)
        else:
            axes = [0, *range(2, values.dim())]
            values = values.to(mean_sum.dtype)  # under autocast, statistics stay in float32
            mean = values.mean(axes)
            centred = values - _per_channel(mean, values)
            variance = centred.square().mean(axes)
            inverse_std = (variance + self.eps).rsqrt()
            y = centred * _per_channel(inverse_std, values)
            ctx.save(inverse_std, centred)
            samples = values.numel() // self.channels
            ctx.new_state = (mean, variance * samples / at_least(samples - 1, 1))
        return y if x.dim() > 1 else y[:, 0]

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        for total, term in zip(params, (*state, torch.ones_like(params[2])), strict=True):
            total.mul_(self.moving_average_fraction).add_(term)
        return ()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        inverse_std = ctx.saved[0]
        if self._uses_stored(ctx):
            return g * _per_channel(inverse_std, g)
        centred = ctx.saved[1]
        statistics = (torch.zeros_like(inverse_std), inverse_std)
        diff = aten.native_batch_norm_backward(
            g.reshape_as(centred), centred, None, None, None, *statistics, True, self.eps, _ONLY_X
        )[0]
        return diff.reshape_as(g)

    def _uses_stored(self, ctx: Context) -> bool:
        return not ctx.training if self.use_global_stats is None else self.use_global_stats

    def describe(self) -> dict[str, object]:
        mode = {} if self.use_global_stats is None else {"use_global_stats": self.use_global_stats}
        return {"channels": self.channels, "eps": self.eps, **mode}


_ONLY_X = (True, False, False)


def _channels(x: Shape) -> int:
    if not x:
        raise ShapeError("the bottom needs at least one axis")
    return x[1] if len(x) > 1 else 1


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))
