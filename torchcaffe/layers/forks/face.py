"""Layers for face recognition: caffe-face's CenterLoss, and happynear's Normalize."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...errors import DefinitionError, ShapeError, UnsupportedError
from ...fillers import Filler
from ...formats.schema import Message, enum_name
from ...shapes import Shape, canonical_axis, count, legacy_shape, show, with_size
from ..base import Diffs, Layer, Param, Tops
from ..context import Context
from ..helpers import differ_only_in_ones, shape_from_axis
from ..labels import read_indices, require_label_count
from ..loss import Loss
from ..registry import fork_layer

_EPS = 1e-6


@fork_layer("CenterLoss")
class CenterLoss(Loss):
    """sum(|x - the centre of its class|²) / 2N, with a learned centre for each class."""

    def __init__(self, spec: Message) -> None:
        settings = spec.center_loss_param
        self.num_output: int = settings.num_output
        self.axis: int = settings.axis
        self._filler = Filler.from_message(settings.center_filler)
        if not self.num_output:
            raise DefinitionError("num_output, the number of classes, must be above 0")

    def setup(self, x: Shape, labels: Shape) -> list[Param]:
        self.features = count(x[canonical_axis(self.axis, x) :])
        return [Param("centers", (self.num_output, self.features), self._filler)]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [shape_from_axis(self.axis, (count(stored.get(0, ())) // self.num_output,)), (1,)]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return differ_only_in_ones(stored, wanted)

    def reshape(self, x: Shape, labels: Shape) -> list[Shape]:
        self._require_same_batch(x, labels)
        require_label_count(x, labels, x[0])
        if count(x[1:]) != self.features:
            raise ShapeError(
                f"the centres have {self.features} values, but the bottom has shape {show(x)}"
            )
        return [()]

    def forward(self, ctx: Context, x: Tensor, labels: Tensor, centers: Tensor) -> Tensor:
        classes = read_indices(labels.flatten(), self.num_output)
        distance = x.reshape(-1, self.features) - centers.index_select(0, classes.safe)
        ctx.save(distance, classes.safe)
        return classes.flag(distance.square().sum() / (2 * x.shape[0]))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        distance, classes = ctx.saved
        dx = pull = None
        if ctx.needs[0]:
            dx = (distance * (g / distance.shape[0])).reshape(ctx.shapes[0])
        if ctx.needs[2]:
            # Not a gradient: the paper's update of the centres, which no loss weight scales.
            sums = distance.new_zeros(ctx.shapes[2]).index_add(0, classes, -distance)
            ones = distance.new_ones(self.num_output, 1)
            pull = sums / ones.index_add(0, classes, torch.ones_like(distance[:, :1]))
        return dx, None, pull


def _has_no_blob(spec: Message) -> bool:
    is_ssds = spec.HasField("norm_param") or spec.param or spec.blobs
    return spec.HasField("normalize_param") or not is_ssds


@fork_layer("Normalize", _has_no_blob)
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
        if self.normalize_type == "L2":
            norm = (x.square().sum(1, keepdim=True) + _EPS).sqrt()
        else:
            norm = x.abs().sum(1, keepdim=True) + _EPS
        y = x / norm
        if any(ctx.needs):
            ctx.save(y.clone(), norm.clone())  # later layers may work in place on the tops
        return [y, norm][: 1 + self._gives_norm]

    def backward(self, ctx: Context, g: Tensor, *norm_diff: Tensor) -> Tensor:
        y, norm = ctx.saved
        norm_slope = y if self.normalize_type == "L2" else y.sign()
        diff = (g - norm_slope * (g * y).sum(1, keepdim=True)) / norm
        return (diff + norm_diff[0] * norm_slope if self.bp_norm else diff).reshape(ctx.shapes[0])
