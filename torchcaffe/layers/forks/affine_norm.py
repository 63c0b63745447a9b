"""Normalisation by channel with a scale and a shift, which several forks' layers share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...errors import ShapeError
from ...shapes import Shape, count, show
from ..base import Context, Layer, differ_only_in_ones, per_channel
from ..batch_norm import batch_gradients


class AffineNorm(Layer):
    """The base of such layers. Parameters may have any shape that holds one value a channel."""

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
            return self._scaled(ctx, centre(x, mean), (variance + eps).rsqrt(), *affine)
        shift = affine[1].flatten() if len(affine) > 1 else None
        return torch.batch_norm(x, affine[0].flatten(), shift, mean, variance, False, 0, eps, False)

    def _with_batch(
        self, ctx: Context, x: Tensor, eps: float, *affine: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The top, and the batch's mean and biased variance."""
        x = x.to(affine[0].dtype)  # under autocast, statistics stay in float32
        mean = x.mean(_other_axes(x))
        centred = centre(x, mean)
        variance = centred.square().mean(_other_axes(x))
        return self._scaled(ctx, centred, (variance + eps).rsqrt(), *affine), mean, variance

    def _scaled(
        self, ctx: Context, centred: Tensor, inverse_std: Tensor, scale: Tensor, *shift: Tensor
    ) -> Tensor:
        inverse_std, scale = inverse_std.flatten(), scale.flatten()
        if any(ctx.needs):
            ctx.save(centred, inverse_std.clone(), scale.clone())
        y = centred * per_channel(inverse_std * scale, centred)
        return y + per_channel(shift[0], y) if shift else y

    def _diffs(
        self, ctx: Context, g: Tensor, from_batch: bool, scale_at: int
    ) -> list[Tensor | None]:
        """A diff for each input. The scale is input `scale_at`, and any shift follows it."""
        centred, inverse_std, scale = ctx.saved
        g = g.reshape_as(centred).to(centred.dtype)
        needs = (ctx.needs[0], ctx.needs[scale_at], any(ctx.needs[scale_at + 1 : scale_at + 2]))
        if from_batch:
            found = batch_gradients(g, centred, scale, inverse_std, needs)
        else:
            found = (
                g * per_channel(inverse_std * scale, g) if needs[0] else None,
                (g * centred).sum(_other_axes(g)) * inverse_std if needs[1] else None,
                g.sum(_other_axes(g)) if needs[2] else None,
            )
        diffs: list[Tensor | None] = [None] * len(ctx.needs)
        for index, need, diff in zip((0, scale_at, scale_at + 1), needs, found, strict=True):
            if need:
                diffs[index] = diff.reshape(ctx.shapes[index])
        return diffs


def channels_of(x: Shape) -> int:
    if len(x) < 2:
        raise ShapeError(f"the bottom needs a channel axis, but has shape {show(x)}")
    return x[1]


def centre(x: Tensor, mean: Tensor) -> Tensor:
    return x - per_channel(mean, x)


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]
