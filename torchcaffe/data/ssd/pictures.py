"""Pictures as OpenCV holds them: height x width x channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.extras import require
from ...errors import ShapeError

_QUALITY = 95  # OpenCV's default


def opencv() -> Any:
    return require("cv2", "images")


def through_jpeg(picture: Array, quality: int = _QUALITY) -> Array:
    """What a picture is after being stored as a JPEG."""
    cv2 = opencv()
    if max(picture.shape[:2]) > 65500:
        raise ShapeError("it is too large for the JPEG that each step makes; store it smaller")
    content = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.atleast_3d(cv2.imdecode(content, cv2.IMREAD_UNCHANGED))


def for_each_channel(values: Sequence[float], picture: Array, field: str) -> list[float]:
    """One value stands for all channels, and none for 0."""
    channels = picture.shape[2]
    if len(values) not in (0, 1, channels):
        raise ShapeError(
            f"it has {channels} channel(s); give one {field}, or one for each, or force_color"
        )
    return list(values) if len(values) == channels else list(values or [0.0]) * channels


def padded(
    picture: Array, top: int, left: int, size: Sequence[int], mode: int, colour: Sequence[float]
) -> Array:
    """Put a picture on a canvas of that height and width. `mode` is one of OpenCV's borders."""
    bottom, right = size[0] - picture.shape[0] - top, size[1] - picture.shape[1] - left
    canvas = opencv().copyMakeBorder(picture, top, bottom, left, right, mode, value=colour)
    return np.atleast_3d(canvas)
