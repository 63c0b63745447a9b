"""RRPN's RotateROIPooling."""

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import ConversionError, ShapeError
from ....formats.schema import Message
from ....kernels.modes import is_exporting, uncompiled
from ...base import Diffs
from ...context import Context
from ...plain.detection import round_as_c
from ...registry import fork_layer
from .rois import PoolsRegions, read_rois


@fork_layer("RotateROIPooling", block="rotate_pooling_param")
class RotateROIPooling(PoolsRegions):
    """The maximum, at least 0, of each bin of rows (image, x, y, height, width, degrees)."""

    bottom_count = (3, 3)
    shapes_depend_on_values = True  # those of its work, not of its top
    _columns = 6

    def __init__(self, spec: Message) -> None:
        self._read_bins(spec.rotate_pooling_param)

    def reshape(self, x: Shape, rois: Shape, *info: Shape) -> list[Shape]:
        if count(info[0]) < 2:
            raise ShapeError(f"im_info must hold height and width, but is {show(info[0])}")
        return super().reshape(x, rois)

    def forward(self, ctx: Context, x: Tensor, rois: Tensor, info: Tensor) -> Tensor:
        if is_exporting():
            raise ConversionError(
                "the size of its bins depends on the values, so it cannot be exported; export up "
                "to its bottoms, with load(..., outputs=[...])"
            )
        batch, channels, height, width = x.shape
        images, regions = read_rois(rois, batch, self._columns)
        grid = len(rois), *self.bins
        bins, cells = uncompiled(self._members)(images.safe, regions, info, height, width)
        table = x.permute(0, 2, 3, 1).flatten(0, 2)
        values = torch.where(table > 0, table, 0)[cells]
        bins = bins[:, None].expand_as(values)
        y = x.new_zeros(count(grid), channels).scatter_reduce(0, bins, values, "amax")
        if ctx.needs[0]:  # the first of equal values wins, and a 0 never does
            wins = (values == y.gather(0, bins)) & (values > 0)
            nowhere = torch.full_like(y, len(table), dtype=torch.long)
            winners = torch.where(wins, cells[:, None], len(table))
            ctx.save(nowhere.scatter_reduce(0, bins, winners, "amin"))
        return images.flag(y).view(*grid, channels).permute(0, 3, 1, 2)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        if not ctx.needs[0]:
            return None
        batch, channels, height, width = ctx.shapes[0]
        diff = g.new_zeros(batch * height * width + 1, channels)
        diff = diff.scatter_add(0, ctx.saved[0], g.permute(0, 2, 3, 1).flatten(0, 2))
        return diff[:-1].view(batch, height, width, channels).permute(0, 3, 1, 2), None, None

    def _members(
        self, images: Tensor, regions: Tensor, info: Tensor, height: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """Each pair of a bin and a cell within it, as rows of the top and of the maps."""
        if regions.is_meta or not len(regions):
            return images[:0], images[:0]
        points = self._corners(regions)
        around = points[:, :-1, :-1], points[:, 1:, :-1], points[:, :-1, 1:], points[:, 1:, 1:]
        corners = torch.stack(around).flatten(1, 3)
        # The fork's GPU code rounds the picture's size down; its CPU code, to the nearest.
        size = (info.flatten()[:2].flip(0).float() * self.spatial_scale).trunc()
        last = round_as_c(corners.amax(0)).minimum(
            size.minimum(size.new_tensor([width, height])) - 1
        )
        first = round_as_c(corners.amin(0)).clamp(min=0)

        sides = (last - first + 1).nan_to_num(0).clamp(min=0).long()
        areas = sides.prod(1)
        bins = torch.repeat_interleave(areas)
        place = torch.arange(len(bins), device=bins.device) - (areas.cumsum(0) - areas)[bins]
        cells = first[bins] + torch.stack([place % sides[bins, 0], place // sides[bins, 0]], 1)
        edges = (corners[1:3] - corners[0])[:, bins]
        along = (edges * (cells - corners[0, bins])).sum(2)
        inside = ((along >= 0) & (along < edges.square().sum(2))).all(0)
        bins, (column, row) = bins[inside], cells[inside].long().unbind(1)
        return bins, (images[bins // count(self.bins)] * height + row) * width + column

    def _corners(self, regions: Tensor) -> Tensor:
        """(R, pooled_h + 1, pooled_w + 1, 2), rounded at each step as the fork does."""
        angle = (regions[:, 4].double() / 180 * 3.1415926535).float().double()
        cos, sin = angle.cos().float(), angle.sin().float()
        x, y, height, width = (regions[:, :4] * self.spatial_scale).unbind(1)
        across = torch.stack([cos, -sin], 1) * (width.double() / self.pooled_w).float()[:, None]
        down = torch.stack([sin, cos], 1) * (height.double() / self.pooled_h).float()[:, None]
        start = across * (-self.pooled_w / 2) + down * (-self.pooled_h / 2) + torch.stack([x, y], 1)
        rows, columns = (torch.arange(n + 1, device=regions.device)[:, None] for n in self.bins)
        steps = across[:, None, None] * columns + down[:, None, None] * rows[:, None]
        return steps + start[:, None, None]
