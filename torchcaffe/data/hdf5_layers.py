"""HDF5Data and HDF5Output."""

from collections.abc import Iterator, Sequence
from os.path import isfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from ..blob import to_array
from ..errors import DefinitionError, FormatError, ShapeError, quoted
from ..formats.blobs import Array
from ..formats.files import read_text, require_file
from ..formats.schema import Message
from ..layers import Context
from ..layers.sources import HDF5OutputStandIn
from ..shapes import Shape, count, legacy_shape, show
from .feed import Feed, Reader


class HDF5Data(Feed):
    """Rows of the datasets that the tops name. Like Caffe, it holds one whole file at a time."""

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.hdf5_data_param
        super().__init__(spec, reader, settings.batch_size)
        if spec.HasField("transform_param"):
            raise DefinitionError("this type does not transform; remove its transform_param")
        self._names, self._shuffle = list(spec.top), settings.shuffle
        self._type = np.float64 if reader.dtype == torch.float64 else np.float32
        self._source, self._files = settings.source, _listed_files(settings.source)
        with _open(self._files[0]) as file:
            self.shapes = [(self.batch_size, *d.shape[1:]) for d in self._datasets(file)]

    def batches(self) -> Iterator[Sequence[Array]]:
        batch, filled = self._blank(), 0
        for arrays, rows in self._own_rows():
            while len(rows):
                taken, rows = np.split(rows, [self.batch_size - filled])
                for target, array in zip(batch, arrays, strict=True):
                    target[filled : filled + len(taken)] = array[taken]
                filled += len(taken)
                if filled == self.batch_size:
                    yield batch
                    batch, filled = self._blank(), 0

    def _blank(self) -> list[Array]:
        return [np.empty(shape, self._type) for shape in self.shapes]

    def _own_rows(self) -> Iterator[tuple[list[Array], Array]]:
        """Each file in turn without end, with this rank's rows of it."""
        first, step = self.share
        arrays: list[Array] = []
        while True:
            for index in self._order(len(self._files)):
                if len(self._files) > 1 or not arrays:
                    arrays.clear()  # before the next file takes its memory
                    arrays += self._load(self._files[index])
                yield arrays, self._order(len(arrays[0]))[first::step]
                first = (first - len(arrays[0])) % step

    def _order(self, length: int) -> Array:
        return self.order_rng.permutation(length) if self._shuffle else np.arange(length)

    def _load(self, path: str) -> list[Array]:
        arrays = []
        with _open(path) as file:
            for dataset, shape in zip(self._datasets(file), self.shapes, strict=True):
                if count(dataset.shape[1:]) != count(shape[1:]):
                    raise ShapeError(
                        f"{path}: the rows of {dataset.name} have shape {show(dataset.shape[1:])}, "
                        f"but in {self._files[0]} {show(shape[1:])}"
                    )
                try:
                    arrays.append(dataset[...].reshape(len(dataset), *shape[1:]))
                except OSError as error:
                    raise FormatError(f"{path}: cannot read {dataset.name}: {error}") from None
        return arrays

    def _datasets(self, file: h5py.File) -> list[h5py.Dataset]:
        datasets = [file.get(name) for name in self._names]
        for name, dataset in zip(self._names, datasets, strict=True):
            if not isinstance(dataset, h5py.Dataset):
                raise FormatError(
                    f"{file.filename}: there is no dataset {name!r}; name the tops after "
                    f"{quoted(map(str, file))}"
                )
            if dataset.dtype.kind not in "fiu" or not dataset.shape or not len(dataset):
                raise FormatError(f"{file.filename}: {name!r} does not hold rows of numbers")
        if len(set(map(len, datasets))) > 1:
            lengths = ", ".join(f"{dataset.name} has {len(dataset)}" for dataset in datasets)
            raise ShapeError(f"{file.filename}: the datasets need equally many rows, but {lengths}")
        return datasets


class HDF5Output(HDF5OutputStandIn):
    """Its first forward starts the file anew, and later ones append."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self._started = False
        if not self.file_name or not Path(self.file_name).absolute().parent.is_dir():
            raise DefinitionError(f"file_name {self.file_name!r} must be in a folder that exists")

    def caution(self, *bottoms: Shape) -> None:
        return None

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        blobs = {
            name: to_array(bottom).reshape(legacy_shape(tuple(bottom.shape)))
            for name, bottom in zip(("data", "label"), bottoms, strict=False)
        }
        with h5py.File(self.file_name, "a" if self._started else "w") as file:
            if any(
                name in file and file[name].shape[1:] != blobs[name].shape[1:] for name in blobs
            ):
                raise ShapeError(f"{self.file_name} already holds rows of another shape")
            for name, values in blobs.items():
                if name not in file:
                    row = values.shape[1:]
                    file.create_dataset(name, (0, *row), values.dtype, maxshape=(None, *row))
                start = len(file[name])
                file[name].resize(start + len(values), axis=0)
                file[name][start:] = values
        self._started = True
        return []


def _listed_files(source: str) -> list[str]:
    if not source:
        raise DefinitionError("give the list of HDF5 files as hdf5_data_param's source")
    require_file(source)
    if h5py.is_hdf5(source):
        raise FormatError(f"{source}: this is an HDF5 file; give a text file that lists its path")
    # Caffe splits at any whitespace. A whole line that names a file may hold spaces too.
    lines = [line.strip() for line in read_text(source).splitlines()]
    files = [name for line in lines for name in ([line] if isfile(line) else line.split())]  # noqa: PTH113
    if not files:
        raise FormatError(f"{source}: this list is empty; write an HDF5 file's path on each line")
    for name in files:
        require_file(name, f"listed in {source}")
    return files


def _open(path: str) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise FormatError(f"{path}: cannot be read as HDF5: {error}") from None
