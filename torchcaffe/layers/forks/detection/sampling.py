"""Bilinear sampling of many regions at once, on a grid of rows and columns in each."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape
from ....kernels.modes import is_eager_on_cpu


class Taps(NamedTuple):
    """Along one axis, what each output of each region sums: (regions, outputs, taps)."""

    cells: Tensor  # -1 for none, since a weight of 0 would not stop a NaN
    weights: Tensor

    def only(self, kept: Tensor) -> "Taps":
        return Taps(torch.where(kept, self.cells, -1), self.weights)


def linear_taps(positions: Tensor, length: int, margin: float = 0.5) -> Taps:
    """The two cells around each position. One further out than `margin` has none."""
    inside = (positions >= -margin) & (positions <= length - 1 + margin)
    positions = torch.where(inside, positions, 0).clamp(0, length - 1)
    low = positions.floor()
    cells = torch.stack([low, (low + 1).clamp(max=length - 1)], -1).long()
    weights = torch.stack([1 - (positions - low), positions - low], -1)
    return Taps(cells, weights).only(inside[..., None])


def sample(x: Tensor, images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """(regions, C, rows, columns), from the maps of each region's image."""
    table = F.pad(x.permute(0, 2, 3, 1).flatten(0, 2), (0, 0, 0, 1)).contiguous()
    cells, weights = _crossed(x.shape, images, rows, columns)
    weights = weights.to(x.dtype)
    if is_eager_on_cpu(x):
        y = F.embedding_bag(cells, table, mode="sum", per_sample_weights=weights)
    else:
        y = table[cells[:, 0]] * weights[:, :1]
        for tap in range(1, cells.shape[1]):
            y = y + table[cells[:, tap]] * weights[:, tap, None]
    grid = images.shape[0], rows.cells.shape[1], columns.cells.shape[1]
    return y.view(*grid, x.shape[1]).permute(0, 3, 1, 2)


def spread(g: Tensor, x: Shape, images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """The transpose of `sample`: a diff for maps of shape `x`."""
    batch, channels, height, width = x
    cells, weights = _crossed(x, images, rows, columns)
    g, weights = g.permute(0, 2, 3, 1).flatten(0, 2), weights.to(g.dtype)
    table = g.new_zeros(batch * height * width + 1, channels)
    for tap in range(cells.shape[1]):
        table = table.index_add(0, cells[:, tap], g * weights[:, tap, None])
    return table[:-1].view(batch, height, width, channels).permute(0, 3, 1, 2)


def _crossed(x: Shape, images: Tensor, rows: Taps, columns: Taps) -> tuple[Tensor, Tensor]:
    """(outputs, taps) rows of a table of every cell, which ends in a row of zeros."""
    batch, _, height, width = x
    row, row_weight = (part[:, :, None, :, None] for part in rows)
    column, column_weight = (part[:, None, :, None, :] for part in columns)
    cells = (images[:, None, None, None, None] * height + row) * width + column
    cells = torch.where((row < 0) | (column < 0), batch * height * width, cells)
    return cells.flatten(3).flatten(0, 2), (row_weight * column_weight).flatten(3).flatten(0, 2)
