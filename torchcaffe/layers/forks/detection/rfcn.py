"""R-FCN's PSROIPooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ....kernels.modes import can_read
from ...base import Diffs, Layer
from ...context import Context
from ...forms import Form
from ...plain import detection as plain
from ...plain.detection import bin_edges, round_as_c
from ...registry import fork_layer
from .rois import bin_spans, check_rois, read_rois


@fork_layer("PSROIPooling", block="psroi_pooling_param")
class PSROIPooling(Layer):
    """The mean of each of `group_size`² bins in every region, each bin from its own channels."""

    bottom_count = (2, 2)
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.psroi_pooling_param
        self.spatial_scale: float = settings.spatial_scale
        self.output_dim: int = settings.output_dim
        self.group_size: int = settings.group_size
        if min(self.output_dim, self.group_size) < 1 or not settings.HasField("spatial_scale"):
            raise DefinitionError("give spatial_scale, and output_dim and group_size above 0")

    def reshape(self, x: Shape, rois: Shape) -> list[Shape]:
        check_rois(x, rois)
        channels = self.output_dim * self.group_size**2
        if x[1] != channels:
            raise ShapeError(
                f"output_dim and group_size need {channels} channels, but the shape is {show(x)}"
            )
        return [(rois[0], self.output_dim, self.group_size, self.group_size)]

    def forward(self, ctx: Context, x: Tensor, rois: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        images, corners = read_rois(rois, batch)
        x1, y1, x2, y2 = round_as_c(corners).unbind(1)  # before scaling, unlike ROIPooling
        # A bin's mean is a product of the map with weights for its rows and for its columns.
        # The images of the batch count as further rows.
        own = images.safe[:, None] == torch.arange(batch, device=x.device)
        rows = self._weights(y1, y2, height, x)[:, :, None] * own[:, None, :, None]
        rows = rows.flatten(2).transpose(0, 1)  # (bin row, R, N * H)
        columns = self._weights(x1, x2, width, x).transpose(0, 1)  # (bin column, R, W)
        ctx.save(rows, columns, constant=True)

        if can_read(x) and x.sum().isfinite():
            y = self._means(x, rows, columns)
        else:  # a weight of 0 would carry a NaN or an infinity into bins that do not hold it
            y = self._means(x.nan_to_num(0, 0, 0), rows, columns)
            for infinity in (torch.inf, -torch.inf):
                marked = ((x == infinity) | x.isnan()).to(x.dtype)
                y = torch.where(self._means(marked, rows, columns) > 0, y + infinity, y)
        return images.flag(y).permute(2, 3, 0, 1).contiguous()

    def _means(self, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """(bin row, bin column, R, output_dim)."""
        (batch, _, height, width), k = x.shape, self.group_size
        maps = x.reshape(batch, self.output_dim, k, k, height, width).permute(2, 3, 5, 1, 0, 4)
        sums = (columns @ maps.flatten(3)).unflatten(3, (self.output_dim, batch * height))
        return (sums @ rows[:, None, :, :, None]).squeeze(4)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        if not ctx.needs[0]:
            return None
        (batch, _, height, _), (rows, columns) = ctx.shapes[0], ctx.saved
        sums = g.permute(2, 3, 0, 1)[..., None] * rows[:, None, :, None, :]
        maps = (columns.mT @ sums.flatten(3)).unflatten(3, (self.output_dim, batch, height))
        return maps.permute(4, 3, 0, 1, 5, 2).reshape(ctx.shapes[0]), None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.PSROIPooling(self.output_dim, self.group_size, self.spatial_scale)

    def _weights(self, low: Tensor, high: Tensor, length: int, like: Tensor) -> Tensor:
        """(R, bins, length): 1 / a bin's size in its cells, and 0 elsewhere."""
        start, end = low * self.spatial_scale, (high + 1) * self.spatial_scale
        edges = bin_edges((end - start).clamp(min=0.1), self.group_size) + start[:, None]
        first, stop = (edge[:, :, None] for edge in bin_spans(edges, length))
        cells = torch.arange(length, device=like.device)
        return ((cells >= first) & (cells < stop)).to(like.dtype) / (stop - first).clamp(min=1)
