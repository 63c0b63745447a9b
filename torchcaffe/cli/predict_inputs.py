"""Turns the files given to `predict` into input blobs."""

import argparse

import numpy as np

from ..core.arrays import Array
from ..core.extras import require
from ..core.shapes import Shape, show
from ..errors import FormatError, ShapeError, UsageError
from ..formats.arrays import is_npy, read_mean, read_npy


def add_input_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "preparing the input",
        "An input becomes (value - mean) * scale. Pixels start as 0 to 255. "
        "The defaults come from the data layer's transform_param, if it has one.",
    )
    group.add_argument(
        "--mean",
        help="one number, one for each channel (104,117,123), or a .binaryproto or .npy file",
    )
    group.add_argument("--scale", type=_fraction, help="a number, or such as 1/255")
    group.add_argument(
        "--channel-order",
        type=str.lower,
        choices=["bgr", "rgb"],
        default="bgr",
        help="in which the model takes an image's colours (default: bgr, as Caffe reads them)",
    )
    group.add_argument(
        "--transpose",
        action="store_true",
        help="swap an image's height and width, for models trained from MATLAB",
    )
    group.add_argument(
        "--keep-size",
        action="store_true",
        help="run images at their own size, rather than resized to the input's",
    )
    group.add_argument(
        "--no-transform",
        action="store_true",
        help="ignore transform_param, for arrays that are already prepared",
    )


def read_input(path: str, declared: Shape, size: Shape | None, args: argparse.Namespace) -> Array:
    """A batch from an image or a .npy file. Arrays are taken to be in the blob's layout.

    An image is resized to `size`, if that is given.
    """
    if is_npy(path):
        batch = read_npy(path)
        return batch[None] if batch.ndim == len(declared) - 1 else batch
    return _read_image(path, declared, size, args)[None]


def parse_mean(text: str) -> Array:
    try:
        return np.array(text.split(","), np.float32)
    except ValueError:
        return read_mean_image(text)


def read_mean_image(path: str) -> Array:
    mean = read_mean(path)
    return mean.ravel() if mean.shape[1:] == (1, 1) else mean


def subtract_mean(batch: Array, mean: Array) -> Array:
    fitted = mean
    if mean.size == 1 or mean.shape == batch.shape[1:2]:
        return batch - mean.reshape(-1, *[1] * (batch.ndim - 2))
    if batch.ndim == 4 and mean.ndim in (2, 3):
        # A larger mean image is cropped at its centre, as Caffe crops in TEST.
        fitted = mean.reshape(-1, *mean.shape[-2:])
        top, left = (max(0, (fitted.shape[i] - batch.shape[i + 1]) // 2) for i in (1, 2))
        fitted = fitted[:, top : top + batch.shape[2], left : left + batch.shape[3]]
    if fitted.shape != batch.shape[1:]:
        raise ShapeError(
            f"a mean of shape {show(mean.shape)} does not fit an input of shape "
            f"{show(batch.shape)}; give --mean one value for each channel"
        )
    return batch - fitted


def _read_image(path: str, declared: Shape, size: Shape | None, args: argparse.Namespace) -> Array:
    if len(declared) != 4 or declared[1] not in (1, 3):
        raise UsageError(
            f"{path}: an input of shape {show(declared)} is no image; give a .npy file"
        )
    cv2 = require("cv2", "images")
    encoded = np.fromfile(path, np.uint8)
    mode = cv2.IMREAD_COLOR if declared[1] == 3 else cv2.IMREAD_GRAYSCALE
    image = cv2.imdecode(encoded, mode) if encoded.size else None
    if image is None:
        raise FormatError(f"{path}: this is neither an image nor a .npy file")
    height, width = (1, 0) if args.transpose else (0, 1)  # the image's axes, in the blob's order
    if size and not args.keep_size:
        image = cv2.resize(image, (size[width], size[height]))
    planes = np.atleast_3d(image).transpose(2, height, width).astype(np.float32, order="C")
    return planes[::-1] if args.channel_order == "rgb" else planes


def _fraction(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"expected a number or a fraction: {text!r}") from None
