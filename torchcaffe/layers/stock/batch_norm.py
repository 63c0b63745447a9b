"""BatchNorm."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ...core.shapes import Shape, count, show
from ...errors import ShapeError
from ...formats.schema import Message, optional
from ...kernels import normalisation
from ...kernels.onednn import Kernel
from ..base import Layer, Normaliser, Param
from ..context import Context
from ..forms import Form, holding
from ..helpers import at_least, per_channel
from ..registry import stock_layer


class SummedStatistics(Layer):
    """A layer whose first three parameters are the sums of means, of variances and of weights."""

    normalises_batches = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        settings = spec.batch_norm_param
        self.eps: float = settings.eps
        self.moving_average_fraction: float = settings.moving_average_fraction
        # Caffe's default of 0.999 suits its long runs; in a short one the statistics would lag.
        fraction = optional(settings, "moving_average_fraction")
        self._momentum: float = 0.1 if fraction is None else round(1 - fraction, 6)
        self.use_global_stats: bool | None = optional(settings, "use_global_stats")

    def uses_stored(self, training: bool) -> bool:
        return not training if self.use_global_stats is None else self.use_global_stats

    def following_the_mode(self) -> "SummedStatistics":
        free = copy.copy(self)
        free.use_global_stats = None
        return free

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        for total, term in zip(params[:3], (*state, torch.ones_like(params[2])), strict=True):
            total.mul_(self.moving_average_fraction).add_(term)
        return ()


@stock_layer("BatchNorm")
class BatchNorm(SummedStatistics):
    """Batch or stored statistics, kept as sums over a weight. A Scale layer adds gamma and beta."""

    differs_by_fork = keeps_positions = True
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
                ctx.save((variance + self.eps).rsqrt(), constant=True)
            y = torch.batch_norm(values, None, None, mean, variance, False, 0.0, self.eps, False)
        else:
            axes = [0, *range(2, values.dim())]
            mean = values.mean(axes)
            centred = values - per_channel(mean, values)
            variance = centred.square().mean(axes)
            inverse_std = (variance + self.eps).rsqrt()
            y = centred * per_channel(inverse_std, values)
            ctx.save(inverse_std, mean, values)
            samples = values.numel() // self.channels
            ctx.new_state = (mean.clone(), variance * samples / at_least(samples - 1, 1))
        return y if x.dim() > 1 else y[:, 0]

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        if self.uses_stored(ctx.training):
            return g * per_channel(ctx.saved[0], g)
        inverse_std, mean, x = ctx.saved
        diffs = normalisation.batch_gradients(g.reshape_as(x), x, mean, inverse_std, None, _ONLY_X)
        return diffs[0].reshape_as(g)

    def kernel(self, ctx: Context, x: Tensor, *sums: Tensor) -> Kernel | None:
        in_place = ctx.spare and x.is_cpu and x.dim() > 1 and not ctx.needs[0]
        if not (in_place and self.uses_stored(ctx.training)):
            return None
        return lambda _, x, *sums: normalisation.normalise_in_place(x, *statistics(*sums), self.eps)

    def affine(self, training: bool, *sums: Tensor) -> tuple[Tensor, Tensor] | None:
        return normalising(*statistics(*sums), self.eps) if self.uses_stored(training) else None

    def as_normaliser(self, training: bool) -> Normaliser:
        return Normaliser(self.eps, self.moving_average_fraction, self.uses_stored(training))

    def describe(self) -> dict[str, object]:
        mode = {} if self.use_global_stats is None else {"use_global_stats": self.use_global_stats}
        return {"channels": self.channels, "eps": self.eps, **mode}

    def as_torch(self, bottoms: Sequence[Shape], *sums: Tensor) -> Form | None:
        rank = len(bottoms[0])
        norm = torch_batch_norm(max(rank, 2), *statistics(*sums), self.eps, self._momentum)
        return [lambda x: x[:, None], norm, lambda x: x[:, 0]] if norm and rank == 1 else norm

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        mean, variance = module.get_buffer("running_mean"), module.get_buffer("running_var")
        return mean, variance, mean.new_ones(1)


_ONLY_X = (True, False, False)


def statistics(mean_sum: Tensor, variance_sum: Tensor, weight_sum: Tensor) -> tuple[Tensor, Tensor]:
    """The stored mean and variance; zeros where nothing was summed."""
    share = weight_sum.reciprocal().masked_fill(weight_sum == 0, 0)
    return mean_sum * share, variance_sum * share


def torch_batch_norm(
    rank: int, mean: Tensor, variance: Tensor, eps: float, momentum: float = 0.1, *affine: Tensor
) -> nn.Module | None:
    """The stock module for bottoms of that rank. `affine` is a scale and a shift."""
    kind = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(rank)
    if kind is None:
        return None
    norm = kind(mean.numel(), eps, momentum, bool(affine), device=mean.device)
    learned = dict(zip(("weight", "bias"), affine, strict=False))
    return holding(norm, running_mean=mean, running_var=variance, **learned)


def normalising(mean: Tensor, variance: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The factor and the offset that take those statistics out."""
    factor = (variance + eps).rsqrt()
    return factor, -mean * factor


def _channels(x: Shape) -> int:
    if not x:
        raise ShapeError("the bottom needs at least one axis")
    return x[1] if len(x) > 1 else 1
