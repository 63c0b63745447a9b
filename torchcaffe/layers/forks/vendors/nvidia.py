"""NVCaffe's BatchNorm."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ....core.fillers import Filler
from ....core.shapes import Shape
from ....errors import DefinitionError, WeightsError, quoted
from ....formats import StoredBlob
from ....formats.schema import Message, enum_name, given, optional
from ...base import Diffs, Param
from ...context import Context
from ...forms import Form, tensors_of
from ...registry import fork_layer
from ...stock.batch_norm import normalising, torch_batch_norm
from ..affine_norm import AffineNorm, channels_of, then_scaled
from .intel import INTEL_FIELDS, is_intels

_LEAST_EPS = 1e-5
_FIRST_BATCHES = 2  # which replace the statistics, instead of being averaged into them


def asks_for_nvidias(settings: Message) -> bool:
    """Intel's BatchNorm has a bias_filler too, so that one field does not tell."""
    return bool(settings.scale_bias or settings.HasField("scale_filler"))


def _applies(spec: Message) -> bool:
    settings = spec.batch_norm_param
    return asks_for_nvidias(settings) or (settings.HasField("bias_filler") and not is_intels(spec))


def is_old_order(stored: Mapping[int, StoredBlob]) -> bool:
    """Whether they are scale, bias, mean, variance and a counter."""
    if sorted(stored) != list(range(5)) or stored[4].data.size != 1:
        return False
    return not has_unit_factor(stored)  # with one channel, every blob has one value


def in_new_order(old: Mapping[int, StoredBlob]) -> dict[int, StoredBlob]:
    factor = StoredBlob(np.ones(1, old[4].data.dtype))
    return dict(enumerate((old[2], old[3], factor, old[0], old[1])))


def has_unit_factor(stored: Mapping[int, StoredBlob]) -> bool:
    return 2 in stored and stored[2].data.size == 1 and bool(stored[2].data.flat[0] == 1)


@fork_layer("BatchNorm", _applies)
class NvidiaBatchNorm(AffineNorm):
    """NVCaffe's five blobs, in either order: plain statistics, then a scale and a bias."""

    keeps_positions = True
    normalises_batches = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        settings = spec.batch_norm_param
        if mixed := given(settings, *INTEL_FIELDS):
            raise DefinitionError(f"it mixes NVCaffe's settings with Intel's {quoted(mixed)}")
        self.eps: float = max(settings.eps, _LEAST_EPS)
        self.moving_average_fraction: float = settings.moving_average_fraction
        self._is_certain = asks_for_nvidias(settings)
        in_test = enum_name(spec, "phase") == "TEST"
        self._overruled = optional(settings, "use_global_stats") not in (None, in_test)
        has_filler = settings.HasField("scale_filler")
        self._scale = Filler.from_message(settings.scale_filler) if has_filler else Filler(value=1)
        self._bias = Filler.from_message(settings.bias_filler)

    def setup(self, x: Shape) -> list[Param]:
        self.channels = channels_of(x)
        shape = (self.channels,)
        # Under BatchNorm's names, which hold here too: the weight of these sums is always 1.
        return [
            Param("mean_sum", shape, learned=False, multiplier=0),
            Param("variance_sum", shape, learned=False, multiplier=0),
            Param("weight_sum", (1,), Filler(value=1), learned=False, multiplier=0),
            Param("weight", shape, self._scale, multiplier=1),
            Param("bias", shape, self._bias, multiplier=1),
        ]

    def arrange_stored(self, stored: dict[int, StoredBlob]) -> dict[int, StoredBlob]:
        if is_old_order(stored):
            return in_new_order(stored)
        if len(stored) == 5 and not (self._is_certain or has_unit_factor(stored)):
            raise WeightsError("the layer was set up as NVCaffe's, but the weights are Intel's")
        return stored

    def caution(self, x: Shape) -> str | None:
        if self._overruled:
            return "as in NVCaffe, the phase picks the statistics, not use_global_stats"
        return None

    def forward(
        self, ctx: Context, x: Tensor, mean: Tensor, variance: Tensor, _: Tensor, *affine: Tensor
    ) -> Tensor:
        if not ctx.training:
            return self._with_stored(ctx, x, mean, variance, self.eps, *affine)
        y, mean, variance = self._with_batch(ctx, x, self.eps, *affine)
        seen = ctx.state[0].to(x.device) if ctx.state else x.new_zeros((), dtype=torch.int64)
        ctx.new_state = (mean, variance + self.eps, seen + 1)  # the fork keeps eps in its variance
        return y

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        *moments, seen = state
        for kept, moment in zip(params, moments, strict=False):
            mixed = moment.lerp(kept, self.moving_average_fraction)
            kept.copy_(torch.where(seen > _FIRST_BATCHES, mixed, moment))
        return (seen,)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return self._diffs(ctx, g, from_batch=ctx.training, scale_at=4)

    def affine(
        self, training: bool, mean: Tensor, variance: Tensor, _: Tensor, *affine: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        return None if training else then_scaled(normalising(mean, variance, self.eps), *affine)

    def as_torch(
        self, bottoms: Sequence[Shape], mean: Tensor, variance: Tensor, _: Tensor, *affine: Tensor
    ) -> Form | None:
        momentum = round(1 - self.moving_average_fraction, 6)
        return torch_batch_norm(len(bottoms[0]), mean, variance, self.eps, momentum, *affine)

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        scale, bias, mean, variance = tensors_of(module)
        return mean, variance, mean.new_ones(1), scale, bias
