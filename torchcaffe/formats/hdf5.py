"""HDF5 weights: /data/<layer>/<index>, and /diff likewise. A '/' in a name nests groups."""

from collections import Counter
from pathlib import Path

import h5py

from ..errors import FormatError, UsageError, quoted
from .blobs import Array, StoredBlob
from .files import FilePath, replacing
from .stored import StoredLayer, StoredWeights

_Arrays = dict[str, dict[int, Array]]


def is_hdf5(path: FilePath) -> bool:
    return bool(h5py.is_hdf5(path))


def group_name(layer_name: str) -> str:
    """A layer's name as HDF5 spells it: paths there ignore empty parts and '.'."""
    return "/".join(part for part in layer_name.split("/") if part not in ("", "."))


def read(path: FilePath) -> StoredWeights:
    try:
        with h5py.File(path, "r") as file:
            data, diff = _read_arrays(file, "data"), _read_arrays(file, "diff")
    except (OSError, FormatError) as error:
        raise FormatError(f"{path}: cannot read these HDF5 weights: {error}") from None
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


def write(path: FilePath, weights: StoredWeights) -> None:
    _check_names(path, [layer for layer in weights.layers if layer.blobs])
    with_diff = any(b.diff is not None for layer in weights.layers for b in layer.blobs.values())
    with replacing(path) as temporary, h5py.File(temporary, "w") as file:
        roots = [file.create_group(root) for root in ("data", "diff")[: 1 + with_diff]]
        for layer in weights.layers:
            name = group_name(layer.name)
            # Caffe would count an empty nested group as one of its parent's blobs.
            if not layer.blobs and (not name or "/" in name):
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
        if times > 1 or not name or datasets & {name, *(p.as_posix() for p in Path(name).parents)}
    ]
    if clashes:
        raise UsageError(
            f"{path}: HDF5 stores layers by name, and these names are empty or clash: "
            f"{quoted(clashes)}; rename the layers, or save a binary caffemodel"
        )


def _read_arrays(file: h5py.File, root: str) -> _Arrays:
    arrays: _Arrays = {}

    def visit(name: str | bytes, item: h5py.HLObject) -> None:
        name = name.decode(errors="replace") if isinstance(name, bytes) else name
        layer, _, index = name.rpartition("/")
        if not (layer and index.isdecimal() and isinstance(item, h5py.Dataset)):
            return
        if item.external or item.is_virtual:
            raise FormatError(f"/{root}/{name} is stored in another file")
        if item.dtype.kind not in "fiu" or item.shape is None:
            raise FormatError(f"/{root}/{name} does not hold numbers")
        arrays.setdefault(layer, {})[int(index)] = item[...]

    # visititems follows hard links only, so nothing outside the file is read.
    linked = isinstance(file.get(root, getlink=True), h5py.HardLink)
    if linked and isinstance(file[root], h5py.Group):
        file[root].visititems(visit)
    return arrays
