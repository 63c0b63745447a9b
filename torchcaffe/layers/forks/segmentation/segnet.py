"""The BN of SegNet and DeconvNet, and its relatives in ParseNet and ChenglongChen's fork."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ....core.fillers import Filler
from ....core.shapes import Shape, count, legacy_shape, show
from ....errors import DefinitionError, ShapeError, UsageError, quoted
from ....formats.schema import Message, enum_name, given
from ...base import Diffs, Param, Tops
from ...context import Context
from ...forms import Form, holding, with_trailing_axes
from ...plain.affine import Scale
from ...registry import fork_layer
from ..affine_norm import AffineNorm, channels_of
from ..choices import fork_option
from .pspnet import BN, BN_FIELDS

SEGNET_BN_FIELDS = ("bn_mode", "scale_filler", "shift_filler")
PARSENET_BN_FIELDS = ("var_eps", "moving_average", "decay", "across_spatial")


@fork_option("bn_inverse_std", "a BN's last blob is 1/sqrt(variance + eps), as yjxiong's once was")
def _bn_inverse_std(layer: Message) -> None:
    if layer.type == "BN" and not _is_relative(layer):
        layer.bn_param.inverse_std = True


def _is_relative(spec: Message) -> bool:
    return bool(given(spec.bn_param, *SEGNET_BN_FIELDS, *PARSENET_BN_FIELDS))


def _keeps_statistics(spec: Message) -> bool:
    fields = given(spec.bn_param, "moving_average", "bn_mode", "across_spatial")
    return fields == ["moving_average"]


def _refuse_mixed(settings: Message) -> None:
    if mixed := given(settings, *BN_FIELDS):
        raise DefinitionError(f"it mixes SegNet's settings with yjxiong's {quoted(mixed)}")


@fork_layer("BN", _keeps_statistics, block="bn_param")
class MovingBN(BN):
    """ChenglongChen's four blobs: in TEST, `moving_average` takes the stored statistics."""

    overwrites_param_diffs = True

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        settings = spec.bn_param
        _refuse_mixed(settings)
        self.eps, self.momentum = settings.var_eps, settings.decay
        self.moving_average: bool = settings.moving_average
        self._scale = Filler.from_message(settings.scale_filler)
        self._shift = Filler.from_message(settings.shift_filler)

    def _uses_batch(self, training: bool) -> bool:
        return training or not self.moving_average


@fork_layer("BN", _is_relative, block="bn_param")
class SegNetBN(AffineNorm):
    """Two blobs: a scale and a shift, after batch statistics unless in INFERENCE mode."""

    keeps_positions = makes_new_top = True
    constant_tops = (1, 2)
    overwrites_param_diffs = True  # on the CPU and the GPU alike

    def __init__(self, spec: Message) -> None:
        settings = spec.bn_param
        _refuse_mixed(settings)
        self.bn_mode = enum_name(settings, "bn_mode")
        self.eps: float = settings.var_eps if given(settings, *PARSENET_BN_FIELDS) else 1e-9
        self._across_spatial: bool = settings.across_spatial
        self._moving_average: bool = settings.moving_average
        self.top_count = (1, 3 if self.bn_mode == "LEARN" else 1)
        self._statistics = len(spec.top) - 1  # the further tops: the mean, then the variance
        self._scale = Filler.from_message(settings.scale_filler)
        self._shift = Filler.from_message(settings.shift_filler)

    def setup(self, x: Shape) -> list[Param]:
        self.channels, self._rank = channels_of(x), len(x)
        self._shape = (1, self.channels, *((1, 1) if self._across_spatial else legacy_shape(x)[2:]))
        return [Param("weight", self._shape, self._scale), Param("bias", self._shape, self._shift)]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        is_whole = 0 in stored and not self._across_spatial
        return [stored[0]] if is_whole else super().guess_bottoms(stored)

    def reshape(self, x: Shape) -> list[Shape]:
        super().reshape(x)
        if not self._across_spatial and legacy_shape(x)[1:] != self._shape[1:]:
            raise ShapeError(f"the bottom has shape {show(x)}, but the weights {show(self._shape)}")
        return [legacy_shape(x), *[self._shape] * self._statistics]

    def forward(self, ctx: Context, x: Tensor, scale: Tensor, shift: Tensor) -> Tops:
        if self._moving_average and not ctx.training:
            raise UsageError(
                "with two blobs, moving_average reads statistics that no file holds; remove it, "
                "to use each batch's"
            )
        shape = legacy_shape(x.shape)
        x = x.reshape(shape if self._across_spatial else (shape[0], count(shape[1:])))
        if self.bn_mode == "INFERENCE":
            zeros, ones = torch.zeros_like(scale), torch.ones_like(scale)
            if any(ctx.needs):
                return self._scaled(ctx, x, zeros, ones, scale, shift).reshape(shape)
            return torch.addcmul(shift, x.reshape(shape), scale)
        y, *moments = self._with_batch(ctx, x, self.eps, scale, shift)  # in TEST too
        return [y.reshape(shape), *(m.view_as(scale) for m in moments[: self._statistics])]

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Diffs:
        return self._diffs(ctx, g, from_batch=self.bn_mode == "LEARN", scale_at=1)

    def affine(self, training: bool, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor] | None:
        is_fixed = self.bn_mode == "INFERENCE" and self._across_spatial and self._rank == 4
        return (scale, shift) if is_fixed else None

    def as_torch(self, bottoms: Sequence[Shape], scale: Tensor, shift: Tensor) -> Form | None:
        if self._statistics or self._moving_average or not self._across_spatial:
            return None
        if self.bn_mode == "INFERENCE":
            module: nn.Module = Scale((self.channels,), 2, bias=True)
        else:
            module = nn.BatchNorm2d(self.channels, self.eps, track_running_stats=False)
        missing = 4 - len(bottoms[0])
        holding(module, weight=scale, bias=shift)
        return [lambda x: with_trailing_axes(x, missing), module] if missing else module
