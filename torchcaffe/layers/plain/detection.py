"""Stand-ins for detectors' layers. A region is a row (image, x1, y1, x2, y2)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ROIPooling(nn.Module):
    """The maximum of each bin of each region; 0 in an empty bin."""

    def __init__(
        self, bins: tuple[int, int], spatial_scale: float, pad_ratio: float = 0.0
    ) -> None:
        super().__init__()
        self.bins = bins
        self.spatial_scale = spatial_scale
        self.pad_ratio = pad_ratio

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        return roi_pool(x, rois, self.bins, self.spatial_scale, self.pad_ratio)


@torch.fx.wrap
def roi_pool(
    x: Tensor, rois: Tensor, bins: tuple[int, int], scale: float, pad_ratio: float
) -> Tensor:
    """Any bin is the union of four blocks whose sides are powers of two."""
    images, corners = regions_of(rois, pad_ratio)
    x1, y1, x2, y2 = round_as_c(corners * scale).unbind(1)
    table, top, bottom, tall = bin_blocks(x.permute(0, 2, 3, 1), 1, y1, y2, bins[0])
    table, left, right, wide = bin_blocks(table, 2, x1, x2, bins[1])
    images, blocks = images[:, None, None], []
    for row in (top, bottom):
        for column in (left, right):
            blocks.append(table[images, row[:, :, None], column[:, None, :]])
    y = torch.stack(blocks).amax(0)
    area = (tall[:, :, None] * wide[:, None, :])[..., None].to(x.dtype)
    return torch.where(area > 0, y, area).permute(0, 3, 1, 2)


def bin_blocks(
    x: Tensor, axis: int, start: Tensor, end: Tensor, bins: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The maxima of the next 1, 2, 4, ... cells, joined along that axis.

    Then where each bin's two blocks lie in those, and the bin's size. An export with a
    free size allows for 256 cells; the size of a longer bin is NaN.
    """
    length = x.shape[axis]
    edges = bin_edges((end - start + 1).clamp(min=1), bins)
    first = (edges[:, :-1].floor() + start[:, None]).long().clamp(0, length)
    stop = (edges[:, 1:].ceil() + start[:, None]).long().clamp(0, length)
    size, cells = stop - first, torch.arange(length, device=x.device)
    tables, step, side, offset = [x], 1, torch.ones_like(size), torch.zeros_like(size)
    while 2 * step < (length if isinstance(length, int) else 256):
        further = tables[-1].index_select(axis, (cells + step).clamp(max=length - 1))
        tables.append(torch.maximum(tables[-1], further))
        step *= 2
        side = torch.where(size >= step, step, side)
        offset = offset + (size >= step).long() * length
    low, high = first.clamp(max=length - 1), (stop - side).clamp(min=0)
    size = torch.where(size > 2 * step, torch.nan, size.float())
    return torch.cat(tables, axis), offset + low, offset + high, size


class PSROIPooling(nn.Module):
    """The mean of each bin of each region, each bin from its own channels."""

    def __init__(self, output_dim: int, group_size: int, spatial_scale: float) -> None:
        super().__init__()
        self.output_dim = output_dim
        self.group_size = group_size
        self.spatial_scale = spatial_scale

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        return psroi_pool(x, rois, self.output_dim, self.group_size, self.spatial_scale)


@torch.fx.wrap
def psroi_pool(x: Tensor, rois: Tensor, outputs: int, k: int, scale: float) -> Tensor:
    """A product of the maps with weights for each bin's rows and columns."""
    batch, _, height, width = x.shape
    images, corners = regions_of(rois)
    x1, y1, x2, y2 = round_as_c(corners).unbind(1)
    own = images[:, None] == torch.arange(batch, device=x.device)
    rows = bin_means(y1 * scale, (y2 + 1) * scale, k, height).to(x.dtype)
    columns = bin_means(x1 * scale, (x2 + 1) * scale, k, width).to(x.dtype)
    maps = x.reshape(batch, outputs, k, k, height, width)
    sums = torch.einsum("ncijhw,rjw->rcijnh", maps, columns)
    rows = rows[:, :, None] * own[:, None, :, None]
    return (sums * rows[:, None, :, None]).sum((4, 5))


def bin_means(start: Tensor, end: Tensor, bins: int, length: int) -> Tensor:
    """(R, bins, length): 1 / a bin's size in its cells, and 0 elsewhere."""
    edges = bin_edges((end - start).clamp(min=0.1), bins) + start[:, None]
    cells = torch.arange(length, device=start.device)
    first, stop = edges[:, :-1, None].floor(), edges[:, 1:, None].ceil()
    inside = (cells >= first) & (cells < stop)
    return inside.double() / inside.sum(2, keepdim=True).clamp(min=1)


class CornerROIAlign(nn.Module):
    """Cascade R-CNN's ROIAlign, which samples the corners of the bins."""

    def __init__(
        self, bins: tuple[int, int], spatial_scale: float, pad_ratio: float = 0.0
    ) -> None:
        super().__init__()
        self.bins = bins
        self.spatial_scale = spatial_scale
        self.pad_ratio = pad_ratio

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        images, corners = regions_of(rois, self.pad_ratio)
        start = corners[:, :2] * self.spatial_scale - 0.5
        size = corners[:, 2:] * self.spatial_scale - 0.5 - start
        rows = start[:, 1:] + bin_edges(size[:, 1], self.bins[0])
        columns = start[:, :1] + bin_edges(size[:, 0], self.bins[1])
        y = bilinear_samples(x, images, rows, columns, 0.5)
        return torch.where((size > 0).all(1)[:, None, None, None], y, 0.0)


