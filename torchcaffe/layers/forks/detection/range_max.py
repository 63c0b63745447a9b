"""The maxima of many rectangles at once, from tables of the maxima of power-of-two blocks.

Any rectangle is the union of four such blocks, one at each corner, so it takes four look-ups.
"""

import torch
from torch import Tensor

from ....kernels.modes import can_read, is_exporting

# An export with a free size has this many, and gives NaN for a side of over 256 cells.
_FREE_LEVELS = 8

Span = tuple[Tensor, Tensor]  # the first cell and the one past the last
_Best = list[Tensor]  # values, then their positions if those are wanted


def rectangle_maxima(
    x: Tensor, images: Tensor, rows: Span, columns: Span, with_positions: bool
) -> _Best:
    """For (N, C, H, W), R images, (R, P) row spans and (R, Q) column spans: (R, P, Q, C) maxima.

    Positions count within a plane, and go to the first of equal values. What an empty rectangle
    gives has no meaning.
    """
    batch, _, height, width = x.shape
    best = [x.permute(0, 2, 3, 1)]
    if with_positions:
        positions = torch.arange(height * width, device=x.device, dtype=torch.int32)
        best.append(positions.view(height, width, 1).expand_as(best[0]))
    row_levels, column_levels = _levels(rows, height), _levels(columns, width)
    row_level, row_starts = _blocks(rows, height, row_levels)
    column_level, column_starts = _blocks(columns, width, column_levels)
    tables = _doubled(_doubled(best, -2, column_levels), -3, row_levels)
    tables = [table.flatten(0, 4) for table in tables]

    level = row_level[:, :, None] * column_levels + column_level[:, None, :]
    plane = (level * batch + images[:, None, None]) * height
    winner: _Best = []
    for row in row_starts:
        for column in column_starts:
            index = (plane + row[:, :, None]) * width + column[:, None, :]
            found = [table.index_select(0, index.flatten()) for table in tables]
            winner = _better(winner, found) if winner else found
    values, *where = (part.view(*level.shape, x.shape[1]) for part in winner)
    if _is_free(height) or _is_free(width):
        tall, wide = rows[1] - rows[0] > 2**row_levels, columns[1] - columns[0] > 2**column_levels
        values = values.masked_fill(tall[:, :, None, None] | wide[:, None, :, None], torch.nan)
    return [values, *where]


def _blocks(span: Span, length: int, levels: int) -> tuple[Tensor, Span]:
    """For each span, the level of its blocks and where the two of them start."""
    first, stop = span
    sizes = torch.tensor([2**level for level in range(levels)], device=first.device)
    level = ((stop - first)[..., None] >= sizes).sum(-1).clamp(min=1) - 1
    return level, (first.clamp(max=length - 1), (stop - sizes[level]).clamp(min=0))


def _levels(span: Span, length: int) -> int:
    """How many block sizes there must be for two blocks to cover every span."""
    if _is_free(length):
        return _FREE_LEVELS
    # Only eager code on the CPU can look at the values without waiting or breaking a graph.
    if can_read(span[0]) and span[0].numel():
        length = int((span[1] - span[0]).max())
    levels = 1
    while 2**levels < length:
        levels += 1
    return levels


def _is_free(length: int) -> bool:
    return is_exporting() and not isinstance(length, int)


def _doubled(best: _Best, axis: int, levels: int) -> _Best:
    """Stack on a new first axis the best of the next 1, 2, 4, ... cells along that axis."""
    length = best[0].shape[axis]
    cells = torch.arange(length, device=best[0].device)
    found = [[part.contiguous() for part in best]]
    for level in range(levels - 1):
        further = (cells + 2**level).clamp(max=length - 1)
        found.append(_better(found[-1], [part.index_select(axis, further) for part in found[-1]]))
    return [torch.stack([entry[i] for entry in found]) for i in range(len(best))]


def _better(a: _Best, b: _Best) -> _Best:
    values = torch.maximum(a[0], b[0])
    if len(a) == 1:
        return [values]
    second_wins = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
    return [values, torch.where(second_wins, b[1], a[1])]
