"""A picture on a larger plain area, whose pixels are made only when they are needed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from .boxes import extent
from .pictures import opencv, padded, through_jpeg

_BLOCK = 16  # JPEG codes squares of this side apart from each other


class Canvas(NamedTuple):
    picture: Array
    size: tuple[int, int]
    top: int = 0
    left: int = 0
    colour: Sequence[float] = ()

    @classmethod
    def of(cls, picture: Array) -> "Canvas":
        return cls(picture, picture.shape[:2])

    def pixels(self) -> Array:
        if self.picture.shape[:2] == self.size:
            return self.picture
        constant = opencv().BORDER_CONSTANT
        return padded(self.picture, self.top, self.left, self.size, constant, self.colour)

    def window(self) -> Array:
        """The canvas's corners, in fractions of the picture."""
        corners = [-self.left, -self.top, self.size[1] - self.left, self.size[0] - self.top]
        return np.array(corners, np.float32) / extent(*self.picture.shape[:2])

    def cut(self, window: Array) -> "Canvas":
        """A window's pixels, of which there is at least one."""
        left, top, right, bottom = window * extent(*self.size)
        row, column = min(int(top), self.size[0] - 1), min(int(left), self.size[1] - 1)
        height = min(max(1, int(bottom - top)), self.size[0] - row)
        width = min(max(1, int(right - left)), self.size[1] - column)
        return self._part(row, column, height, width)

    def _part(self, row: int, column: int, height: int, width: int) -> "Canvas":
        top, left = self.top - row, self.left - column
        seen = self.picture[
            max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)
        ]
        if not seen.size:
            return Canvas(self._plain(1), (height, width), 0, 0, self.colour)
        return Canvas(seen, (height, width), max(0, top), max(0, left), self.colour)

    def through_jpeg(self) -> "Canvas":
        """Blocks that are far from the picture all come back in one colour, so one is coded."""
        top, height = _blocks_around(self.top, self.picture.shape[0], self.size[0])
        left, width = _blocks_around(self.left, self.picture.shape[1], self.size[1])
        near = through_jpeg(self._part(top, left, height, width).pixels())
        if (height, width) == self.size:
            return Canvas.of(near)
        return Canvas(near, self.size, top, left, through_jpeg(self._plain(_BLOCK))[0, 0].tolist())

    def _plain(self, side: int) -> Array:
        return np.full((side, side, len(self.colour)), np.rint(self.colour).clip(0, 255), np.uint8)


def _blocks_around(start: int, length: int, limit: int) -> tuple[int, int]:
    """A start and a length. Colour bleeds into the next block, so that is taken too."""
    first = max(0, (start // _BLOCK - 1) * _BLOCK)
    return first, min(limit, ((start + length) // _BLOCK + 2) * _BLOCK) - first
