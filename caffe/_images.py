"""Reading, resizing and cropping images of shape (H, W, C)."""

from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np

from torchcaffe.core.arrays import Array
from torchcaffe.core.extras import require

Sizes = Sequence[int] | Array


def load_image(filename: Any, color: bool = True) -> Array:
    """Read float32 values in 0..1: RGB, or without `color` one grey channel. Alpha is dropped."""
    pixels = _decode(filename)
    if pixels.ndim not in (2, 3):
        raise ValueError(f"{filename}: this is not a single image: its shape is {pixels.shape}")
    pixels = np.atleast_3d(require("skimage.util", "pycaffe").img_as_float(pixels))
    if pixels.shape[2] < 3:
        pixels = pixels[..., :1].repeat(3 if color else 1, axis=2)
    elif not color:
        pixels = require("skimage.color", "pycaffe").rgb2gray(pixels[..., :3])[..., np.newaxis]
    elif pixels.shape[2] == 4:
        pixels = pixels[..., :3]
    return pixels.astype(np.float32)


def resize_image(im: Array, new_dims: Sizes, interp_order: int = 1) -> Array:
    """A float32 copy of size `new_dims`, (height, width). Order 0 is nearest, 1 linear, 3 cubic.

    The image's number of channels may follow the size, as in another image's `shape`.
    """
    if im.ndim != 3:
        raise RuntimeError(f"an image needs the shape (height, width, channels), not {im.shape}")
    fits = len(new_dims) > 1 and tuple(new_dims[2:]) in ((), im.shape[2:])
    if not fits or min(*new_dims, *im.shape) < 1:
        raise ValueError(f"an image of shape {im.shape} cannot be resized to {tuple(new_dims)}")
    size = int(new_dims[0]), int(new_dims[1])
    if size == im.shape[:2]:
        return im.astype(np.float32)
    if im.shape[2] in (1, 3):
        return _resample(im, size, interp_order).astype(np.float32)
    # With other channel counts Caffe aligns the corner pixels' centres, and does not smooth.
    factors = size[0] / im.shape[0], size[1] / im.shape[1], 1
    zoomed = require("scipy.ndimage", "pycaffe").zoom(im, factors, order=interp_order)
    return zoomed.astype(np.float32)


def oversample(images: Sequence[Array] | Array, crop_dims: Sizes) -> Array:
    """Ten float32 crops of each image: the four corners and the centre, then these mirrored."""
    spare_rows, spare_columns = margins(images[0].shape, crop_dims)
    origins = [(top, left) for top in (0, spare_rows) for left in (0, spare_columns)]
    origins.append((spare_rows // 2, spare_columns // 2))
    crops = []
    for image in images:
        five = [crop_at(image, origin, crop_dims) for origin in origins]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


def margins(image_dims: Sizes, crop_dims: Sizes) -> tuple[int, int]:
    """The rows and columns that a crop leaves over."""
    (height, width), (rows, columns) = image_dims[:2], crop_dims[:2]
    if rows > height or columns > width:
        raise ValueError(f"a crop of {rows}x{columns} does not fit an image of {height}x{width}")
    return height - rows, width - columns


def crop_at(image: Array, origin: Sizes, crop_dims: Sizes) -> Array:
    top, left = origin
    return image[top : top + crop_dims[0], left : left + crop_dims[1]]


def _decode(source: Any) -> Array:
    """The pixels of a path, a URL or an open file."""
    imread = require("skimage.io", "pycaffe").imread
    if hasattr(source, "read"):
        source = BytesIO(source.read())
    # scikit-image passes CMYK off as RGBA, and may take the rows of grey with alpha for colours.
    with suppress(OSError), require("PIL.Image", "pycaffe").open(source) as image:
        if plain_mode := {"CMYK": "RGB", "LA": "L"}.get(image.mode):
            return np.asarray(image.convert(plain_mode))
    if isinstance(source, BytesIO):
        source.seek(0)
    pixels = imread(source)
    return pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels  # a GIF's only frame


def _resample(image: Array, size: tuple[int, int], order: int) -> Array:
    """Master's rule: scikit-image's `resize`, with the image's minimum beyond the edges."""
    resize, floor = require("skimage.transform", "pycaffe").resize, float(image.min())
    return resize(image.astype(np.float64) - floor, size, order=order, mode="constant") + floor
