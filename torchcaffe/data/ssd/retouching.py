"""What the SSD fork's transformer does before the crop, in Data and ImageData too."""

import numpy as np

from ...core.arrays import Array
from ...core.shapes import show
from ...errors import ShapeError
from ...formats.schema import Message, given
from .noise import Noise
from .resizing import Resizing

RETOUCHING_FIELDS = ("resize_param", "noise_param", "crop_h", "crop_w")


class Retouching:
    """Resizing and noise. The fork has them, and `crop_h`, for decoded pictures only."""

    def __init__(self, settings: Message) -> None:
        self.is_asked_for = bool(given(settings, *RETOUCHING_FIELDS))
        resizes, adds_noise = map(settings.HasField, ("resize_param", "noise_param"))
        self.resizing = Resizing(settings.resize_param) if resizes else None
        self._noise = Noise(settings.noise_param) if adds_noise else None
        self._crop = None if settings.crop_size else (settings.crop_h, settings.crop_w)

    def __call__(self, image: Array, is_encoded: bool, rng: np.random.Generator) -> Array:
        if not is_encoded:
            self._check_unencoded(*image.shape[1:])
            return image
        picture = image.transpose(1, 2, 0)
        if self.resizing:
            picture = self.resizing.pixels(picture, rng)
        if self._noise:
            picture = self._noise(picture, rng)
        return picture.transpose(2, 0, 1)

    def _check_unencoded(self, height: int, width: int) -> None:
        resizes = self.resizing and not self.resizing.keeps(height, width)
        if resizes or self._crop not in (None, (0, 0), (height, width)):
            raise ShapeError(
                f"it is {show((height, width))} and not encoded, so as in the SSD fork it cannot "
                f"take {'resize_param' if resizes else 'crop_h and crop_w'}; make the database "
                "with -encoded"
            )