class MeanROIAlign(nn.Module):
    """Detectron's ROIAlign: the mean of a grid of samples in each bin."""

    def __init__(
        self, bins: tuple[int, int], spatial_scale: float, sampling_ratio: int
    ) -> None:
        super().__init__()
        self.bins = bins
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        images, corners = regions_of(rois)
        start = corners[:, :2] * self.spatial_scale
        size = (corners[:, 2:] * self.spatial_scale - start).clamp(min=1)
        halves = 2 * self.sampling_ratio
        rows = start[:, 1:] + bin_edges(size[:, 1], self.bins[0] * halves)[:, 1::2]
        columns = start[:, :1] + bin_edges(size[:, 0], self.bins[1] * halves)[:, 1::2]
        y = bilinear_samples(x, images, rows, columns, 1.0)
        return F.avg_pool2d(y, self.sampling_ratio)


class ROIWarping(nn.Module):
    """MNC's: samples each bin's first corner, in a region of whole cells."""

    def __init__(self, bins: tuple[int, int], spatial_scale: float) -> None:
        super().__init__()
        self.bins = bins
        self.spatial_scale = spatial_scale

    def forward(self, x: Tensor, rois: Tensor) -> Tensor:
        images, corners = regions_of(rois)
        corners = round_as_c(corners * self.spatial_scale)
        size = (corners[:, 2:] - corners[:, :2]).clamp(min=0)
        rows = corners[:, 1:2] + bin_edges(size[:, 1], self.bins[0])[:, :-1]
        columns = corners[:, :1] + bin_edges(size[:, 0], self.bins[1])[:, :-1]
        return bilinear_samples(x, images, rows, columns, 0.5)


class MaskResize(nn.Module):
    """MNC's bilinear resizing, with the first corners aligned."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return resize_mask(x, self.size)


@torch.fx.wrap
def resize_mask(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Each image is one region."""
    images = torch.arange(x.shape[0], device=x.device)
    rows = bin_edges(images * 0 + x.shape[2], size[0])[:, :-1]
    columns = bin_edges(images * 0 + x.shape[3], size[1])[:, :-1]
    return bilinear_samples(x, images, rows, columns, 0.5)


@torch.fx.wrap
def bilinear_samples(
    x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, margin: float
) -> Tensor:
    """On a grid in each region's image; 0 more than `margin` outside of the map."""
    last_row, last_column = x.shape[2] - 1, x.shape[3] - 1
    rows, columns = rows[:, :, None], columns[:, None, :]
    inside = (rows >= -margin) & (rows - margin <= last_row)
    inside = inside & (columns >= -margin) & (columns - margin <= last_column)
    rows, columns = rows.clamp(0, last_row), columns.clamp(0, last_column)
    table, images, terms = x.permute(0, 2, 3, 1), images[:, None, None], []
    for row in (rows.floor(), rows.floor() + 1):
        for column in (columns.floor(), columns.floor() + 1):
            weight = (1 - (row - rows).abs()) * (1 - (column - columns).abs())
            at = row.long().clamp(max=last_row), column.long().clamp(max=last_column)
            terms.append(table[images, at[0], at[1]] * weight[..., None].to(x.dtype))
    y = terms[0] + terms[1] + terms[2] + terms[3]
    return torch.where(inside[..., None], y, 0.0).permute(0, 3, 1, 2)


def regions_of(rois: Tensor, pad_ratio: float = 0.0) -> tuple[Tensor, Tensor]:
    """Their images, and their corners, moved out by that share of the size."""
    corners = rois.flatten(1)[:, 1:].float()
    margin = (corners[:, 2:] - corners[:, :2] + 1) * pad_ratio
    return rois.flatten(1)[:, 0].long(), corners + torch.cat([-margin, margin], 1)


def round_as_c(values: Tensor) -> Tensor:
    """Halves go away from zero."""
    return values.trunc() + (2 * (values - values.trunc())).trunc()


@torch.fx.wrap
def bin_edges(extent: Tensor, bins: int) -> Tensor:
    """(R, bins + 1) multiples of a bin's size, rounded as in Caffe."""
    size = (extent.double() / bins).float()
    return torch.arange(bins + 1, device=extent.device) * size[:, None]


class Reorg(nn.Module):
    """Darknet's trade of size for channels, or the reverse. It is no PixelUnshuffle."""

    def __init__(self, stride: int, reverse: bool = False) -> None:
        super().__init__()
        self.stride = stride
        self.reverse = reverse

    def forward(self, x: Tensor) -> Tensor:
        n, c, h, w, s = x.size(0), x.size(1), x.size(2), x.size(3), self.stride
        if self.reverse:
            blocks = x.reshape(n, s, s, c // (s * s), h, w).permute(0, 3, 4, 1, 5, 2)
            return blocks.reshape(n, c // (s * s), h * s, w * s)
        blocks = x.reshape(n, c // (s * s), h, s, w, s).permute(0, 3, 5, 1, 2, 4)
        return blocks.reshape(n, c * s * s, h // s, w // s)


class MaskLoss(nn.Module):
    """MNC's weighted mean of cross-entropies; 0 without any weight."""

    def forward(self, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        terms = F.logsigmoid(x) - x * (1 - targets.reshape_as(x))
        total = torch.where(weights.sum() > 0, weights.sum(), 1.0)
        return -(terms * weights.reshape_as(x)).sum() / total
