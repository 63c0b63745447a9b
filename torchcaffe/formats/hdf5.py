"""HDF5 weights: /data/<layer>/<index>, and /diff likewise. A '/' in a name nests groups."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from ..errors import FormatError, UsageError, quoted
from ..limits import MAX_PARAMETERS
from .blobs import Array, StoredBlob
from .files import FilePath, replacing
from .stored import StoredLayer, StoredWeights

_Arrays = dict[str, dict[int, Array]]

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
            datasets = own_datasets(file)
            data, diff = _read_arrays(datasets, "data"), _read_arrays(datasets, "diff")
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
    layers = []
    for name, arrays in data.items():
        diffs = diff.get(name, {})
        if any(i in diffs and diffs[i].shape != array.shape for i, array in arrays.items()):
            raise FormatError(f"{path}: layer {name!r}: its data and diff differ in shape")
        blobs = {i: StoredBlob(array, diffs.get(i)) for i, array in arrays.items()}
        layers.append(StoredLayer(name, blobs))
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
    _check_names(path, [layer for layer in weights.layers if layer.blobs])
    with_diff = any(b.diff is not None for layer in weights.layers for b in layer.blobs.values())
    with creating(path) as file:
        roots = [file.create_group(root) for root in ("data", "diff")[: 1 + with_diff]]
        for layer in weights.layers:
            name = group_name(layer.name)
            # Caffe would count an empty nested group as one of its parent's blobs.
            if not layer.blobs and (not name or "/" in name or "\0" in name):
                continue
            groups = [root.require_group(name) for root in roots]
            for index, blob in layer.blobs.items():
                if index not in layer.shared:
                    groups[0][str(index)] = blob.data
                if blob.diff is not None:
                    groups[1][str(index)] = blob.diff


def _check_names(path: FilePath, layers: list[StoredLayer]) -> None:
    uses = Counter(group_name(layer.name) for layer in layers)
    datasets = {f"{group_name(layer.name)}/{i}" for layer in layers for i in layer.blobs}
    clashes = [
        name
        for name, times in uses.items()
        if times > 1
        or not name
        or "\0" in name
        or datasets & {name, *(p.as_posix() for p in Path(name).parents)}
    ]
    if clashes:
        raise UsageError(
            f"{path}: HDF5 stores layers by name, and these names are empty, hold a NUL or clash: "
            f"{quoted(clashes)}; rename the layers, or save a binary caffemodel"
        )


def own_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """By path. Only hard links are followed, so nothing outside the file is read."""
    found: dict[str, h5py.Dataset] = {}

    def visit(name: str | bytes, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            found[name.decode(errors="replace") if isinstance(name, bytes) else name] = item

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


def _read_arrays(datasets: dict[str, h5py.Dataset], root: str) -> _Arrays:
    arrays: _Arrays = {}
    for name, dataset in datasets.items():
        if found := re.fullmatch(rf"{root}/(.+)/([0-9]{{1,9}})", name, re.DOTALL):
            arrays.setdefault(found[1], {})[int(found[2])] = numbers(dataset)
    return arrays
