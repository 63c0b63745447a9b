"""DeepLab's `hole`, `strict_dim` and Padding, MatWrite's stand-in, and whose labels a net has."""

from collections.abc import Sequence
from fractions import Fraction

import torch.nn.functional as F
from torch import Tensor, nn

from ....core.shapes import Shape, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, given, to_text
from ...base import MANY, Layer, Placement
from ...context import Context
from ...forms import Form
from ...registry import fork_layer
from ...stock.convolution import Convolution, Deconvolution
from ...stock.im2col import Im2col
from ..choices import StoredBlobs, fork_clue, fork_option

_HOLES = ("hole", "hole_h", "hole_w")


@fork_option("nearest_labels", "ImageSegData resizes labels as DeconvNet's", ["blended_labels"])
def _nearest_labels(layer: Message) -> None:
    if layer.type == "ImageSegData":
        layer.image_data_param.nearest_labels = True


@fork_option("blended_labels", "it resizes them bilinearly, as DeepLab's and PSPNet's")
def _blended_labels(layer: Message) -> None:
    if layer.type == "ImageSegData":
        layer.image_data_param.nearest_labels = False


@fork_clue("ImageSegData")
def _labels_by_the_other_layers(net: Message, stored: StoredBlobs) -> None:
    is_deconvnets = any(layer.type in ("Unpooling", "EltwiseAccuracy") for layer in net.layer)
    is_deeplabs = any(
        layer.type in ("Interp", "SegAccuracy")
        or _has_holes(layer)
        or given(layer.transform_param, "scale_factors", "crop_height")
        or layer.image_data_param.HasField("normalize")  # DSS's, which comes from DeepLab's
        for layer in net.layer
    )
    for layer in net.layer if is_deconvnets != is_deeplabs else ():
        if not layer.image_data_param.HasField("nearest_labels"):
            (_nearest_labels if is_deconvnets else _blended_labels)(layer)


def _has_holes(spec: Message) -> bool:
    settings = spec.convolution_param
    return any(map(settings.HasField, _HOLES))


def _dilated(spec: Message) -> Message:
    spec = to_text(spec)
    settings = spec.convolution_param
    fields = given(settings, *_HOLES, "dilation")
    if fields in (["hole"], ["hole_h", "hole_w"]):
        settings.dilation.extend(getattr(settings, name) for name in fields)
    elif fields not in ([], ["dilation"]):
        raise DefinitionError("give either hole, or hole_h and hole_w, or dilation")
    return spec


@fork_layer("Convolution", lambda spec: _has_holes(spec) or not spec.strict_dim)
class HoleConvolution(Convolution):
    """DeepLab v1's: `hole` is dilation, and `strict_dim: false` takes weights of any shape."""

    def __init__(self, spec: Message) -> None:
        super().__init__(_dilated(spec))
        self._is_strict: bool = spec.strict_dim

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return not self._is_strict or super().accepts_stored(stored, wanted)


@fork_layer("Deconvolution", _has_holes)
class HoleDeconvolution(Deconvolution):
    """With DeepLab v1's `hole` for dilation."""

    def __init__(self, spec: Message) -> None:
        super().__init__(_dilated(spec))


@fork_layer("Im2col", _has_holes)
class HoleIm2col(Im2col):
    """With DeepLab v1's `hole` for dilation."""

    def __init__(self, spec: Message) -> None:
        super().__init__(_dilated(spec))


@fork_layer("Padding", block="padding_param")
class Padding(Layer):
    """DeepLab v1's: adds `pad_beg` and `pad_end` rows and columns of 0, or cuts them off."""

    makes_new_top = True
    mixed_precision = "any"

    def __init__(self, spec: Message) -> None:
        self.pad_beg: int = spec.padding_param.pad_beg
        self.pad_end: int = spec.padding_param.pad_end
        if self.pad_beg * self.pad_end < 0:
            raise DefinitionError("pad_beg and pad_end must not differ in sign")

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        size = [side + self.pad_beg + self.pad_end for side in x[2:]]
        if min(size) < 1:
            raise ShapeError(f"pad_beg and pad_end leave nothing of shape {show(x)}")
        return [(*x[:2], *size)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.pad(x, (self.pad_beg, self.pad_end) * 2)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return F.pad(g, (-self.pad_beg, -self.pad_end) * 2)

    def placements(self) -> list[Placement]:
        return [Placement(start=Fraction(-self.pad_beg))] * 2

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.ZeroPad2d((self.pad_beg, self.pad_end, self.pad_beg, self.pad_end))


@fork_layer("MatWrite", block="mat_write_param")
class MatWriteStandIn(Layer):
    """DeepLab's: writes each bottom to a .mat file, in a Net. The module writes nothing."""

    bottom_count = (1, MANY)
    top_count = (0, 0)

    def __init__(self, spec: Message) -> None:
        self.prefix: str = spec.mat_write_param.prefix
        if spec.mat_write_param.period < 1 or spec.mat_write_param.strip < 0:
            raise DefinitionError("period must be above 0, and strip must not be below 0")

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        return []

    def caution(self, *bottoms: Shape) -> str | None:
        return "only a torchcaffe.Net writes its files; name its bottoms in `outputs` to get them"

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        return []

    def backward(self, ctx: Context) -> None:
        return None
