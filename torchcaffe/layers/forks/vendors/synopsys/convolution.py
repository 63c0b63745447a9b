"""Convolution and Deconvolution with `pad_l`, `pad_r`, `pad_t`, `pad_b` or `pad_type`."""

from collections.abc import Sequence
from fractions import Fraction

import torch.nn.functional as F
from torch import Tensor, nn

from .....core.shapes import Shape, require_same, show
from .....errors import DefinitionError, ShapeError
from .....formats.schema import Message, to_text
from .....kernels import convolution
from .....kernels.onednn import Kernel
from ....base import Placement, Product
from ....context import Context
from ....forms import Part
from ....plain.vendors import SamePad, same_margins
from ....registry import fork_layer
from ....stock.convolution import Convolution
from .sides import Margins, has_sides, take_margins, undone

_NONE = (0, 0, 0, 0)


def _applies(spec: Message) -> bool:
    return has_sides(spec.convolution_param)


@fork_layer("Convolution", _applies)
class UnevenConvolution(Convolution):
    """Synopsys': each side has its own padding, and a negative one cuts.

    What two opposite sides share is Caffe's `pad`. The rest is added to the bottom beforehand.
    """

    def __init__(self, spec: Message) -> None:
        spec = to_text(spec)
        settings = spec.convolution_param
        self.margins = take_margins(settings)
        left, right, top, bottom = self.margins or _NONE
        rows, columns = max(min(top, bottom), 0), max(min(left, right), 0)
        settings.pad_h, settings.pad_w = rows, columns
        super().__init__(spec)
        self._rest: Margins = (left - columns, right - columns, top - rows, bottom - rows)

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        require_same(bottoms)
        x = bottoms[0]
        self._check_rank(x)
        tops = super().reshape(*[_grown(x, self._before(x))] * len(bottoms))
        return [_grown(top, undone(self._after())) for top in tops]

    def kernel(self, ctx: Context, x: Tensor, weight: Tensor, *bias: Tensor) -> Kernel | None:
        if self._is_even():
            return super().kernel(ctx, x, weight, *bias)
        if self._transposed or super().as_product() is None:
            return None
        margins = self._before(x.shape)
        padded = F.pad(x.detach(), margins)
        fits = self._sliding.fits(weight.shape, padded.shape)
        inner = convolution.quickest(padded, weight, self._sliding) if fits else None
        return inner and (lambda ctx, x, *params: inner(ctx, F.pad(x, margins), *params))

    def as_product(self) -> Product | None:
        return super().as_product() if self._is_even() else None

    def placements(self) -> list[Placement] | None:  # type: ignore[override]
        if self.margins is None:
            return None
        starts = zip(super().placements(), (self._rest[2], self._rest[0]), strict=True)
        return [
            Placement(step, start + (rest * step if self._transposed else -Fraction(rest)))
            for (step, start), rest in starts
        ]

    def describe(self) -> dict[str, object]:
        return super().describe() | {"pad": self.margins or "SAME"}

    def _is_even(self) -> bool:
        return self.margins is not None and not any(self._rest)

    def _before(self, x: Sequence[int]) -> Sequence[int]:
        """What to add to a bottom of that shape."""
        if self.margins is not None:
            return self._rest
        kernel, stride, _, dilation = map(list, self.geometry)
        return same_margins(list(x[-2:]), kernel, stride, dilation)

    def _after(self) -> Sequence[int]:
        """What to cut from the top."""
        return _NONE

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = super()._convolve(_padded(x, self._before(x.shape)), weight, bias)
        return _padded(y, undone(self._after()))

    def _gradients(
        self, g: Tensor, x: Tensor, weight: Tensor, mask: Sequence[bool]
    ) -> Sequence[Tensor]:
        margins = self._before(x.shape)
        dx, dw, db = super()._gradients(
            _padded(g, self._after()), _padded(x, margins), weight, mask
        )
        return _padded(dx, undone(margins)) if mask[0] else dx, dw, db

    def _around(self, module: nn.Module, x: Shape, may_overshoot: bool = True) -> list[Part]:
        margins, cuts = self._before(x), self._after()
        parts = super()._around(module, _grown(x, margins), may_overshoot)
        if self.margins is None:
            return [SamePad(self.geometry.kernel, self.geometry.stride, self.geometry[3]), *parts]
        return [*_pad_parts(margins), *parts, *_pad_parts(undone(cuts))]


@fork_layer("Deconvolution", _applies)
class UnevenDeconvolution(UnevenConvolution):
    """Synopsys': each side of the top is cut by its own padding, and a negative one adds cells."""

    _transposed = True

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        if self.margins is None:
            raise DefinitionError("its fork has pad_type for Convolution only; give pad_l/r/t/b")

    def _before(self, x: Sequence[int]) -> Sequence[int]:
        """Cells of zeros, so that the top grows far enough and gets its bias there."""
        return [max(-(rest // step), 0) for rest, step in self._steps()]

    def _after(self) -> Sequence[int]:
        return [rest if rest >= 0 else rest % step for rest, step in self._steps()]

    def _steps(self) -> list[tuple[int, int]]:
        down, across = self.geometry.stride
        return list(zip(self._rest, (across, across, down, down), strict=True))


def _grown(x: Shape, margins: Sequence[int]) -> Shape:
    height, width = x[-2] + margins[2] + margins[3], x[-1] + margins[0] + margins[1]
    if height < 0 or width < 0:
        raise ShapeError(f"pad_l/r/t/b cut more than there is of shape {show(x)}")
    return (*x[:-2], height, width)


def _padded(x: Tensor, margins: Sequence[int]) -> Tensor:
    is_none = all(type(margin) is int and not margin for margin in margins)  # not a traced size
    return x if is_none else F.pad(x, list(margins))


def _pad_parts(margins: Sequence[int]) -> list[Part]:
    left, right, top, bottom = margins
    return [nn.ZeroPad2d((left, right, top, bottom))] if any(margins) else []
