"""SegNet's BN and Upsample."""

import torch
from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape, count, legacy_shape, require_axes, require_same
from ....errors import DefinitionError, UsageError, quoted
from ....formats.schema import Message, enum_name, given
from ...base import Diffs, Layer, Param, Tops
from ...context import Context
from ...registry import fork_layer
from ...stock.labels import Indices, read_indices
from ..affine_norm import AffineNorm, channels_of
from ..choices import fork_option
from .pspnet import BN_FIELDS

SEGNET_BN_FIELDS = ("bn_mode", "scale_filler", "shift_filler")
_EPS = 1e-9


@fork_option("bn_inverse_std", "a BN's last blob is 1/sqrt(variance + eps), as yjxiong's once was")
def _bn_inverse_std(layer: Message) -> None:
    if layer.type == "BN" and not given(layer.bn_param, *SEGNET_BN_FIELDS):
        layer.bn_param.inverse_std = True


@fork_layer("BN", lambda spec: bool(given(spec.bn_param, *SEGNET_BN_FIELDS)), block="bn_param")
class SegNetBN(AffineNorm):
    """SegNet's two blobs: a scale and a shift, after batch statistics unless in INFERENCE mode."""

    keeps_positions = True
    constant_tops = (1, 2)
    overwrites_param_diffs = True  # on the CPU and the GPU alike

    def __init__(self, spec: Message) -> None:
        settings = spec.bn_param
        if mixed := given(settings, *BN_FIELDS):
            raise DefinitionError(f"it mixes SegNet's settings with yjxiong's {quoted(mixed)}")
        self.bn_mode = enum_name(settings, "bn_mode")
        self.top_count = (1, 3 if self.bn_mode == "LEARN" else 1)
        self._statistics = len(spec.top) - 1  # the further tops: the mean, then the variance
        self._scale = Filler.from_message(settings.scale_filler)
        self._shift = Filler.from_message(settings.shift_filler)

    def setup(self, x: Shape) -> list[Param]:
        self.channels = channels_of(x)
        shape = (1, self.channels, 1, 1)
        return [Param("weight", shape, self._scale), Param("bias", shape, self._shift)]

    def reshape(self, x: Shape) -> list[Shape]:
        super().reshape(x)
        return [legacy_shape(x), *[(1, self.channels, 1, 1)] * self._statistics]

    def forward(self, ctx: Context, x: Tensor, scale: Tensor, shift: Tensor) -> Tops:
        x = x.reshape(legacy_shape(x.shape))
        if self.bn_mode == "INFERENCE":
            return self._scaled(
                ctx, x, torch.zeros_like(scale), torch.ones_like(scale), scale, shift
            )
        y, *moments = self._with_batch(ctx, x, _EPS, scale, shift)  # in TEST too
        return [y, *(moment.view_as(scale) for moment in moments[: self._statistics])]

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Diffs:
        return self._diffs(ctx, g, from_batch=self.bn_mode == "LEARN", scale_at=1)


@fork_layer("Upsample", lambda spec: len(spec.bottom) > 1, block="upsample_param")
class Unpool(Layer):
    """SegNet's, with two bottoms: puts each value back where a MAX Pooling's mask says."""

    bottom_count = (2, 2)

    def __init__(self, spec: Message) -> None:
        settings = spec.upsample_param
        self.size: Shape | None = None
        if len(given(settings, "upsample_h", "upsample_w")) == 2:
            self.size = (settings.upsample_h, settings.upsample_w)
        else:
            self.scale = _read_scale(settings)
            self.pad_out = (int(settings.pad_out_h), int(settings.pad_out_w))
            if any(pad and scale != 2 for pad, scale in zip(self.pad_out, self.scale, strict=True)):
                raise DefinitionError("pad_out needs a scale of 2; give upsample_h and upsample_w")
        if min(self.size or self.scale) < 1:
            raise DefinitionError("its size and its scale must be above 0")

    def reshape(self, x: Shape, mask: Shape) -> list[Shape]:
        require_axes(x, 4)
        require_same([x, mask])
        return [(*x[:2], *self._output_size(x))]

    def forward(self, ctx: Context, x: Tensor, mask: Tensor) -> Tensor:
        return self._scatter(ctx, x, mask, self._output_size(x.shape))

    def _scatter(self, ctx: Context, x: Tensor, mask: Tensor, size: Shape) -> Tensor:
        values = x.flatten(2)
        targets = _read_mask(mask.flatten(2), count(size))
        ctx.save(targets.safe)
        # Where positions repeat the last value wins, which a plain scatter does not promise.
        order = torch.arange(values.shape[2], device=x.device).expand_as(values)
        unwritten = order.new_full((*x.shape[:2], count(size)), -1)
        sources = unwritten.scatter_reduce(2, targets.safe, order, "amax")
        y = values.gather(2, sources.clamp(min=0)).masked_fill(sources < 0, 0)
        return targets.flag(y).view(*x.shape[:2], *size)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return g.flatten(2).gather(2, ctx.saved[0]).view(ctx.shapes[0]), None

    def _output_size(self, x: Shape) -> Shape:
        return self.size or tuple(x[2 + i] * self.scale[i] - self.pad_out[i] for i in (0, 1))


def _read_scale(settings: Message) -> Shape:
    fields = given(settings, "scale", "scale_h", "scale_w")
    if fields == ["scale_h", "scale_w"]:
        return settings.scale_h, settings.scale_w
    if fields not in ([], ["scale"]):
        raise DefinitionError("give either scale, or both scale_h and scale_w")
    return (settings.scale if fields else 2,) * 2


def _read_mask(mask: Tensor, area: int) -> Indices:
    try:
        return read_indices(mask, area, noun="mask index")
    except UsageError as error:
        raise UsageError(
            f"{error}; set upsample_h and upsample_w to the size of what was pooled"
        ) from None
