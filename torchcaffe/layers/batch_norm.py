"""BatchNorm."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ShapeError
from ..formats.schema import Message, optional
from ..shapes import Shape, count, show
from .base import Context, Layer, Param, aten, per_channel
from .registry import register_layer
from .tracing import at_least, is_eager_on_cpu


class SummedStatistics(Layer):
    """A layer whose first three parameters are the sums of means, of variances and of weights."""

    def __init__(self, spec: Message) -> None:
        settings = spec.batch_norm_param
        self.eps: float = settings.eps
        self.moving_average_fraction: float = settings.moving_average_fraction
        self.use_global_stats: bool | None = optional(settings, "use_global_stats")

    def uses_stored(self, training: bool) -> bool:
        return not training if self.use_global_stats is None else self.use_global_stats

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        for total, term in zip(params[:3], (*state, torch.ones_like(params[2])), strict=True):
            total.mul_(self.moving_average_fraction).add_(term)
        return ()


@register_layer("BatchNorm")
class BatchNorm(SummedStatistics):
    """Batch or stored statistics, kept as sums over a weight. A Scale layer adds gamma and beta."""

    writes_all_diffs = makes_new_top = True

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
        if self.uses_stored(ctx.training):
            mean, variance = statistics(mean_sum, variance_sum, weight_sum)
            if ctx.needs[0]:
                ctx.save((variance + self.eps).rsqrt())
            arguments = (values, None, None, mean, variance, False, 0.0, self.eps)
            if 0 in ctx.spare and x.dim() > 1:
                y = torch.native_batch_norm(*arguments, out=(x, x.new_empty(0), x.new_empty(0)))[0]
            else:
                y = torch.batch_norm(*arguments, False)
        else:
            axes = [0, *range(2, values.dim())]
            values = values.to(mean_sum.dtype)  # under autocast, statistics stay in float32
            mean = values.mean(axes)
            centred = values - per_channel(mean, values)
            variance = centred.square().mean(axes)
            inverse_std = (variance + self.eps).rsqrt()
            y = centred * per_channel(inverse_std, values)
            ctx.save(inverse_std, centred)
            samples = values.numel() // self.channels
            ctx.new_state = (mean, variance * samples / at_least(samples - 1, 1))
        return y if x.dim() > 1 else y[:, 0]

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        inverse_std = ctx.saved[0]
        if self.uses_stored(ctx.training):
            return g * per_channel(inverse_std, g)
        centred = ctx.saved[1]
        diff = batch_gradients(g.reshape_as(centred), centred, None, inverse_std, _ONLY_X)[0]
        return diff.reshape_as(g)

    def describe(self) -> dict[str, object]:
        mode = {} if self.use_global_stats is None else {"use_global_stats": self.use_global_stats}
        return {"channels": self.channels, "eps": self.eps, **mode}


_ONLY_X = (True, False, False)


def statistics(mean_sum: Tensor, variance_sum: Tensor, weight_sum: Tensor) -> tuple[Tensor, Tensor]:
    """The stored mean and variance; zeros where nothing was summed."""
    share = weight_sum.reciprocal().masked_fill(weight_sum == 0, 0)
    return mean_sum * share, variance_sum * share


def batch_gradients(
    g: Tensor, centred: Tensor, scale: Tensor | None, inverse_std: Tensor, needs: Sequence[bool]
) -> Sequence[Any]:
    """The diffs of the bottom, the scale and the bias, under the batch's own statistics."""
    # Given channels_last and an axis of size 1, torch's kernel mixes the layouts up, silently.
    last = is_eager_on_cpu(g) and g.dim() == 4 and 1 not in g.shape and centred.stride(1) == 1
    layout = torch.channels_last if last else torch.contiguous_format
    g, centred = (x.contiguous(memory_format=layout) for x in (g, centred))
    moments = (torch.zeros_like(inverse_std), inverse_std)
    return aten.native_batch_norm_backward(
        g, centred, scale, None, None, *moments, True, 0.0, needs
    )


def _channels(x: Shape) -> int:
    if not x:
        raise ShapeError("the bottom needs at least one axis")
    return x[1] if len(x) > 1 else 1
