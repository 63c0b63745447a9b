"""Images as Caffe reads them: by OpenCV, in BGR order, as channels x height x width bytes."""

from pathlib import Path

import numpy as np

from ..core.arrays import Array
from ..core.extras import require
from ..errors import FormatError, UsageError, printable
from ..formats.files import missing_file
from ..log import logger

_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"


def decode_image(content: bytes, color: bool | None, size: tuple[int, int] = (0, 0)) -> Array:
    """With `color` None, the image keeps its own channels. `size` is a height and a width."""
    cv2 = require("cv2", "images")
    flag = {None: cv2.IMREAD_UNCHANGED, True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE}[color]
    if _is_cut_off_jpeg(content):
        # Caffe calls imread, in which libjpeg takes a file's end for as many end marks as it needs.
        content += _JPEG_END * 2**15
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flag)
    except cv2.error:  # it is empty, or states a size past OpenCV's limit
        image = None
    if image is None:
        raise FormatError("this is not an image that OpenCV reads, or it is cut off")
    if image.dtype != np.uint8:
        raise FormatError(
            f"the image holds {image.dtype}, not bytes; set force_color or force_gray"
        )
    pixels = np.atleast_3d(image).transpose(2, 0, 1)
    return resize_image(pixels, *size) if min(size) > 0 else pixels


def read_image(path: str, color: bool, size: tuple[int, int] = (0, 0)) -> Array:
    try:
        content = Path(path).read_bytes()
        pixels = decode_image(content, color, size)
    except FileNotFoundError:
        raise missing_file(path) from None
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    if _is_cut_off_jpeg(content):
        logger.warning("%s is cut off; as in Caffe, the rest is filled in", printable(path))
    return pixels


def resize_image(pixels: Array, height: int, width: int, nearest: bool = False) -> Array:
    cv2 = require("cv2", "images")
    method = cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR
    resized = cv2.resize(_interleaved(pixels), (width, height), interpolation=method)
    return np.atleast_3d(resized).transpose(2, 0, 1)


def bound_image(pixels: Array, least: int, most: int) -> Array:
    """Enlarge the short side to `least`, but keep the long one within `most`. 0 is no bound."""
    short, long = map(np.float32, sorted(pixels.shape[1:]))
    factor = np.float32(least) / short if short < least else np.float32(1)
    if 0 < most < int(factor * long):
        factor = np.float32(most) / long
    if factor == 1:
        return pixels
    if round(float(factor) * float(short)) < 1:
        raise FormatError(f"it is too narrow to be shrunk to {most} pixels")
    cv2, zoom = require("cv2", "images"), float(factor)
    return np.atleast_3d(cv2.resize(_interleaved(pixels), None, fx=zoom, fy=zoom)).transpose(
        2, 0, 1
    )


def encode_image(pixels: Array, extension: str) -> bytes:
    cv2 = require("cv2", "images")
    if not cv2.haveImageWriter(f".{extension}"):
        raise UsageError(
            f"images cannot be encoded as {extension!r}; set encode_type to png or jpg"
        )
    return cv2.imencode(f".{extension}", _interleaved(pixels))[1].tobytes()


def is_turned(content: bytes) -> bool:
    """Whether an EXIF tag turns a JPEG. OpenCV heeds that unless it keeps the image's channels."""
    if not (content.startswith(_JPEG_START) and b"Exif\0" in content[: 2**16]):
        return False
    cv2, data = require("cv2", "images"), np.frombuffer(content, np.uint8)
    small = cv2.IMREAD_REDUCED_GRAYSCALE_8
    unturned = cv2.imdecode(data, small | cv2.IMREAD_IGNORE_ORIENTATION)
    return not np.array_equal(cv2.imdecode(data, small), unturned)


def _is_cut_off_jpeg(content: bytes) -> bool:
    return (
        content.startswith(_JPEG_START)
        and content.rfind(_JPEG_SCAN, max(0, content.rfind(_JPEG_END))) >= 0
    )


def _interleaved(pixels: Array) -> Array:
    return np.ascontiguousarray(pixels.transpose(1, 2, 0))
