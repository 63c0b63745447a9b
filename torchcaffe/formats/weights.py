"""Weights files of either format."""

from pathlib import Path

from ..errors import FormatError, UsageError
from . import caffemodel, hdf5, state_files
from .files import FilePath
from .stored import StoredLayer, StoredWeights

__all__ = ["StoredLayer", "StoredWeights", "read_weights", "write_weights"]


def read_weights(path: FilePath) -> StoredWeights:
    """Read a caffemodel of any age or fork, or HDF5 weights. The content says which it is."""
    if state_files.kind_of(path):
        raise FormatError(
            f"{path}: these are PyTorch's weights, which only torchcaffe.load takes; write them as "
            "a caffemodel with `torchcaffe convert`"
        )
    return hdf5.read(path) if hdf5.is_hdf5(path) else caffemodel.read(path)


def write_weights(path: FilePath, weights: StoredWeights, *, as_hdf5: bool | None = None) -> None:
    """Write weights: as HDF5 if the name ends in .h5 or .hdf5, unless `as_hdf5` says otherwise."""
    if as_hdf5 is None:
        as_hdf5 = Path(path).suffix.lower() in (".h5", ".hdf5")
    if not as_hdf5 and any(sorted(n.blobs) != list(range(len(n.blobs))) for n in weights.layers):
        raise UsageError(
            f"{path}: {weights.source} has shared blobs under their owner only; convert it with "
            "its prototxt"
        )
    (hdf5.write if as_hdf5 else caffemodel.write)(path, weights)
