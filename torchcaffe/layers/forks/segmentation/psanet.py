"""PSANet's PointwiseSpatialAttention."""

import math
from collections.abc import Sequence

from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, enum_name, given, optional
from ...base import Diffs, Layer, Param
from ...context import Context
from ...forms import Form
from ...plain.segmentation import SpatialAttention, by_position, sheared
from ...registry import fork_layer


@fork_layer("PointwiseSpatialAttention", block="pointwise_spatial_attention_param")
class PointwiseSpatialAttention(Layer):
    """PSANet's: mixes all cells, by the mask about each cell that the second bottom holds."""

    bottom_count = (2, 2)
    reads_inputs = makes_new_top = True
    _is_deduced = False

    def __init__(self, spec: Message) -> None:
        settings = spec.pointwise_spatial_attention_param
        self.collect = enum_name(settings, "psa_type") == "COLLECT"
        self.is_softmax: bool = settings.is_softmax
        self._divisor: float | None = optional(settings, "normalization_factor")
        self.mask_size: Shape = ()
        if given(settings, "attention_mask_height", "attention_mask_width"):
            self.mask_size = (settings.attention_mask_height, settings.attention_mask_width)
        if any(side < 3 or side % 2 == 0 for side in self.mask_size):
            raise DefinitionError(
                "give both attention_mask_height and attention_mask_width, odd and above 1"
            )
        if self._divisor == 0:
            raise DefinitionError("normalization_factor must not be 0")

    def setup(self, x: Shape, masks: Shape) -> list[Param]:
        require_axes(x, 4)
        require_axes(masks, 4)
        whole = (2 * x[2] - 1, 2 * x[3] - 1)
        # PSANet's files for VOC leave out their mask's size. No other size fits their channels.
        if not self.mask_size and masks[1] != count(whole):
            self.mask_size = _only_mask_size(masks[1])
            self._is_deduced = bool(self.mask_size)
        self.mask_size = self.mask_size or whole
        self.normalization_factor = float(self._divisor or count(self.mask_size))
        return []

    def reshape(self, x: Shape, masks: Shape) -> list[Shape]:
        require_axes(x, 4)
        wanted = (x[0], count(self.mask_size), *x[2:])
        if tuple(masks) != wanted:
            raise ShapeError(
                f"masks of size {show(self.mask_size)} for shape {show(x)} need a second bottom "
                f"of shape {show(wanted)}, not {show(masks)}; give attention_mask_height and "
                "attention_mask_width, or an input of the net's own size"
            )
        return [x]

    def caution(self, *bottoms: Shape) -> str | None:
        if not self._is_deduced:
            return None
        return (
            f"its masks are taken as {show(self.mask_size)}, the only size that fits their "
            "channels. PSANet's fork needs that as attention_mask_height and attention_mask_width"
        )

    def forward(self, ctx: Context, x: Tensor, masks: Tensor) -> Tensor:
        weights = by_position(masks, *self.mask_size)
        weights = weights if self.collect else weights.mT
        weights = weights.softmax(1) if self.is_softmax else weights
        ctx.save(weights)
        return (x.flatten(2) @ weights / self.normalization_factor).view(x.shape)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, (weights,) = ctx.inputs[0], ctx.saved
        g = g.flatten(2) / self.normalization_factor
        x_diff = (g @ weights.mT).view(x.shape) if ctx.needs[0] else None
        if not ctx.needs[1]:
            return x_diff, None
        diff = x.flatten(2).mT @ g
        if self.is_softmax:
            diff = weights * (diff - (diff * weights).sum(1, keepdim=True))
        diff = (diff if self.collect else diff.mT).reshape(-1, *x.shape[2:], *x.shape[2:])
        for dim, side in enumerate(self.mask_size, 1):
            diff = sheared(diff, dim, side, 1, -(side // 2))
        return x_diff, diff.flatten(1, 2)

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * count(tops[0]) * count(tops[0][2:])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        height, width = self.mask_size
        divisor = self.normalization_factor
        return SpatialAttention((height, width), self.collect, self.is_softmax, divisor)


def _only_mask_size(channels: int) -> Shape:
    """Sides are odd and above 1, so only the square of an odd prime leaves no choice."""
    side = math.isqrt(channels)
    is_prime = side > 2 and all(side % factor for factor in range(2, side))
    return (side, side) if is_prime and side**2 == channels else ()
