"""Layers whose tops share their bottom's memory."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...core.shapes import Shape, canonical_axis, count, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ..base import MANY, Layer, Tops
from ..context import Context
from ..forms import Form
from ..registry import stock_layer


class _View(Layer):
    shares_data = True
    allows_in_place = False
    mixed_precision = "any"


@stock_layer("Split")
class Split(_View):
    """Hands one blob to several readers, and sums their diffs. Inserted wherever needed."""

    keeps_positions = True
    top_count = (1, MANY)
    only_moves_values = True

    def __init__(self, spec: Message) -> None:
        self._copies = len(spec.top)

    def reshape(self, x: Shape) -> list[Shape]:
        return [x] * self._copies

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        return [x] * self._copies

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Tensor:
        return sum(top_diffs[1:], top_diffs[0])

    def passes_through(self, training: bool) -> bool:
        return True

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda x: (x,) * self._copies


@stock_layer("Flatten")
class Flatten(_View):
    """Joins the axes from `axis` to `end_axis`, inclusive."""

    shares_diff = "from backward"
    only_moves_values = True

    def __init__(self, spec: Message) -> None:
        self.axis: int = spec.flatten_param.axis
        self.end_axis: int = spec.flatten_param.end_axis

    def reshape(self, x: Shape) -> list[Shape]:
        start, end = canonical_axis(self.axis, x), canonical_axis(self.end_axis, x) + 1
        if start > end:
            raise ShapeError(f"axis {self.axis} lies past end_axis {self.end_axis} in {show(x)}")
        return [(*x[:start], count(x[start:end]), *x[end:])]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.reshape(self.reshape(x.shape)[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Flatten(self.axis, self.end_axis)


@stock_layer("Reshape")
class Reshape(_View):
    """Replaces `num_axes` axes from `axis` on. A size of 0 is copied; -1 is inferred."""

    shares_diff = "from reshape"
    only_moves_values = True

    def __init__(self, spec: Message) -> None:
        self.shape: Shape = tuple(spec.reshape_param.shape.dim)
        self.axis: int = spec.reshape_param.axis
        self.num_axes: int = spec.reshape_param.num_axes
        if self.shape.count(-1) > 1 or min((*self.shape, self.num_axes)) < -1:
            raise DefinitionError("one size may be -1; no size, nor num_axes, may be below that")

    def reshape(self, x: Shape) -> list[Shape]:
        sizes = self._sizes(x)
        known = count([size for size in sizes if size is not None])
        inferred = count(x) // known if known else 0
        top = tuple(inferred if size is None else size for size in sizes)
        if count(top) != count(x):
            wanted = [-1 if size is None else size for size in sizes]
            raise ShapeError(f"a bottom of shape {show(x)} cannot be reshaped to {show(wanted)}")
        return [top]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.reshape([-1 if size is None else size for size in self._sizes(x.shape)])

    def _sizes(self, x: Shape) -> list[int | None]:
        """The top's shape, with None for the size to infer."""
        # A negative axis counts from one past the end, so -1 appends.
        start = self.axis if self.axis >= 0 else len(x) + self.axis + 1
        end = len(x) if self.num_axes == -1 else start + self.num_axes
        copied = [start + i for i, size in enumerate(self.shape) if size == 0]
        if not 0 <= start <= end <= len(x) or any(axis >= len(x) for axis in copied):
            raise ShapeError(
                f"a bottom of shape {show(x)} has too few axes for shape {show(self.shape)} "
                f"at axis {self.axis}"
            )
        middle = [None if n == -1 else n or x[start + i] for i, n in enumerate(self.shape)]
        return [*x[:start], *middle, *x[end:]]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        def reshape(x: Tensor) -> Tensor:
            sizes = self._sizes(tuple(x.shape[axis] for axis in range(len(bottoms[0]))))
            known = [-1 if size is None else size for size in sizes]
            return x.reshape(*known) if known else x.reshape([])

        return reshape
