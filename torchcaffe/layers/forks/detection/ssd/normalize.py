"""Normalize, with a learned scale."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .....core.fillers import Filler
from .....core.shapes import Shape, show
from .....errors import ShapeError
from .....formats.schema import Message
from ....base import Diffs, Layer, Param
from ....context import Context
from ....forms import Form, holding
from ....helpers import differ_only_in_ones, per_channel
from ....plain.ssd import ScaledL2Norm
from ....registry import fork_layer


@fork_layer("Normalize", block="norm_param")
class Normalize(Layer):
    """SSD's. Divides by the L2 norm of each sample or position, then applies a learned scale."""

    differs_by_fork = True
    reads_inputs = True

    def __init__(self, spec: Message) -> None:
        settings = spec.norm_param
        self.across_spatial: bool = settings.across_spatial
        self.channel_shared: bool = settings.channel_shared
        self.eps: float = settings.eps
        given = settings.HasField("scale_filler")
        self._filler = Filler.from_message(settings.scale_filler) if given else Filler(value=1)
        self._channels: Shape = ()

    def setup(self, x: Shape) -> list[Param]:
        self._channels = () if self.channel_shared else x[1:2]
        return [Param("weight", self._channels, self._filler)]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, max((1, *stored.get(0, ()))))]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return differ_only_in_ones(stored, wanted)

    def reshape(self, x: Shape) -> list[Shape]:
        if len(x) < 2:
            raise ShapeError(f"the bottom needs a channel axis, but its shape is {show(x)}")
        if self._channels and x[1:2] != self._channels:
            raise ShapeError(f"it has {self._channels[0]} scales, but the bottom is {show(x)}")
        return [x]

    def forward(self, ctx: Context, x: Tensor, weight: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))  # squares overflow in half
        norm = (self._sum(wide * wide) + self.eps).sqrt()
        ctx.save(norm)
        return (x / norm).to(x.dtype) * per_channel(weight, x)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        (x, weight), (norm,) = ctx.inputs, ctx.saved
        unit, scale = x / norm, per_channel(weight, x)
        product = unit * g
        x_diff = weight_diff = None
        if ctx.needs[0]:
            # normalize_layer.cpp scales last. That is the true gradient only for equal scales.
            x_diff = ((g - unit * self._sum(product)) / norm * scale).to(x.dtype)
        if ctx.needs[1]:
            weight_diff = product.sum_to_size(scale.shape).reshape(weight.shape).to(weight.dtype)
        return x_diff, weight_diff

    def as_torch(self, bottoms: Sequence[Shape], weight: Tensor) -> Form:
        return holding(ScaledL2Norm(weight.numel(), self.across_spatial, self.eps), weight=weight)

    def _sum(self, x: Tensor) -> Tensor:
        return x.sum(list(range(1, x.dim() if self.across_spatial else 2)), keepdim=True)
