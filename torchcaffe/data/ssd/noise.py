"""`noise_param`: fixed filters. The fork ignores its `prob`."""

from collections.abc import Callable

import numpy as np

from ...core.arrays import Array
from ...errors import DefinitionError, ShapeError, UnsupportedError
from ...formats.schema import Message
from .pictures import for_each_channel, opencv, through_jpeg


class Noise:
    def __init__(self, settings: Message) -> None:
        if settings.convert_to_lab:
            raise UnsupportedError(
                "convert_to_lab is not supported, as the fork reads its floats as bytes; remove it"
            )
        self._steps = {field.name for field, value in settings.ListFields() if value is True}
        self._quality = int(min(settings.jpeg, 100)) if settings.jpeg > 0 else None
        self._fraction = np.float32(settings.saltpepper_param.fraction)
        self._grain = list(settings.saltpepper_param.value)
        is_grain = self._grain and all(0 <= value < 256 for value in self._grain)
        if settings.saltpepper and not (is_grain and 0 <= self._fraction < 100):
            raise DefinitionError("give saltpepper_param a fraction, and a value from 0 to 255")

    def __call__(self, picture: Array, rng: np.random.Generator) -> Array:
        cv2, steps = opencv(), self._steps
        if "decolorize" in steps and picture.shape[2] > 1:
            picture = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
        if "gauss_blur" in steps:
            picture = np.atleast_3d(cv2.GaussianBlur(picture, (7, 7), 1.5))
        if "hist_eq" in steps:
            picture = _on_brightness(picture, cv2.equalizeHist)
        if "clahe" in steps:
            picture = _on_brightness(picture, cv2.createCLAHE(clipLimit=4).apply)
        if self._quality is not None:
            picture = through_jpeg(picture, self._quality)
        if "erode" in steps:
            cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
            picture = np.atleast_3d(cv2.erode(picture, cross))
        if "posterize" in steps:
            picture = picture // 64 * 64 + 32
        if "inverse" in steps:
            picture = ~picture
        if "saltpepper" in steps:
            picture = self._sprinkled(picture, rng)
        if "convert_to_hsv" in steps:
            if picture.shape[2] == 1:
                raise ShapeError("it is grey, so convert_to_hsv needs force_color")
            picture = cv2.cvtColor(picture, cv2.COLOR_BGR2HSV)
        return picture

    def _sprinkled(self, picture: Array, rng: np.random.Generator) -> Array:
        height, width = picture.shape[:2]
        count = int(self._fraction * np.float32(width) * np.float32(height))
        grain = for_each_channel(self._grain, picture, "value in saltpepper_param")
        picture = picture.copy()
        picture[rng.integers(height, size=count), rng.integers(width, size=count)] = grain
        return picture


def _on_brightness(picture: Array, equalize: Callable[[Array], Array]) -> Array:
    cv2 = opencv()
    if picture.shape[2] == 1:
        return np.atleast_3d(equalize(picture))
    planes = cv2.cvtColor(picture, cv2.COLOR_BGR2YCrCb)
    planes[..., 0] = equalize(cv2.extractChannel(planes, 0))
    return cv2.cvtColor(planes, cv2.COLOR_YCrCb2BGR)
