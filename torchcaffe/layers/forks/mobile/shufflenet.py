"""ShuffleNet's ShuffleChannel."""

from collections.abc import Sequence

from torch import Tensor, nn

from ....core.shapes import Shape, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...helpers import copied
from ...registry import fork_layer


@fork_layer("ShuffleChannel", block="shuffle_channel_param")
class ShuffleChannel(Layer):
    """Interleaves the channels of `group` equal parts."""

    allows_in_place = False
    only_moves_values = makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.group: int = spec.shuffle_channel_param.group
        if not self.group:
            raise DefinitionError("group must be above 0")

    def reshape(self, x: Shape) -> list[Shape]:
        if len(x) < 2 or x[1] % self.group:
            raise ShapeError(f"the channels of {show(x)} do not divide into {self.group} groups")
        return [x]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return _interleaved(x, self.group)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return _interleaved(g, g.shape[1] // self.group)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if len(bottoms[0]) > 2:
            return nn.ChannelShuffle(self.group)
        return lambda x: x.unflatten(1, (self.group, -1)).transpose(1, 2).flatten(1)


def _interleaved(x: Tensor, parts: int) -> Tensor:
    grouped = x.reshape(x.shape[0], parts, x.shape[1] // parts, *x.shape[2:])
    return copied(grouped.transpose(1, 2)).view(x.shape)
