"""yjxiong's Gather, which TSN's and ECO's training nets use."""

from collections.abc import Sequence

from torch import Tensor

from ....core.shapes import Shape
from ....formats.schema import Message
from ...base import MANY, Diffs, Layer, Tops
from ...context import Context
from ...forms import ForEach, Form
from ...registry import fork_layer


@fork_layer("Gather")
class Gather(Layer):
    """Joins the batches of MPI's ranks in its fork. With one rank, each top is its bottom."""

    bottom_count = (1, MANY)

    def __init__(self, spec: Message) -> None:
        self.top_count = (len(spec.bottom), len(spec.bottom))

    def reshape(self, *bottoms: Shape) -> Sequence[Shape]:
        return bottoms

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tops:
        return [x.clone() for x in bottoms]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Diffs:
        return top_diffs

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return ForEach(lambda x: x.clone())
