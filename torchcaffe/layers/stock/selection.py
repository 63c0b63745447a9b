"""Layers that choose among a batch's items, or drop blobs."""

from collections.abc import Sequence

from torch import Tensor

from ...core.shapes import Shape, count, show
from ...errors import ShapeError
from ...formats.schema import Message
from ..base import MANY, Diffs, Layer, Tops
from ..context import Context
from ..forms import Form
from ..registry import stock_layer
from .labels import read_indices


@stock_layer("Filter")
class Filter(Layer):
    """Keeps the items whose selector, the last bottom, is not 0."""

    bottom_count = (2, MANY)
    shapes_depend_on_values = True
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        selector = len(spec.bottom) - 1
        self.top_count = (selector, selector)
        self.refused_bottoms = (selector,)

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        *items, selector = bottoms
        for x in items:
            if not x or x[:1] != selector[:1] or count(selector[1:]) != 1:
                raise ShapeError(
                    f"a selector of shape {show(selector)} does not hold one value for each item "
                    f"of shape {show(x)}"
                )
        return items

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tops:
        rows = bottoms[-1].flatten().nonzero()[:, 0]
        ctx.save(rows)
        return [x.index_select(0, rows) for x in bottoms[:-1]]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Diffs:
        return [
            g.new_zeros(ctx.shapes[i]).index_copy(0, ctx.saved[0], g) if ctx.needs[i] else None
            for i, g in enumerate(top_diffs)
        ]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda *xs: tuple(x[xs[-1].flatten() != 0] for x in xs[:-1])


@stock_layer("BatchReindex")
class BatchReindex(Layer):
    """Takes the items that the second bottom lists, in its order."""

    bottom_count = (2, 2)
    refused_bottoms = (1,)

    def reshape(self, x: Shape, rows: Shape) -> list[Shape]:
        if len(rows) != 1 or not x:
            raise ShapeError(f"indices of shape {show(rows)} cannot list items of {show(x)}")
        return [(*rows, *x[1:])]

    def forward(self, ctx: Context, x: Tensor, rows: Tensor) -> Tensor:
        indices = read_indices(rows, x.shape[0], noun="index")
        ctx.save(indices.safe)
        return indices.flag(x.index_select(0, indices.safe))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return g.new_zeros(ctx.shapes[0]).index_add(0, ctx.saved[0], g), None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x, rows: x.index_select(0, rows.long())


@stock_layer("Silence")
class Silence(Layer):
    """Keeps its bottoms from being outputs, and zeroes their diffs."""

    bottom_count = (1, MANY)
    top_count = (0, 0)
    reads_inputs = True

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        return []

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tops:
        return []

    def backward(self, ctx: Context) -> Diffs:
        return [x.new_zeros(()).expand_as(x) for x in ctx.inputs]
