"""`expand_param`: the image at a random place on a larger canvas, so that its objects shrink."""

import numpy as np

from ...core.arrays import Array
from ...core.limits import MAX_COUNT
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from .canvas import Canvas
from .pictures import for_each_channel

_UNENCODED_FILL = 32.0  # the fork starts from a string of spaces


class Expansion:
    def __init__(self, settings: Message) -> None:
        self._most: float = settings.expand_param.max_expand_ratio
        if not 1 < self._most < np.inf:
            raise DefinitionError("give expand_param a max_expand_ratio above 1")
        self._chance: float = settings.expand_param.prob if self._most - 1 >= 1e-2 else 0
        if self._chance > 0 and settings.HasField("mean_file"):
            raise DefinitionError("a mean_file cannot fill expand_param's canvas; use mean_value")
        self._mean = list(settings.mean_value)

    def __call__(self, picture: Array, is_encoded: bool, rng: np.random.Generator) -> Canvas | None:
        if rng.random() >= self._chance:
            return None
        (height, width, channels), ratio = picture.shape, np.float32(rng.uniform(1, self._most))
        if picture.size * float(ratio) ** 2 > MAX_COUNT:
            raise ShapeError("it is too large once expanded; lower max_expand_ratio")
        if channels > 4 or picture.dtype != np.uint8:
            raise ShapeError("expand_param takes images of bytes, with up to four channels")
        size = int(np.float32(height) * ratio), int(np.float32(width) * ratio)
        top, left = rng.random(2) * (size[0] - height, size[1] - width)
        fill = self._mean if is_encoded else [_UNENCODED_FILL]
        colour = for_each_channel(fill, picture, "mean_value")
        return Canvas(picture, size, int(top), int(left), colour)
