"""What the layers that pool regions share. A region is a row (batch index, x1, y1, x2, y2)."""

import torch
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Layer
from ...stock.labels import Indices, read_indices


class PoolsRegions(Layer):
    """From maps and regions, `pooled_h` by `pooled_w` values for each region and channel."""

    bottom_count = (2, 2)
    allows_in_place = False
    _columns = 5

    def _read_bins(self, settings: Message) -> None:
        self.pooled_h: int = settings.pooled_h
        self.pooled_w: int = settings.pooled_w
        self.spatial_scale: float = settings.spatial_scale
        if not (self.pooled_h and self.pooled_w):
            raise DefinitionError("pooled_h and pooled_w must be above 0")

    @property
    def bins(self) -> tuple[int, int]:
        return self.pooled_h, self.pooled_w

    def reshape(self, x: Shape, rois: Shape, *others: Shape) -> list[Shape]:
        check_rois(x, rois, self._columns)
        return [(rois[0], x[1], *self.bins)]


def check_rois(x: Shape, rois: Shape, columns: int = 5) -> None:
    require_axes(x, 4)
    if not (rois and isinstance(rois[0], int) and rois[0] == 1):  # it may be a placeholder
        _require_columns(rois, columns)
    if count(x) == 0:
        raise ShapeError(f"there is nothing to pool in shape {show(x)}")


def _require_columns(rois: Shape, columns: int) -> None:
    if len(rois) < 2 or count(rois[1:]) != columns:
        raise ShapeError(f"the regions must have shape (R, {columns}), but have {show(rois)}")


def read_rois(rois: Tensor, batch: int, columns: int = 5) -> tuple[Indices, Tensor]:
    """Each region's image, and its corners in float32, in which the forks place their bins."""
    _require_columns(rois.shape, columns)
    rows = rois.flatten(1)
    return read_indices(rows[:, 0], batch, noun="batch index"), rows[:, 1:].float()


def padded(corners: Tensor, ratio: float) -> Tensor:
    """Wider on each side by that share of the size, which counts both end pixels."""
    if not ratio:
        return corners
    margin = (corners[:, 2:] - corners[:, :2] + 1) * ratio
    return corners + torch.cat([-margin, margin], 1)


def bin_spans(edges: Tensor, length: int, start: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """The first cell of each bin and the one past its last, within an axis of that length."""
    first, stop = edges[:, :-1].floor() + start, edges[:, 1:].ceil() + start
    return first.long().clamp(0, length), stop.long().clamp(0, length)
