"""happynear's ways to scale unit features: Scale within limits, and ChannelScale."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape, count, legacy_shape, show, with_size
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, given, optional
from ...base import Diffs, Layer, Param, Tops
from ...context import Context
from ...forms import Form, with_trailing_axes
from ...registry import fork_layer
from ...stock.scale import Scale
from .products import RewritesWeight


@fork_layer("Scale", lambda spec: bool(given(spec.scale_param, "min_value", "max_value")))
class LimitedScale(Scale, RewritesWeight):
    """happynear's, which first brings its factors within `min_value` and `max_value`."""

    keeps_positions = True

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        least, most = (optional(spec.scale_param, name) for name in ("min_value", "max_value"))
        self.min_value: float = -math.inf if least is None else least
        self.max_value: float = math.inf if most is None else most
        if self._has_operand:
            raise DefinitionError("min_value and max_value would overwrite its second bottom")

    def forward(
        self, ctx: Context, x: Tensor, factor: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        factor = self._rewritten(ctx, factor.clamp(self.min_value, self.max_value))
        ctx.save(factor)
        return super().forward(ctx, x, factor, bias)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        ctx.inputs = [ctx.inputs[0], *ctx.saved]
        return super().backward(ctx, g)


@fork_layer("ChannelScale", block="channel_scale_param")
class ChannelScale(Layer):
    """happynear's. Multiplies all channels by a second bottom; `global_scale`, by its mean size."""

    bottom_count = (2, 2)
    top_count = (1, 2)
    constant_tops = (1,)
    allows_in_place = False
    reads_inputs = keeps_positions = True

    def __init__(self, spec: Message) -> None:
        settings = spec.channel_scale_param
        self.do_forward: bool = settings.do_forward
        self.do_backward_feature: bool = settings.do_backward_feature
        self.do_backward_scale: bool = settings.do_backward_scale
        self.global_scale: bool = settings.global_scale
        self._limits = settings.min_global_scale, settings.max_global_scale
        self._top_count = len(spec.top)
        if self._top_count == 2 and not (self.global_scale and self.do_forward):
            raise DefinitionError("a second top needs global_scale and do_forward")

    def setup(self, x: Shape, scales: Shape) -> list[Param]:
        # The fork starts below 0, whatever init_global_scale says.
        return [Param("scale", (1,), Filler(value=-1), learned=False)] * self.global_scale

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, 1), (1, 1)]

    def reshape(self, x: Shape, scales: Shape) -> list[Shape]:
        wanted = with_size(legacy_shape(x), 1, 1)
        if len(x) < 2 or scales[:1] != x[:1] or count(scales) != count(wanted):
            raise ShapeError(f"shape {show(x)} needs scales {show(wanted)}, not {show(scales)}")
        return [x, (1,)][: self._top_count]

    def forward(self, ctx: Context, x: Tensor, scales: Tensor, *kept: Tensor) -> Tops:
        if not self.do_forward:
            return x.clone()
        if not self.global_scale:
            return x * scales.reshape(with_size(x.shape, 1, 1))
        scale = kept[0].clone()
        if ctx.training:  # as on a GPU; the fork's CPU code never learns it
            mean = scales.abs().mean()
            scale = torch.where(scale < 0, mean, 0.99 * scale + 0.01 * mean).clamp(*self._limits)
            ctx.new_state = (scale.clone(),)
        return [x * scale, scale][: self._top_count]

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        params[0].data.copy_(state[0])
        return ()

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Diffs:
        x, scales = ctx.inputs[:2]
        dx = g * scales.reshape(with_size(x.shape, 1, 1)) if self.do_backward_feature else g
        if not (self.do_backward_scale and ctx.needs[1]):
            return dx, torch.zeros_like(scales)
        return dx, (g * x).sum(1).reshape(scales.shape)

    def as_torch(self, bottoms: Sequence[Shape], *kept: Tensor) -> Form | None:
        x, scales = bottoms
        if self.global_scale or not self.do_forward:
            return None
        if scales == with_size(x, 1, 1):
            return lambda x, scales: x * scales
        if count(scales[1:]) == 1:
            axes = len(x) - 1
            return lambda x, scales: x * with_trailing_axes(scales.flatten(), axes)
        return None
