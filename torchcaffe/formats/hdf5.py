"""HDF5 weights: /data/<layer>/<index>. A /diff like it may be written; Caffe never reads that."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import h5py

from ..core.arrays import Array
from ..core.limits import MAX_PARAMETERS
from ..errors import FormatError, UsageError, quoted
from .blobs import StoredBlob
from .files import FilePath, replacing
from .stored import StoredLayer, StoredWeights, decode_name, encode_name

DAMAGE = (OSError, KeyError, OverflowError, RuntimeError, TypeError, ValueError)  # h5py's errors
_BEST_COMPRESSION, _SLACK = 1100, 2**26  # gzip's ratio on zeros, and bytes


def is_hdf5(path: FilePath) -> bool:
    return bool(h5py.is_hdf5(path))


def group_name(layer_name: str) -> str:
    """A layer's name as HDF5 spells it: paths there ignore empty parts and '.'."""
    return "/".join(part for part in layer_name.split("/") if part not in ("", "."))


def read(path: FilePath) -> StoredWeights:
    try:
        with h5py.File(path, "r") as file:
            data = _read_blobs(own_datasets(file))
    except FormatError as error:
        raise FormatError(f"{path}: cannot read these HDF5 weights: {error}") from None
    except DAMAGE as error:
        raise FormatError(
            f"{path}: these HDF5 weights are damaged or cut off; fetch them again ({error})"
        ) from None
    if not data:
        raise FormatError(
            f"{path}: this HDF5 file has no /data/<layer>/<index>, so it is not Caffe's weights; "
            "for a solver state, give the .caffemodel.h5 beside it"
        )
    layers = [StoredLayer(name, blobs) for name, blobs in data.items()]
    return StoredWeights(layers, source=str(path), hdf5=True)


@contextmanager
def creating(path: FilePath) -> Iterator[h5py.File]:
    # Through a Python file, a full disk is a plain OSError.
    with (
        replacing(path, keep_suffix=False) as temporary,
        temporary.open("w+b") as raw,
        h5py.File(raw, "w") as file,
    ):
        yield file


def write(path: FilePath, weights: StoredWeights) -> None:
    check_names(str(path), (layer.name for layer in weights.layers if layer.blobs))
    with_diff = any(b.diff is not None for layer in weights.layers for b in layer.blobs.values())
    with creating(path) as file:
        roots = [file.create_group(root) for root in ("data", "diff")[: 1 + with_diff]]
        # As in Caffe, a layer without blobs gets an empty group.
        layers = {layer.name: layer for layer in weights.layers if _can_hold(layer.name)}
        layers |= {layer.name: layer for layer in weights.layers if layer.blobs}
        for name, layer in layers.items():
            groups = [root.create_group(encode_name(name)) for root in roots]
            for index, blob in layer.blobs.items():
                if index not in layer.shared:
                    groups[0][str(index)] = blob.data
                if blob.diff is not None:
                    groups[1][str(index)] = blob.diff


def check_names(
    place: str, names: Iterable[str], way_out: str = "save a binary caffemodel"
) -> None:
    """Refuse the names of layers with weights that Caffe would not find again."""
    if lost := [name for name, uses in Counter(names).items() if uses > 1 or not _can_hold(name)]:
        raise UsageError(
            f"{place}: from HDF5, Caffe loads no layer whose name has a '/' or a NUL, is empty or "
            f"is repeated, such as {quoted(lost[:5])}; rename the layers, or {way_out}"
        )


def _can_hold(name: str) -> bool:
    return name not in ("", ".") and "/" not in name and "\0" not in name


def own_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """By path. Only hard links are followed, so nothing outside the file is read."""
    found: dict[str, h5py.Dataset] = {}

    def visit(name: str | bytes, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            found[decode_name(name) if isinstance(name, bytes) else name] = item

    file.visititems(visit)
    for name, dataset in found.items():
        if dataset.external or dataset.is_virtual:
            raise FormatError(f"/{name} is stored in another file")
    # A dataset may state any size, and take no room for it.
    stated = sum((dataset.size or 0) * dataset.dtype.itemsize for dataset in found.values())
    if stated > _SLACK + _BEST_COMPRESSION * file.id.get_filesize() or stated > 8 * MAX_PARAMETERS:
        raise FormatError(f"it states {stated} bytes of data, past the limit for its size")
    return found


def numbers(dataset: h5py.Dataset) -> Array:
    if dataset.dtype.kind not in "fiu" or dataset.shape is None:
        raise FormatError(f"{dataset.name} does not hold numbers")
    return dataset[...]


def _read_blobs(datasets: dict[str, h5py.Dataset]) -> dict[str, dict[int, StoredBlob]]:
    """Nested groups, which other writers make of a name with a '/', are read as that name."""
    blobs: dict[str, dict[int, StoredBlob]] = {}
    for name, dataset in datasets.items():
        if found := re.fullmatch(r"data/(.+)/([0-9]{1,9})", name, re.DOTALL):
            blobs.setdefault(found[1], {})[int(found[2])] = StoredBlob(numbers(dataset))
    return blobs
