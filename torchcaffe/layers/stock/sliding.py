"""What Convolution, Deconvolution and Im2col have in common."""

from collections.abc import Mapping

from torch import Tensor, nn

from ...core.shapes import Shape, canonical_axis, count, show
from ...errors import ShapeError
from ...formats.schema import Message
from ..base import Layer, Param
from ..forms import Part
from ..helpers import shape_from_axis
from ..plain.sliding import OverLeadingAxes, PadTo
from .convolution_geometry import GeometrySettings


class SlidingLayer(Layer):
    """Slides a kernel over the axes after `axis`. Those before it are all batch."""

    def __init__(self, spec: Message) -> None:
        self._settings = GeometrySettings(spec.convolution_param)
        self._axis: int = spec.convolution_param.axis

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        self._axis = canonical_axis(self._axis, x)
        self._first_shape = x
        self.geometry = self._settings.resolve(len(x) - self._axis - 1)
        return []

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        weight, axes = stored.get(0, ()), self._settings.fixed_axes()
        if axes is None:
            axes = len(weight) - 2 if len(weight) >= 2 else 2
        return [shape_from_axis(self._axis, (self._channels_for((*weight, 1, 1)), *[1] * axes))]

    def _channels_for(self, weight: Shape) -> int:
        return 1

    def _check_rank(self, x: Shape) -> None:
        if len(x) != len(self._first_shape):
            raise ShapeError(
                f"the bottom has shape {show(x)}, but needs as many axes as "
                f"{show(self._first_shape)}, for which the layer was set up"
            )

    def _fold_batch(self, x: Tensor) -> Tensor:
        return (
            x
            if self._axis == 1
            else x.reshape(count(x.shape[: self._axis]), *x.shape[self._axis :])
        )

    def _unfold_batch(self, y: Tensor, like: Shape) -> Tensor:
        return y if self._axis == 1 else y.reshape(*like[: self._axis], *y.shape[1:])

    def describe(self) -> dict[str, object]:
        return self.geometry._asdict()

    def _around(self, module: nn.Module, x: Shape, may_overshoot: bool = True) -> list[Part]:
        """The stock form, from a module that takes (N, C, ...) and a kernel that fits."""
        geometry, parts = self.geometry, list[Part]()
        if may_overshoot and not geometry.fits(x[self._axis + 1 :]):
            least = [geometry.extent(i) - 2 * pad for i, pad in enumerate(geometry.pad)]
            parts.append(PadTo(tuple(least)))
        return [*parts, module if self._axis == 1 else OverLeadingAxes(module, self._axis)]
