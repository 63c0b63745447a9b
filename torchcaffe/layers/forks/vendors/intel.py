"""Intel Caffe's BatchNorm, as its MKLDNN engine has it."""

from collections.abc import Sequence

from torch import Tensor, nn

from ....core.fillers import Filler
from ....core.shapes import Shape
from ....formats.schema import Message, enum_name, given
from ...base import Diffs, Param
from ...context import Context
from ...forms import Form, tensors_of
from ...helpers import at_least
from ...registry import fork_layer
from ...stock.batch_norm import SummedStatistics, normalising, statistics, torch_batch_norm
from ..affine_norm import AffineNorm, channels_of, then_scaled

INTEL_FIELDS = ("use_weight_bias", "bias_term", "filler")


def is_intels(spec: Message) -> bool:
    return bool(given(spec.batch_norm_param, *INTEL_FIELDS)) or _engine(spec).startswith("MKL")


def _engine(spec: Message) -> str:
    engine = enum_name(spec.batch_norm_param, "engine")
    return str(spec.engine) if engine == "DEFAULT" else engine


def _applies(spec: Message) -> bool:
    # An engine alone does not say so: the fork runs such files on BVLC's three blobs as well.
    settings = spec.batch_norm_param
    if settings.scale_bias or settings.HasField("scale_filler") or _engine(spec) == "CAFFE":
        return False
    asks = given(settings, *INTEL_FIELDS, "bias_filler")
    return bool(asks and settings.use_weight_bias and is_intels(spec))


@fork_layer("BatchNorm", _applies)
class IntelBatchNorm(SummedStatistics, AffineNorm):
    """Intel's: BVLC's three blobs, then a scale and, with `bias_term`, a bias."""

    keeps_positions = True
    makes_new_top = True

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        settings = spec.batch_norm_param
        self.bias_term: bool = settings.bias_term
        has_filler = settings.HasField("filler")
        self._scale = Filler.from_message(settings.filler) if has_filler else Filler(value=1)
        self._bias = Filler.from_message(settings.bias_filler)

    def setup(self, x: Shape) -> list[Param]:
        self.channels = channels_of(x)
        shape = (self.channels,)
        return [
            Param("mean_sum", shape, learned=False),
            Param("variance_sum", shape, learned=False),
            Param("weight_sum", (1,), learned=False),
            Param("weight", shape, self._scale),
            *([Param("bias", shape, self._bias)] if self.bias_term else []),
        ]

    def forward(self, ctx: Context, x: Tensor, *params: Tensor) -> Tensor:
        mean_sum, variance_sum, weight_sum, *affine = params
        if self.uses_stored(ctx.training):
            mean, variance = statistics(mean_sum, variance_sum, weight_sum)
            return self._with_stored(ctx, x, mean, variance, self.eps, *affine)
        y, mean, variance = self._with_batch(ctx, x, self.eps, *affine)
        samples = x.numel() // self.channels
        ctx.new_state = (mean, variance * samples / at_least(samples - 1, 1))
        return y

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return self._diffs(ctx, g, from_batch=not self.uses_stored(ctx.training), scale_at=4)

    def affine(self, training: bool, *params: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self.uses_stored(training):
            return None
        return then_scaled(normalising(*statistics(*params[:3]), self.eps), *params[3:])

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form | None:
        moments, (scale, *bias) = statistics(*params[:3]), params[3:]
        norm = torch_batch_norm(len(bottoms[0]), *moments, self.eps, self._momentum, scale, *bias)
        if norm is not None and not bias:
            norm.register_parameter("bias", None)
        return norm

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        *affine, mean, variance = tensors_of(module)
        return mean, variance, mean.new_ones(1), *affine
