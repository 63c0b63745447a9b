"""PSPNet's layers: BN, which it has from yjxiong's fork, and Interp, which it has from DeepLab."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ....core.fillers import Filler
from ....core.shapes import Shape, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats import StoredBlob
from ....formats.schema import Message, given
from ...base import Diffs, Layer, Param
from ...context import Context
from ...forms import Form, Part, tensors_of
from ...helpers import aten
from ...registry import fork_layer
from ...stock.batch_norm import normalising, torch_batch_norm
from ..affine_norm import AffineNorm, channels_of, then_scaled

BN_FIELDS = ("slope_filler", "bias_filler", "momentum", "eps", "frozen", "inverse_std")


@fork_layer("BN", block="bn_param")
class BN(AffineNorm):
    """yjxiong's and PSPNet's four blobs: a scale, a shift and moving statistics; `frozen`."""

    differs_by_fork = keeps_positions = True
    normalises_batches = makes_new_top = True
    kept_in_pickles = ("_saves_rows",)

    # The forks' loaders want their own shape: (1, C) in yjxiong's, (1, C, 1, 1) in PSPNet's.
    _saves_rows = False

    def __init__(self, spec: Message) -> None:
        settings = spec.bn_param
        self.eps: float = settings.eps
        self.momentum: float = settings.momentum
        self.frozen: bool = settings.frozen
        self.inverse_std: bool = settings.inverse_std
        self._saves_rows = self.inverse_std
        self._scale = Filler.from_message(settings.slope_filler)
        self._shift = Filler.from_message(settings.bias_filler)

    def setup(self, x: Shape) -> list[Param]:
        self.channels = channels_of(x)
        shape, multiplier = (1, self.channels, 1, 1), 0 if self.frozen else None
        spread = "running_inverse_std" if self.inverse_std else "running_var"
        start = Filler(value=float(self.frozen or self.inverse_std))
        return [
            Param("weight", shape, self._scale, multiplier=multiplier),
            Param("bias", shape, self._shift, multiplier=multiplier),
            Param("running_mean", shape, learned=False, multiplier=0),
            Param(spread, shape, start, learned=False, multiplier=0),
        ]

    def arrange_stored(self, stored: dict[int, StoredBlob]) -> dict[int, StoredBlob]:
        if 0 in stored:
            row, column = (1, self.channels), (1, self.channels, 1, 1)
            self._saves_rows = stored[0].fits(row) and not stored[0].fits(column)
        return stored

    def saved_shape(self, shape: Shape) -> Shape:
        """That of the fork which wrote the last weights that it was given."""
        return (1, self.channels) if self._saves_rows else shape

    def forward(
        self, ctx: Context, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, spread: Tensor
    ) -> Tensor:
        if self._uses_batch(ctx.training):
            y, mean, variance = self._with_batch(ctx, x, self.eps, scale, shift)
            if ctx.training:
                spread = (variance + self.eps).rsqrt() if self.inverse_std else variance
                ctx.new_state = (mean, spread)
            return y
        if self.inverse_std:
            return self._scaled(ctx, x, mean, spread, scale, shift)
        return self._with_stored(ctx, x, mean, spread, self.eps, scale, shift)

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        for kept, moment in zip(params[2:], state, strict=True):
            kept.mul_(self.momentum).add_(moment.view_as(kept), alpha=1 - self.momentum)
        return ()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return self._diffs(ctx, g, from_batch=self._uses_batch(ctx.training), scale_at=1)

    def affine(
        self, training: bool, scale: Tensor, shift: Tensor, mean: Tensor, spread: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        if self._uses_batch(training):
            return None
        terms = (
            (spread, -mean * spread) if self.inverse_std else normalising(mean, spread, self.eps)
        )
        return then_scaled(terms, scale, shift)

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form | None:
        scale, shift, mean, spread = params
        variance = spread.pow(-2) - self.eps if self.inverse_std else spread
        return torch_batch_norm(
            len(bottoms[0]), mean, variance, self.eps, 1 - self.momentum, scale, shift
        )

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        *others, variance = tensors_of(module)
        return [*others, (variance + self.eps).rsqrt() if self.inverse_std else variance]

    def _uses_batch(self, training: bool) -> bool:
        return training and not self.frozen


@fork_layer("Interp", block="interp_param")
class Interp(Layer):
    """Bilinear resizing with aligned corners, to a size, a second bottom's, or by factors."""

    bottom_count = (1, 2)
    makes_new_top = True

    def __init__(self, spec: Message) -> None:
        settings = spec.interp_param
        self.pad_beg: int = settings.pad_beg
        self.pad_end: int = settings.pad_end
        if max(self.pad_beg, self.pad_end) > 0:
            raise DefinitionError("pad_beg and pad_end crop, and must not be above 0")
        # What the file gives counts, whatever its value. One factor beats a size, which beats both.
        factors = given(settings, "shrink_factor", "zoom_factor")
        self.size: Shape | None = None
        has_size = len(given(settings, "height", "width")) == 2
        if len(spec.bottom) == 2:
            if factors or has_size:
                raise DefinitionError("a second bottom gives the size; remove its size and factors")
            return
        if len(factors) != 1 and has_size:
            self.size = (settings.height, settings.width)
        elif factors:
            self.shrink_factor: int = settings.shrink_factor
            self.zoom_factor: int = settings.zoom_factor
        else:
            raise DefinitionError(
                "give shrink_factor, zoom_factor, or both height and width, or a second bottom"
            )
        if min(self.size or (self.shrink_factor, self.zoom_factor)) < 1:
            raise DefinitionError("its size and its factors must be above 0")

    def reshape(self, x: Shape, *like: Shape) -> list[Shape]:
        for shape in (x, *like):
            require_axes(shape, 4)
        if min(self._cropped(x)) < 1:
            raise ShapeError(f"pad_beg and pad_end leave nothing of shape {show(x)}")
        return [(*x[:2], *self._output_size(x, *like))]

    def forward(self, ctx: Context, x: Tensor, *like: Tensor) -> Tensor:
        size = self._output_size(x.shape, *(other.shape for other in like))
        if self.pad_beg or self.pad_end:
            kept = slice(-self.pad_beg, self.pad_end or None)
            x = x[:, :, kept, kept]
        return F.interpolate(x, size, mode="bilinear", align_corners=True)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x = ctx.shapes[0]
        diff: Tensor = aten.upsample_bilinear2d_backward(
            g, g.shape[2:], (*x[:2], *self._cropped(x)), True
        )
        margins = (-self.pad_beg, -self.pad_end)
        return [F.pad(diff, margins * 2) if any(margins) else diff, None][: len(ctx.needs)]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        margins = (self.pad_beg, self.pad_end, self.pad_beg, self.pad_end)

        def resized(x: Tensor, size: Sequence[int]) -> Tensor:
            return F.interpolate(x, size, mode="bilinear", align_corners=True)

        if len(bottoms) == 2:
            return lambda x, like: resized(
                F.pad(x, margins) if any(margins) else x, [like.shape[2], like.shape[3]]
            )
        cut: list[Part] = [nn.ZeroPad2d(margins)] if any(margins) else []
        if self.size:
            return [*cut, nn.Upsample(self.size, mode="bilinear", align_corners=True)]
        return [*cut, lambda x: resized(x, [self._zoomed(x.shape[2]), self._zoomed(x.shape[3])])]

    def _cropped(self, x: Shape) -> list[int]:
        return [size + self.pad_beg + self.pad_end for size in x[2:]]

    def _output_size(self, x: Shape, like: Shape = ()) -> list[int]:
        return list(like[2:] or self.size or map(self._zoomed, self._cropped(x)))

    def _zoomed(self, side: int) -> int:
        return (side - 1) // self.shrink_factor * self.zoom_factor + 1
