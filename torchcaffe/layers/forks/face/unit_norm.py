"""happynear's Normalize, and arcface-caffe's NormL2."""

from collections.abc import Sequence

from torch import Tensor

from ....core.shapes import Shape, legacy_shape, with_size
from ....errors import DefinitionError, UnsupportedError
from ....formats.schema import Message, enum_name
from ...base import Layer, Tops
from ...context import Context
from ...forms import Branches, Form, with_trailing_axes
from ...registry import fork_layer

_EPS = 1e-6


def _has_no_blob(spec: Message) -> bool:
    is_ssds = spec.HasField("norm_param") or spec.param or spec.blobs
    return spec.HasField("normalize_param") or not is_ssds


@fork_layer("Normalize", _has_no_blob, block="normalize_param")
class UnitNorm(Layer):
    """happynear's, without a blob: divides by the L2 or L1 norm over the channels."""

    top_count = (1, 2)

    def __init__(self, spec: Message) -> None:
        settings = spec.normalize_param
        if spec.HasField("norm_param"):
            raise DefinitionError("give either SSD's norm_param or happynear's normalize_param")
        self.normalize_type: str = settings.normalize_type
        if self.normalize_type not in ("L1", "L2"):
            raise DefinitionError('normalize_type must be "L1" or "L2"')
        if settings.fix_gradient and enum_name(spec, "phase") == "TRAIN":
            raise UnsupportedError(
                "'normalize_param.fix_gradient' is not supported in TRAIN, since its fork obeys "
                "it on a GPU only; remove it to get the true gradient"
            )
        self._gives_norm = len(spec.top) == 2
        self.bp_norm: bool = settings.bp_norm and self._gives_norm
        self.constant_tops = () if self.bp_norm else (1,)

    def reshape(self, x: Shape) -> list[Shape]:
        return [legacy_shape(x), with_size(legacy_shape(x), 1, 1)][: 1 + self._gives_norm]

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        x = x.reshape(legacy_shape(x.shape))
        norm = self._norm(x)
        y = x / norm
        if any(ctx.needs):
            ctx.save(y.clone(), norm.clone())  # later layers may work in place on the tops
        return [y, norm][: 1 + self._gives_norm]

    def backward(self, ctx: Context, g: Tensor, *norm_diff: Tensor) -> Tensor:
        y, norm = ctx.saved
        norm_slope = y if self.normalize_type == "L2" else y.sign()
        diff = (g - norm_slope * (g * y).sum(1, keepdim=True)) / norm
        return (diff + norm_diff[0] * norm_slope if self.bp_norm else diff).reshape(ctx.shapes[0])

    def _norm(self, x: Tensor) -> Tensor:
        if self.normalize_type == "L2":
            return (x.square().sum(1, keepdim=True) + _EPS).sqrt()
        return x.abs().sum(1, keepdim=True) + _EPS

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        missing = 4 - len(bottoms[0])

        def unit(x: Tensor) -> Tensor:
            x = with_trailing_axes(x, missing)
            return x / self._norm(x)

        if self._gives_norm:
            return Branches(unit, lambda x: self._norm(with_trailing_axes(x, missing)))
        return unit


@fork_layer("NormL2")
class NormL2(Layer):
    """arcface-caffe's. Divides each whole item by its L2 norm."""

    allows_in_place = False

    def reshape(self, x: Shape) -> list[Shape]:
        return [legacy_shape(x)]

    @staticmethod
    def _norm(x: Tensor) -> Tensor:
        return (x.square().sum((1, 2, 3), keepdim=True) + 1e-7).sqrt()

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        x = x.reshape(legacy_shape(x.shape))
        norm = self._norm(x)
        y = x / norm
        if any(ctx.needs):
            ctx.save(y.clone(), norm)
        return y

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        y, norm = ctx.saved
        return ((g - y * (g * y).sum((1, 2, 3), keepdim=True)) / norm).reshape(ctx.shapes[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        missing = 4 - len(bottoms[0])
        return [lambda x: with_trailing_axes(x, missing), lambda x: x / self._norm(x)]
