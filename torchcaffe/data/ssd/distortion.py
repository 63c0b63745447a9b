"""`distort_param`: random brightness, contrast, saturation, hue and order of channels."""

import numpy as np

from ...core.arrays import Array
from ...errors import DefinitionError
from ...formats.schema import Message
from .pictures import opencv

_BYTES = np.arange(256, dtype=np.float32)
_ORDERS = (
    ("brightness", "contrast", "saturation", "hue"),
    ("brightness", "saturation", "hue", "contrast"),
)


class Distortion:
    def __init__(self, settings: Message) -> None:
        self._ranges = {
            "brightness": (-settings.brightness_delta, settings.brightness_delta),
            "contrast": (settings.contrast_lower, settings.contrast_upper),
            "saturation": (settings.saturation_lower, settings.saturation_upper),
            "hue": (-settings.hue_delta, settings.hue_delta),
        }
        self._chances = {name: getattr(settings, f"{name}_prob") for name in self._ranges}
        self._reordering_chance: float = settings.random_order_prob
        for name, (low, high) in self._ranges.items():
            is_factor = name in ("contrast", "saturation")
            if (
                self._chances[name] > 0
                and not (0 if is_factor else -np.inf) <= low <= high < np.inf
            ):
                rule = f"{name}_lower <= {name}_upper" if is_factor else f"{name}_delta"
                raise DefinitionError(f"distort_param needs 0 <= {rule}")

    def __call__(self, picture: Array, rng: np.random.Generator) -> Array:
        """A grey picture has no saturation, hue or order to change."""
        is_colour = picture.shape[2] >= 3
        for name in _ORDERS[rng.integers(2)]:
            if rng.random() >= self._chances[name]:
                continue
            amount = rng.uniform(*self._ranges[name])
            if name == "brightness":
                picture = _looked_up(picture, _table(1, amount))
            elif name == "contrast" and abs(amount - 1) > 1e-3:
                picture = _looked_up(picture, _table(amount, 0))
            elif name == "saturation" and is_colour:
                picture = _in_hsv(picture, 1, _table(amount, 0))
            elif name == "hue" and is_colour and amount:
                # As a byte, a hue stops at 0. Past 179, OpenCV wraps it.
                picture = _in_hsv(picture, 0, _table(1, amount))
        if rng.random() < self._reordering_chance and is_colour:
            picture = picture.take(rng.permutation(3), axis=2)
        return picture


def _table(factor: float, shift: float) -> Array:
    return np.rint(_BYTES * np.float32(factor) + np.float32(shift)).clip(0, 255).astype(np.uint8)


def _looked_up(picture: Array, table: Array) -> Array:
    return np.atleast_3d(opencv().LUT(picture, table))


def _in_hsv(picture: Array, channel: int, table: Array) -> Array:
    cv2 = opencv()
    hsv = cv2.cvtColor(picture, cv2.COLOR_BGR2HSV)
    cv2.insertChannel(cv2.LUT(cv2.extractChannel(hsv, channel), table), hsv, channel)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
