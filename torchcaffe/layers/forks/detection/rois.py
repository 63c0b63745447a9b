"""What the layers that pool regions share. A region is a row (batch index, x1, y1, x2, y2)."""

import torch
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import ShapeError
from ...stock.labels import Indices, read_indices


def check_rois(x: Shape, rois: Shape) -> None:
    require_axes(x, 4)
    if len(rois) < 2 or count(rois[1:]) != 5:
        raise ShapeError(f"the regions must have shape (R, 5), but have {show(rois)}")
    if count(x) == 0:
        raise ShapeError(f"there is nothing to pool in shape {show(x)}")


def read_rois(rois: Tensor, batch: int) -> tuple[Indices, Tensor]:
    """Each region's image, and its corners in float32, in which the forks place their bins."""
    rows = rois.flatten(1)
    return read_indices(rows[:, 0], batch, noun="batch index"), rows[:, 1:].float()


def round_as_c(values: Tensor) -> Tensor:
    """Halves go away from zero, where torch.round takes them to the even side."""
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


def bin_edges(extent: Tensor, bins: int) -> Tensor:
    """(R, bins + 1) multiples of a bin's size. Their last digit decides which cells a bin has."""
    size = (extent.double() / bins).float()  # some kernels would multiply by 1 / bins instead
    return torch.arange(bins + 1, device=extent.device, dtype=torch.float32) * size[:, None]


def bin_spans(edges: Tensor, length: int, start: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """The first cell of each bin and the one past its last, within an axis of that length."""
    first, stop = edges[:, :-1].floor() + start, edges[:, 1:].ceil() + start
    return first.long().clamp(0, length), stop.long().clamp(0, length)
