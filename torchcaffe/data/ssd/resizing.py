"""`resize_param`, for pixels and for boxes. In float32, as the rounding of sizes depends on it."""

import numpy as np

from ...core.arrays import Array
from ...core.limits import MAX_COUNT
from ...core.shapes import Shape, count, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message, enum_name
from .boxes import extent
from .pictures import for_each_channel, opencv, padded

_BORDERS = {"CONSTANT": "CONSTANT", "MIRRORED": "REFLECT_101", "REPEAT_NEAREST": "REPLICATE"}


class Resizing:
    def __init__(self, settings: Message) -> None:
        self._size = (settings.height, settings.width)
        if not 0 < count(self._size) <= MAX_COUNT:
            raise DefinitionError("give resize_param a height and a width that an image can have")
        mode = enum_name(settings, "resize_mode")
        self.covers, self._pads = mode == "FIT_SMALL_SIZE", mode == "FIT_LARGE_SIZE_AND_PAD"
        names = settings.DESCRIPTOR.fields_by_name["interp_mode"].enum_type.values_by_number
        self._interpolations = [names[mode].name for mode in settings.interp_mode] or ["LINEAR"]
        self._border, self._colour = (
            _BORDERS[enum_name(settings, "pad_mode")],
            [*settings.pad_value],
        )
        self._unit = (settings.height_scale, settings.width_scale)

    def _fitted(self, height: int, width: int) -> tuple[np.float32, np.float32]:
        """The unrounded size of the picture, without padding."""
        new_height, new_width = map(np.float32, self._size)
        aspect, new_aspect = np.float32(width) / np.float32(height), new_width / new_height
        if (self.covers and aspect < new_aspect) or (self._pads and aspect > new_aspect):
            return new_width / aspect, new_width
        return new_height, (aspect * new_height if self.covers or self._pads else new_width)

    def keeps(self, height: int, width: int) -> bool:
        """Whether a picture of this size has the size that is asked for."""
        fitted = tuple(map(int, self._fitted(height, width)))
        return (height, width) == (fitted if self.covers else self._size)

    def pixels(self, picture: Array, rng: np.random.Generator) -> Array:
        cv2 = opencv()
        name = self._interpolations[rng.integers(len(self._interpolations))]
        height, width = (max(1, int(side)) for side in self._fitted(*picture.shape[:2]))
        resized = cv2.resize(picture, (width, height), interpolation=getattr(cv2, f"INTER_{name}"))
        if not self._pads:
            return np.atleast_3d(resized)
        top, left = (self._size[0] - height) // 2, (self._size[1] - width) // 2
        colour = for_each_channel(self._colour, picture, "pad_value")
        return padded(
            resized, top, left, self._size, getattr(cv2, f"BORDER_{self._border}"), colour
        )

    def corners(self, corners: Array, height: int, width: int) -> Array:
        """Boxes follow the unrounded, centred picture. `height` and `width` are its former ones."""
        old, fitted = extent(height, width), extent(*self._fitted(height, width))
        new = fitted if self.covers else extent(*self._size)
        padding = (new - fitted) / 2
        pixels = corners * old * (new - 2 * padding) / old
        pixels[:, :2] = np.maximum(pixels[:, :2], 0)
        pixels[:, 2:] = np.minimum(pixels[:, 2:], new[2:])
        return (padding + pixels) / new

    def in_units(self, corners: Array, height: int, width: int, window: Array) -> Array:
        """With height_scale and width_scale, a crop's boxes are fractions of that size instead."""
        if not (self.covers and all(self._unit)):
            return corners
        sides = extent(*self._fitted(height, width)) * np.tile(window[2:] - window[:2], 2)
        unit = extent(*self._unit)
        if (sides < unit - 1e-2).any():
            size: Shape = (int(sides[1]), int(sides[0]))
            raise ShapeError(
                f"it becomes {show(size)}; lower height_scale and width_scale to that at most"
            )
        return corners * sides / unit
