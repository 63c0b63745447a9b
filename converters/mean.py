"""Mean files to and from .npy."""

from pathlib import Path

import numpy as np

from torchcaffe.core.shapes import show
from torchcaffe.errors import ShapeError, UsageError
from torchcaffe.formats import write_blob
from torchcaffe.formats.arrays import read_mean
from torchcaffe.formats.files import FilePath, refuse_overwriting, replacing

from .check import Check, mismatch

SUFFIXES = (".npy", ".binaryproto")


def convert_mean(source: FilePath, output: FilePath, *, verify: bool = True) -> Check | None:
    """Convert between a BlobProto, which is (1, C, H, W), and a .npy array, which is (C, H, W)."""
    suffix = Path(output).suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{output}: a mean file converts to {' or '.join(SUFFIXES)}")
    refuse_overwriting(output, [source])
    mean = read_mean(source)
    with replacing(output) as temporary:
        if suffix == ".npy":
            with temporary.open("wb") as file:
                np.save(file, mean)
        elif mean.ndim in (1, 2, 3):
            planes = mean[:, None, None] if mean.ndim == 1 else mean.reshape(-1, *mean.shape[-2:])
            write_blob(temporary, planes[None])
        else:
            raise ShapeError(
                f"{source}: a mean is (C), (H, W) or (C, H, W), not {show(mean.shape)}"
            )
        if not verify:
            return None
        if read_mean(temporary).tobytes() != mean.tobytes():
            raise mismatch(output, "its values changed")
        return Check(f"{mean.size} values, bit for bit")
