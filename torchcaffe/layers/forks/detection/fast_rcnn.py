"""Fast R-CNN's ROIPooling and SmoothL1Loss."""

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Diffs, Layer
from ...context import Context
from ...registry import fork_layer
from ...stock.loss import NormalisedLoss
from ...stock.pooling_window import lowest, without_nan
from ..choices import fork_option
from .range_max import Span, rectangle_maxima
from .rois import bin_edges, bin_spans, check_rois, read_rois, round_as_c


@fork_option("fast_rcnn_loss", "SmoothL1Loss divides by N, as in Fast R-CNN and SSD", ["rfcn_loss"])
def _fast_rcnn_loss(layer: Message) -> None:
    if layer.type == "SmoothL1Loss":
        layer.ClearField("loss_param")
        layer.loss_param.normalization = "BATCH_SIZE"


@fork_option("rfcn_loss", "SmoothL1Loss obeys loss_param, or else divides by N*H*W, as in R-FCN")
def _rfcn_loss(layer: Message) -> None:
    if layer.type == "SmoothL1Loss":
        settings = layer.loss_param
        settings.pre_fixed_normalizer = settings.pre_fixed_normalizer  # only R-FCN's has it


@fork_layer("ROIPooling", block="roi_pooling_param")
class ROIPooling(Layer):
    """The maximum of each of `pooled_h` by `pooled_w` bins in every region; 0 in an empty bin."""

    bottom_count = (2, 2)
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.roi_pooling_param
        self.pooled_h: int = settings.pooled_h
        self.pooled_w: int = settings.pooled_w
        self.spatial_scale: float = settings.spatial_scale
        if not (self.pooled_h and self.pooled_w):
            raise DefinitionError("pooled_h and pooled_w must be above 0")

    def reshape(self, x: Shape, rois: Shape) -> list[Shape]:
        check_rois(x, rois)
        return [(rois[0], x[1], self.pooled_h, self.pooled_w)]

    def forward(self, ctx: Context, x: Tensor, rois: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        images, corners = read_rois(rois, batch)
        x1, y1, x2, y2 = round_as_c(corners * self.spatial_scale).unbind(1)
        rows, columns = _spans(y1, y2, self.pooled_h, height), _spans(x1, x2, self.pooled_w, width)
        y, *positions = rectangle_maxima(without_nan(x), images.safe, rows, columns, ctx.needs[0])
        empty = (rows[1] <= rows[0])[:, :, None, None] | (columns[1] <= columns[0])[
            :, None, :, None
        ]
        if positions:
            # The fork passes no gradient to a cell beyond the region's second corner.
            row, column = positions[0] // width, positions[0] % width
            beyond = (row > y2.view(-1, 1, 1, 1)) | (column > x2.view(-1, 1, 1, 1))
            cells = images.safe.view(-1, 1, 1, 1) * (height * width) + positions[0]
            ctx.save(cells, empty | beyond | (y == lowest(y)))
        return images.flag(y.masked_fill(empty, 0)).permute(0, 3, 1, 2).contiguous()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        if not ctx.needs[0]:
            return None
        (batch, channels, height, width), (cells, dropped) = ctx.shapes[0], ctx.saved
        terms = g.permute(0, 2, 3, 1).masked_fill(dropped, 0).flatten(0, 2)
        diff = g.new_zeros(batch * height * width, channels)
        diff = diff.scatter_add(0, cells.flatten(0, 2), terms)
        return diff.view(batch, height, width, channels).permute(0, 3, 1, 2), None


def _spans(start: Tensor, end: Tensor, bins: int, length: int) -> Span:
    return bin_spans(bin_edges((end - start + 1).clamp(min=1), bins), length, start[:, None])


def is_faster_rcnns(spec: Message) -> bool:
    """R-FCN's SmoothL1Loss has neither a sigma nor outside weights."""
    return len(spec.bottom) == 4 or bool(spec.HasField("smooth_l1_loss_param"))


@fork_layer("SmoothL1Loss", block="smooth_l1_loss_param")
class SmoothL1Loss(NormalisedLoss):
    """Quadratic within 1/`sigma`² and linear beyond, with optional inside and outside weights."""

    bottom_count = (2, 4)
    refused_bottoms = ()
    unforced_bottoms = ()
    normalization = "BATCH_SIZE"
    _is_rfcns = False

    def __init__(self, spec: Message) -> None:
        self.sigma: float = spec.smooth_l1_loss_param.sigma
        if not self.sigma:
            raise DefinitionError("sigma must not be 0")
        # Fast and Faster R-CNN always divide by axis 0. R-FCN obeys loss_param.
        settings = spec.loss_param
        self._read_loss_param(settings, "BATCH_SIZE" if is_faster_rcnns(spec) else "VALID")
        self._is_rfcns = settings.HasField("pre_fixed_normalizer")

    def reshape(self, a: Shape, *others: Shape) -> list[Shape]:
        for other in others:
            self._require_same_batch(a, other)
            if count(other) != count(a):
                raise ShapeError(
                    f"the bottoms must have one count, but have {show(a)} and {show(other)}"
                )
        if not self._is_rfcns and a[0] and self._divisor(a) != a[0]:
            raise DefinitionError(
                f"the forks disagree at shape {show(a)}: Fast R-CNN's divides by {a[0]}, and "
                f"R-FCN's by {self._divisor(a)}. Choose with the fork option 'fast_rcnn_loss' or "
                "'rfcn_loss'"
            )
        return [()]

    def forward(self, ctx: Context, a: Tensor, b: Tensor, *weights: Tensor) -> Tensor:
        factors = [weight.reshape_as(a) for weight in weights]
        error, knee = a - b.reshape_as(a), self.sigma**-2
        error = error * factors[0] if factors else error
        terms = torch.where(error.abs() < knee, error.square() / (2 * knee), error.abs() - knee / 2)
        if any(ctx.needs):
            slope = (error / knee).clamp(-1, 1)
            for factor in factors:
                slope = slope * factor
            ctx.save(slope)
        return (terms * factors[1] if len(factors) > 1 else terms).sum() / self._divisor(a.shape)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        diff = ctx.saved[0] * (g / self._divisor(ctx.shapes[0]))
        return diff, -diff.reshape(ctx.shapes[1]) if ctx.needs[1] else None

    def _divisor(self, a: Shape) -> int:
        if self.normalization == "NONE":
            return 1
        return a[0] if self.normalization == "BATCH_SIZE" else a[0] * count(a[2:])
