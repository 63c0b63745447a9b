"""FlowNet's Resample and Downsample."""

from collections.abc import Sequence

from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, enum_name
from ...context import Context
from ...forms import Form
from ...plain import flow as plain
from ...registry import fork_layer
from .no_backward import NoBackward


class _Resizing(NoBackward):
    """To the size in its settings, or to that of a second bottom."""

    bottom_count = (1, 2)
    allows_in_place = False

    def _read_size(self, spec: Message, settings: Message, height: str, width: str) -> None:
        self.size: Shape = ()
        if len(spec.bottom) < 2:
            self.size = getattr(settings, height), getattr(settings, width)
            if not all(self.size):
                raise DefinitionError(f"give {height} and {width}, or a bottom of the size wanted")

    def reshape(self, x: Shape, *like: Shape) -> list[Shape]:
        for shape in (x, *like):
            require_axes(shape, 4)
            if not count(shape[2:]):
                raise ShapeError(f"it cannot resize from or to shape {show(shape)}")
        size = self.size or like[0][2:]
        self._check(x[2:], size)
        return [(*x[:2], *size)]

    def _check(self, old: Shape, new: Shape) -> None:
        raise NotImplementedError

    def _size_of(self, like: Sequence[Tensor]) -> list[int]:
        return list(self.size or like[0].shape[2:])


@fork_layer("Resample", block="resample_param")
class Resample(_Resizing):
    """NEAREST, LINEAR or CUBIC resizing, with `antialias`. It passes no gradient."""

    def __init__(self, spec: Message) -> None:
        settings = spec.resample_param
        self._read_size(spec, settings, "height", "width")
        self.mode = enum_name(settings, "type").lower()
        self.antialias: bool = settings.antialias
        if self.mode == "area":
            raise DefinitionError("its type must be NEAREST, LINEAR or CUBIC, as in its fork")

    def _check(self, old: Shape, new: Shape) -> None:
        down, across = old[0] * new[1], old[1] * new[0]
        if self.mode == "nearest" and (down >= 2 * across or across >= 2 * down):
            raise ShapeError(
                f"from {show(old)} to {show(new)}, its fork's NEAREST reads outside the picture; "
                "scale both axes alike, or use LINEAR"
            )

    def forward(self, ctx: Context, x: Tensor, *like: Tensor) -> Tensor:
        return plain.resample(x, self._size_of(like), self.mode, self.antialias)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.Resample(self.size, self.mode, self.antialias)


@fork_layer("Downsample", block="downsample_param")
class Downsample(_Resizing):
    """A tent-weighted mean with aligned corners, which skips NaN. It passes no gradient."""

    def __init__(self, spec: Message) -> None:
        self._read_size(spec, spec.downsample_param, "top_height", "top_width")

    def _check(self, old: Shape, new: Shape) -> None:
        if old != new and 1 in (*old, *new):
            raise ShapeError(
                f"from {show(old)} to {show(new)}, its fork divides by 0; use sizes above 1"
            )

    def forward(self, ctx: Context, x: Tensor, *like: Tensor) -> Tensor:
        return plain.downsample(x, self._size_of(like))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.Downsample(self.size)
