"""The two layers named L1Loss, and FlowNet's LpqLoss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, count, legacy_shape, require_same, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, given
from ...base import Diffs
from ...context import Context
from ...forms import Form
from ...plain import flow as plain
from ...registry import fork_layer
from ...stock.loss import Loss
from ..choices import StoredBlobs, fork_clue


@fork_layer("L1Loss", block="l1_loss_param")
class L1Loss(Loss):
    """NVIDIA's and IDN's: sum(|a - b|) / N, element by element whatever the shapes."""

    refused_bottoms = unforced_bottoms = ()

    def reshape(self, a: Shape, b: Shape) -> list[Shape]:
        self._require_same_batch(a, b)
        if count(a[1:]) != count(b[1:]):
            raise ShapeError(f"the bottoms must have one count, but have {show(a)} and {show(b)}")
        return [()]

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        difference = a - b.reshape(a.shape)
        ctx.save(difference)
        return difference.abs().sum() / a.shape[0]

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        diff = ctx.saved[0].sign() * (g / ctx.shapes[0][0])
        return diff, -diff.reshape(ctx.shapes[1]) if ctx.needs[1] else None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.L1Loss()


class _FlowLoss(Loss):
    """A sum over a - b, or over a alone, in which NaN marks what is not known and counts as 0."""

    bottom_count = (1, 2)
    refused_bottoms = unforced_bottoms = ()

    def _read_scaling(self, settings: Message) -> None:
        self.normalize_by_num_entries: bool = settings.normalize_by_num_entries
        self.l2_prescale_by_channels: bool = settings.l2_prescale_by_channels

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        require_same(bottoms)
        legacy_shape(bottoms[0])
        return [()]

    def forward(self, ctx: Context, a: Tensor, *b: Tensor) -> Tensor:
        difference = (a - b[0] if b else a).reshape(legacy_shape(a.shape))
        known = ~difference.isnan()
        items, channels = difference.shape[:2]
        by_entries = self.normalize_by_num_entries
        divisor = known.sum().to(a.dtype) / channels if by_entries else items
        terms, slopes = self._terms(difference.where(known, 0), any(ctx.needs))
        if slopes is not None:
            ctx.save((slopes / divisor).where(known, 0))
        return terms.sum() / divisor

    def _terms(self, difference: Tensor, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def _channel_weight(self, difference: Tensor) -> float:
        return 1 / difference.shape[1] if self.l2_prescale_by_channels else 1

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        diff = (ctx.saved[0] * g).reshape(ctx.shapes[0])
        return [diff, *(-diff if need else None for need in ctx.needs[1:])]


def _sign(x: Tensor) -> Tensor:
    """The fork's, which is -1 at 0."""
    return (x > 0).to(x.dtype) * 2 - 1


@fork_layer("L1Loss", lambda spec: spec.HasField("l1_loss_param") or len(spec.bottom) == 1)
class FlowL1Loss(_FlowLoss):
    """FlowNet's: skips NaN; `l2_per_location` sums the pixels' lengths; `plateau`."""

    def __init__(self, spec: Message) -> None:
        settings = spec.l1_loss_param
        self._read_scaling(settings)
        self.l2_per_location: bool = settings.l2_per_location
        self.epsilon: float = settings.epsilon
        self.power: float = settings.power
        self.plateau: float = max(settings.plateau, 0)

    def _terms(self, difference: Tensor, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
        if not self.l2_per_location:
            counts = difference.abs() >= self.plateau
            return difference.abs() * counts, _sign(difference) * counts if with_slopes else None
        weight = self._channel_weight(difference)
        squares = difference.square().sum(1, keepdim=True) * weight
        counts = squares >= self.plateau**2
        base = squares * counts + self.epsilon
        slopes = torch.where(counts, 2 * weight * self.power * base ** (self.power - 1), 0)
        return base**self.power, slopes * difference if with_slopes else None


@fork_layer("LpqLoss", block="lpq_loss_param")
class LpqLoss(_FlowLoss):
    """FlowNet's: sums each pixel's (sum((|a - b| + p_epsilon)^p) + q_epsilon)^q."""

    def __init__(self, spec: Message) -> None:
        settings = spec.lpq_loss_param
        self._read_scaling(settings)
        starts = list(settings.pq_episode_starts_at_iter) or [0]
        if (len(settings.p), len(settings.q), starts) != (1, 1, [0]):
            raise DefinitionError(
                "give one p and one q, from iteration 0; for a schedule, resume with other values"
            )
        self.p: float = settings.p[0]
        self.q: float = settings.q[0]
        self.p_epsilon: float = settings.p_epsilon
        self.q_epsilon: float = settings.q_epsilon

    def _terms(self, difference: Tensor, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
        weight, size = self._channel_weight(difference), difference.abs() + self.p_epsilon
        base = (size**self.p).sum(1, keepdim=True) * weight + self.q_epsilon
        if not with_slopes:
            return base**self.q, None
        outer = weight * self.p * self.q * base ** (self.q - 1)
        return base**self.q, outer * size ** (self.p - 1) * _sign(difference)


@fork_clue("L1Loss")
def _tell_l1_losses_apart(net: Message, stored: StoredBlobs) -> None:
    """Without settings the two differ only at NaN and at 0. Other layers may show the fork."""
    blocks = ("augmentation_param", "correlation_param", "l1_loss_param", "resample_param")
    if any(layer.type == "Downsample" or given(layer, *blocks) for layer in net.layer):
        for layer in net.layer:
            if layer.type == "L1Loss":
                layer.l1_loss_param.SetInParent()
