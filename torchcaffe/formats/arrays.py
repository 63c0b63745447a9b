"""Arrays in .npy files, and mean images in either format."""

from pathlib import Path

import numpy as np

from ..core.arrays import Array
from ..errors import FormatError
from .blobs import read_blob
from .files import FilePath


def is_npy(path: FilePath) -> bool:
    with Path(path).open("rb") as file:
        return file.read(6) == b"\x93NUMPY"


def read_npy(path: FilePath) -> Array:
    try:
        return np.load(path, allow_pickle=False).astype(np.float32, order="C")
    except (ValueError, TypeError, EOFError) as error:
        raise FormatError(f"{path}: this is not a whole .npy array of numbers ({error})") from None


def read_mean(path: FilePath) -> Array:
    """A mean from a .npy or BlobProto file, without a batch axis."""
    mean = read_npy(path) if is_npy(path) else read_blob(path).astype(np.float32)
    return mean[0] if mean.ndim == 4 and len(mean) == 1 else mean
