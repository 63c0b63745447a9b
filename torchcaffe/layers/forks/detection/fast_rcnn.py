"""Fast R-CNN's ROIPooling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape
from ....formats.schema import Message
from ...base import Diffs
from ...context import Context
from ...forms import Form
from ...plain import detection as plain
from ...plain.detection import bin_edges, round_as_c
from ...registry import fork_layer
from ...stock.pooling_window import lowest, without_nan
from ..choices import StoredBlobs, fork_clue
from .range_max import Span, rectangle_maxima
from .rois import PoolsRegions, bin_spans, padded, read_rois


@fork_clue("ROIPooling")
def _widen_placeholders(net: Message, stored: StoredBlobs) -> None:
    """person_search declares its regions as (1, 4), though each has five values."""
    regions = {
        name for layer in net.layer if layer.type == "ROIPooling" for name in layer.bottom[1:]
    }
    for layer in net.layer:
        if len(layer.input_param.shape) == len(layer.top):
            for top, shape in zip(layer.top, layer.input_param.shape, strict=True):
                if top in regions and list(shape.dim) == [1, 4]:
                    shape.dim[1] = 5


@fork_layer("ROIPooling", block="roi_pooling_param")
class ROIPooling(PoolsRegions):
    """The maximum of each of `pooled_h` by `pooled_w` bins in every region; 0 in an empty bin."""

    def __init__(self, spec: Message) -> None:
        settings = spec.roi_pooling_param
        self._read_bins(settings)
        self.pad_ratio: float = settings.pad_ratio
        self._is_ms_cnns: bool = settings.ms_cnn
        self._is_cascades: bool = settings.HasField("pad_ratio")

    def forward(self, ctx: Context, x: Tensor, rois: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        images, corners = read_rois(rois, batch)
        corners = round_as_c(padded(corners, self.pad_ratio) * self.spatial_scale)
        x1, y1, x2, y2 = corners.unbind(1)
        rows, columns = _spans(y1, y2, self.pooled_h, height), _spans(x1, x2, self.pooled_w, width)
        y, *positions = rectangle_maxima(without_nan(x), images.safe, rows, columns, ctx.needs[0])
        empty = (rows[1] <= rows[0])[:, :, None, None] | (columns[1] <= columns[0])[
            :, None, :, None
        ]
        if positions:
            missed = self._missed(positions[0], corners, height, width)
            cells = images.safe.view(-1, 1, 1, 1) * (height * width) + positions[0]
            ctx.save(cells, empty | missed | (y == lowest(y)))
        return images.flag(y.masked_fill(empty, 0)).permute(0, 3, 1, 2).contiguous()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        if not ctx.needs[0]:
            return None
        (batch, channels, height, width), (cells, dropped) = ctx.shapes[0], ctx.saved
        terms = g.permute(0, 2, 3, 1).masked_fill(dropped, 0).flatten(0, 2)
        diff = g.new_zeros(batch * height * width, channels)
        diff = diff.scatter_add(0, cells.flatten(0, 2), terms)
        return diff.view(batch, height, width, channels).permute(0, 3, 1, 2), None

    def _missed(self, positions: Tensor, corners: Tensor, height: int, width: int) -> Tensor:
        """The maxima to which the fork's backward passes no gradient."""
        row, column = positions // width, positions % width
        x1, y1, x2, y2 = corners.unbind(1)
        if self._is_ms_cnns:
            down, across = (torch.arange(n, device=row.device)[:, None] for n in self.bins)
            last = [math.floor(n / self.spatial_scale + 0.5) - 1 for n in (height, width)]
            found = _searched(row, y1, y2, down[:, None], last[0])
            return ~(found & _searched(column, x1, x2, across, last[1]))
        if self._is_cascades:
            return torch.zeros_like(row, dtype=torch.bool)
        return (row > y2.view(-1, 1, 1, 1)) | (column > x2.view(-1, 1, 1, 1))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.ROIPooling(self.bins, self.spatial_scale, self.pad_ratio)


def _spans(start: Tensor, end: Tensor, bins: int, length: int) -> Span:
    return bin_spans(bin_edges((end - start + 1).clamp(min=1), bins), length, start[:, None])


def _searched(cells: Tensor, start: Tensor, end: Tensor, bins: Tensor, last: float) -> Tensor:
    """Whether MS-CNN's backward, which clips a region as its forward does not, finds each cell."""
    start, end = start.clamp(min=0), end.clamp(max=last)
    size = bin_edges((end - start + 1).clamp(min=1), bins.numel())[:, 1].view(-1, 1, 1, 1)
    offset = cells - start.view(-1, 1, 1, 1)
    near = (bins >= (offset / size).floor()) & (bins < ((offset + 1) / size).ceil())
    return near & (offset >= 0) & (cells <= end.view(-1, 1, 1, 1))
