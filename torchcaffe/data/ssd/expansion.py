"""`expand_param`: the image at a random place on a larger canvas, so that its objects shrink."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...core.limits import MAX_COUNT
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from .boxes import extent
from .pictures import for_each_channel, opencv, padded, through_jpeg

_BLOCK = 16  # JPEG codes squares of this side apart from each other
_UNENCODED_FILL = 32  # the fork starts from a string of spaces


class Canvas(NamedTuple):
    size: tuple[int, int]
    top: int
    left: int

    def window(self, height: int, width: int) -> Array:
        """The canvas, in fractions of an image of that size."""
        corners = [-self.left, -self.top, self.size[1] - self.left, self.size[0] - self.top]
        return np.array(corners, np.float32) / extent(height, width)


class Expansion:
    def __init__(self, settings: Message) -> None:
        self._most: float = settings.expand_param.max_expand_ratio
        if not 1 < self._most < np.inf:
            raise DefinitionError("give expand_param a max_expand_ratio above 1")
        self._chance: float = settings.expand_param.prob if self._most - 1 >= 1e-2 else 0
        if self._chance > 0 and settings.HasField("mean_file"):
            raise DefinitionError("a mean_file cannot fill expand_param's canvas; use mean_value")
        self._mean = list(settings.mean_value)

    def draw(self, height: int, width: int, rng: np.random.Generator) -> Canvas | None:
        if rng.random() >= self._chance:
            return None
        ratio = np.float32(rng.uniform(1, self._most))
        if height * width * float(ratio) ** 2 > MAX_COUNT:
            raise ShapeError("it is too large once expanded; lower max_expand_ratio")
        size = int(np.float32(height) * ratio), int(np.float32(width) * ratio)
        top, left = rng.random(2) * (size[0] - height, size[1] - width)
        return Canvas(size, int(top), int(left))

    def paint(self, picture: Array, canvas: Canvas, is_encoded: bool) -> Array:
        if not is_encoded:
            result = np.full((*canvas.size, picture.shape[2]), _UNENCODED_FILL, picture.dtype)
            result[canvas.top :, canvas.left :][: picture.shape[0], : picture.shape[1]] = picture
            return result
        # The fork stores the whole canvas as a JPEG. Blocks that do not touch the picture's all
        # come back in one colour, so only the others are coded.
        colour, constant = (
            for_each_channel(self._mean, picture, "mean_value"),
            opencv().BORDER_CONSTANT,
        )
        top, height = _blocks_around(canvas.top, picture.shape[0], canvas.size[0])
        left, width = _blocks_around(canvas.left, picture.shape[1], canvas.size[1])
        near = padded(
            picture, canvas.top - top, canvas.left - left, (height, width), constant, colour
        )
        return padded(through_jpeg(near), top, left, canvas.size, constant, _stored(colour))


def _blocks_around(start: int, length: int, limit: int) -> tuple[int, int]:
    """A start and a length. Colour bleeds into the next block, so that is taken too."""
    first = max(0, (start // _BLOCK - 1) * _BLOCK)
    return first, min(limit, ((start + length) // _BLOCK + 2) * _BLOCK) - first


def _stored(colour: Sequence[float]) -> list[float]:
    """What a plain area of that colour is after being stored as a JPEG."""
    block = np.full((_BLOCK, _BLOCK, len(colour)), np.rint(colour).clip(0, 255), np.uint8)
    return through_jpeg(block)[0, 0].tolist()
