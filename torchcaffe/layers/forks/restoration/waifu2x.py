"""waifu2x-caffe's CropCenter."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, show
from ....errors import ShapeError
from ....formats.schema import Message
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...registry import fork_layer


@fork_layer("CropCenter", block="crop_center_param")
class CropCenter(Layer):
    """Cuts `crop_size` values, given for each axis, off both of its ends."""

    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.crop_size: Shape = tuple(spec.crop_center_param.crop_size)

    def reshape(self, x: Shape) -> list[Shape]:
        if len(self.crop_size) != len(x):
            raise ShapeError(f"give one crop_size for each axis of {show(x)}")
        margins = list(zip(x, self.crop_size, strict=True))
        if any(margin and size <= 2 * margin for size, margin in margins):
            raise ShapeError(f"crop_size {show(self.crop_size)} leaves nothing of {show(x)}")
        return [tuple(size - 2 * margin for size, margin in margins)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x[tuple(slice(margin, -margin or None) for margin in self.crop_size)].clone()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return F.pad(g, [margin for margin in reversed(self.crop_size) for _ in range(2)])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: x[
            tuple(slice(margin or None, -margin or None) for margin in self.crop_size)
        ]
