"""Normalisation by channel with a scale and a shift, which several forks' layers share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.shapes import Shape, count, show
from ...errors import ShapeError
from ...kernels.normalisation import batch_gradients
from ..base import Layer
from ..context import Context
from ..helpers import differ_only_in_ones, per_channel


class AffineNorm(Layer):
    """The base of such layers. Parameters may have any shape that holds one value a channel."""

    mixed_precision = "any"
    channels: int

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, count(stored.get(0, ())))]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return differ_only_in_ones(stored, wanted)

    def reshape(self, x: Shape) -> list[Shape]:
        if channels_of(x) != self.channels:
            raise ShapeError(
                f"the bottom has shape {show(x)}, but the weights are for {self.channels} channels"
            )
        return [x]

    def _with_stored(
        self, ctx: Context, x: Tensor, mean: Tensor, variance: Tensor, eps: float, *affine: Tensor
    ) -> Tensor:
        """`affine` is the scale, then the shift if there is one."""
        mean, variance = mean.flatten(), variance.flatten()
        if any(ctx.needs):
            return self._scaled(ctx, x, mean, (variance + eps).rsqrt(), *affine)
        shift = affine[1].flatten() if len(affine) > 1 else None
        return torch.batch_norm(x, affine[0].flatten(), shift, mean, variance, False, 0, eps, False)

    def _with_batch(
        self, ctx: Context, x: Tensor, eps: float, *affine: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The top, and the batch's mean and biased variance."""
        mean = x.mean(_other_axes(x))
        variance = (x - per_channel(mean, x)).square().mean(_other_axes(x))
        return self._scaled(ctx, x, mean, (variance + eps).rsqrt(), *affine), mean, variance

    def _scaled(
        self, ctx: Context, x: Tensor, mean: Tensor, inverse_std: Tensor, *affine: Tensor
    ) -> Tensor:
        mean, inverse_std, scale = mean.flatten(), inverse_std.flatten(), affine[0].flatten()
        if any(ctx.needs):
            ctx.save(x, mean.clone(), inverse_std.clone(), scale.clone())
        centred, factor = x - per_channel(mean, x), per_channel(inverse_std * scale, x)
        return (
            per_channel(affine[1], x).addcmul(centred, factor) if affine[1:] else centred * factor
        )

    def _diffs(
        self, ctx: Context, g: Tensor, from_batch: bool, scale_at: int
    ) -> list[Tensor | None]:
        """A diff for each input. The scale is input `scale_at`, and any shift follows it."""
        x, mean, inverse_std, scale = ctx.saved
        g, axes = g.reshape_as(x), _other_axes(x)
        needs = (ctx.needs[0], ctx.needs[scale_at], any(ctx.needs[scale_at + 1 : scale_at + 2]))
        if from_batch:
            found = batch_gradients(g, x, mean, inverse_std, scale, needs)
        else:
            found = (
                g * per_channel(inverse_std * scale, g) if needs[0] else None,
                (g * (x - per_channel(mean, x))).sum(axes) * inverse_std if needs[1] else None,
                g.sum(axes) if needs[2] else None,
            )
        diffs: list[Tensor | None] = [None] * len(ctx.needs)
        for index, need, diff in zip((0, scale_at, scale_at + 1), needs, found, strict=True):
            if need:
                diffs[index] = diff.reshape(ctx.shapes[index])
        return diffs


def then_scaled(terms: tuple[Tensor, Tensor], *affine: Tensor) -> tuple[Tensor, Tensor]:
    """`Layer.affine` for those terms, followed by a scale and any shift."""
    factor, offset = (term * affine[0] for term in terms)
    return factor, offset + affine[1] if affine[1:] else offset


def channels_of(x: Shape) -> int:
    if len(x) < 2:
        raise ShapeError(f"the bottom needs a channel axis, but has shape {show(x)}")
    return x[1]


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]
