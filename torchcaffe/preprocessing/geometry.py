"""Which part of a picture a net sees, and at what size."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.images import resize_image
from ..errors import ShapeError, UsageError

Size = tuple[int, int]  # a height and a width


@dataclass(frozen=True)
class Geometry:
    """A resize, and then a crop at the centre."""

    resize: Size | None = None
    keeps_aspect: bool = False  # the picture then covers `resize`, and meets it on one side
    unless_within: tuple[int, int] | None = None  # shorter sides that need no resize
    crop: Size | None = None
    antialias: bool = True

    def resized_size(self, height: int, width: int) -> Size:
        if self.resize is None:
            return height, width
        if not self.keeps_aspect:
            return self.resize
        if self.unless_within:
            if isinstance(height * width, torch.SymInt | Tensor):
                raise UsageError("to export this transform for pictures of any size, give resize")
            least, most = self.unless_within
            if least <= min(height, width) <= most:
                return height, width
        rows, columns = self.resize
        return (
            _at_least(rows, height * columns // width),
            _at_least(columns, width * rows // height),
        )

    @property
    def final_size(self) -> Size | None:
        """None if it depends on the picture."""
        return self.crop or (None if self.keeps_aspect else self.resize)

    def resized_bytes(self, planes: Tensor, is_transposed: bool) -> Tensor:
        """By OpenCV, whose rounding Caffe's pictures have. It differs between the axes."""
        if planes.dim() == 4:
            return torch.stack([self.resized_bytes(one, is_transposed) for one in planes])
        rows, columns = self.resized_size(*planes.shape[-2:])
        if is_transposed:
            return torch.from_numpy(resize_image(planes.mT.numpy(), columns, rows)).mT
        return torch.from_numpy(resize_image(planes.numpy(), rows, columns))

    def resized(self, levels: Tensor) -> Tensor:
        if self.resize is None:
            return levels
        batch = levels if levels.dim() == 4 else levels[None]
        size = self.resized_size(*levels.shape[-2:])
        batch = F.interpolate(batch, size, mode="bilinear", antialias=self.antialias)
        return batch if levels.dim() == 4 else batch[0]

    def cropped(self, levels: Tensor) -> Tensor:
        if self.crop is None:
            return levels
        (height, width), (rows, columns) = levels.shape[-2:], self.crop
        if height < rows or width < columns:
            raise ShapeError(
                f"a picture of {height}x{width} is too small for a crop of {rows}x{columns}; "
                "give a larger one, or a size to resize it to"
            )
        return centre(levels, rows, columns)

    def window(self, height: int, width: int) -> tuple[float, float, float, float]:
        """The top, left, height and width of what the net sees, in the picture's pixels."""
        rows, columns = self.resized_size(height, width)
        kept_rows, kept_columns = self.crop or (rows, columns)
        down, across = height / rows, width / columns
        top, left = (rows - kept_rows) // 2, (columns - kept_columns) // 2
        return top * down, left * across, kept_rows * down, kept_columns * across

    def __str__(self) -> str:
        words = "own size"
        if self.resize:
            words = "{}x{}".format(*self.resize)
            words = f"resized to cover {words}" if self.keeps_aspect else f"resized to {words}"
            words += " with smoothing" if self.antialias else " without smoothing"
        if self.unless_within:
            words += " unless the shorter side is {} to {}".format(*self.unless_within)
        return words + (", centre {}x{}".format(*self.crop) if self.crop else "")


def centre(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Where Caffe crops in TEST."""
    for axis, kept in (-2, rows), (-1, columns):
        # A slice would tie an export to the example's proportions, through its strides.
        places = torch.arange(kept, device=planes.device) + (planes.shape[axis] - kept) // 2
        planes = planes.index_select(axis, places)
    return planes


def _at_least(least: int, size: Any) -> Any:
    """torch.jit.trace gives sizes as tensors."""
    return size.clamp(min=least) if isinstance(size, Tensor) else torch.sym_max(least, size)
