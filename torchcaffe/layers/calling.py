"""How every driver calls a layer: it is set up once for such inputs, and then run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..core.shapes import Shape, check_blob_shape, count, show
from ..errors import ShapeError
from ..kernels.modes import is_plain
from .base import Layer
from .context import NO_LEEWAY, Context, Leeway
from .helpers import as_tuple


class Situation(NamedTuple):
    """What a call depends on, besides its inputs. The first three are as in a Context."""

    training: bool
    needs: tuple[bool, ...]
    leeway: Leeway = NO_LEEWAY
    tuned: bool = True  # the layer may choose a kernel


class Prepared(NamedTuple):
    """A layer, ready for inputs of given shapes and types in a given situation."""

    layer: Layer
    situation: Situation
    shapes: list[Shape]
    top_shapes: list[Shape] | None  # None where they are not known beforehand
    kernel: Callable[..., Any] | None = None
    is_empty: bool = False  # no top has any values, so nothing is computed

    def context(self) -> Context:
        training, needs, leeway, _ = self.situation
        return Context(training, needs, self.shapes, leeway)

    def forward(
        self, inputs: Sequence[Tensor], state: Sequence[Tensor] = ()
    ) -> tuple[tuple[Tensor, ...], Context]:
        """The tops, and the context with what the layer left in it."""
        ctx, layer = self.context(), self.layer
        if state:
            ctx.state = state
        if not layer.takes_any_layout:
            inputs = [x.contiguous() for x in inputs]
        tops = as_tuple((self.kernel or layer.forward)(ctx, *inputs))
        if self.top_shapes is not None:
            found = [getattr(top, "shape", None) for top in tops]
            if found != self.top_shapes:
                raise ShapeError(
                    f"its reshape gave {_listed(self.top_shapes)}, but its forward {_listed(found)}"
                )
        return tops, ctx

    def backward(self, ctx: Context, top_diffs: Sequence[Tensor]) -> list[Tensor | None]:
        """For each input its diff, if that is needed and the layer gives one."""
        if not self.layer.takes_any_layout:
            top_diffs = [diff.contiguous() for diff in top_diffs]
            if self.layer.reads_inputs:
                ctx.inputs = [x.contiguous() for x in ctx.inputs]
            if self.layer.reads_tops:
                ctx.tops = [y.contiguous() for y in ctx.tops]
        given = as_tuple(self.layer.backward(ctx, *top_diffs))
        diffs = [given[i] if need and i < len(given) else None for i, need in enumerate(ctx.needs)]
        for diff, shape in zip(diffs, self.shapes, strict=True):
            if diff is not None and diff.shape != shape:
                raise ShapeError(
                    f"its backward gave {show(diff.shape)} for an input of shape {show(shape)}"
                )
        return diffs


class Caller:
    """Prepares one layer, and keeps the result until something changes, as Caffe's Reshape does.

    Threads may share it.
    """

    def __init__(self, layer: Layer, bottom_count: int) -> None:
        self.layer, self.bottom_count = layer, bottom_count
        self._last: tuple[object, Prepared] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.layer, self.bottom_count)

    def prepared(self, inputs: Sequence[Tensor], situation: Situation) -> Prepared:
        key = situation, [(x.shape, x.dtype, x.device, type(x)) for x in inputs]
        last = self._last
        if last is None or last[0] != key:
            self._last = last = key, self._prepare(inputs, situation)
        return last[1]

    def for_tracing(
        self, inputs: Sequence[Tensor], situation: Situation, checked: bool
    ) -> Prepared:
        """Nothing is kept. An export goes unchecked, or it would take fewer sizes than it can."""
        shapes = [tuple(x.shape) for x in inputs]
        tops = self.layer.reshape(*shapes[: self.bottom_count]) if checked else ()
        return self._if_empty(Prepared(self.layer, situation, shapes, None), tops)

    def top_shapes(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shapes = [tuple(shape) for shape in self.layer.reshape(*bottoms)]
        for shape in shapes:
            check_blob_shape(shape)
        return shapes

    def _prepare(self, inputs: Sequence[Tensor], situation: Situation) -> Prepared:
        layer, shapes = self.layer, [tuple(x.shape) for x in inputs]
        tops = self.top_shapes(shapes[: self.bottom_count])
        known = None if layer.shapes_depend_on_values else tops
        prepared = self._if_empty(Prepared(layer, situation, shapes, known), tops)
        if situation.tuned and not prepared.is_empty and all(map(is_plain, inputs)):
            # Through the class, as a layer may well have a setting that is called `kernel`.
            return Prepared(*prepared[:4], type(layer).kernel(layer, prepared.context(), *inputs))
        return prepared

    def _if_empty(self, prepared: Prepared, tops: Sequence[Shape]) -> Prepared:
        if len(tops) == 0 or self.layer.is_opaque or any(count(shape) != 0 for shape in tops):
            return prepared
        return Prepared(*prepared[:4], partial(_empty_tops, tops), True)


def _empty_tops(shapes: Sequence[Shape], _: Context, like: Tensor, *others: Tensor) -> list[Tensor]:
    return [like.new_zeros(shape) for shape in shapes]


def _listed(shapes: Sequence[Shape | None]) -> str:
    return " and ".join("no tensor" if s is None else show(s) for s in shapes) or "no top"
