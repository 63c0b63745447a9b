"""HDF5Data."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os.path import isfile
from pathlib import Path

import h5py
import numpy as np
import torch

from ..core.arrays import Array
from ..core.limits import MAX_COUNT
from ..core.shapes import count, show
from ..errors import DefinitionError, FormatError, ShapeError, UsageError, quoted
from ..formats.files import FilePath, require_file
from ..formats.hdf5 import DAMAGE
from ..formats.schema import Message
from .feed import Batches, Feed, Reader, retried
from .lists import listed_lines, words


class HDF5Data(Feed):
    """Rows of the datasets that the tops name. Like Caffe, it holds one whole file at a time."""

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.hdf5_data_param
        super().__init__(spec, reader, settings.batch_size)
        if spec.HasField("transform_param"):
            raise DefinitionError("this type does not transform; remove its transform_param")
        self._names, self._shuffle = list(spec.top), settings.shuffle
        self._type = np.float64 if reader.dtype == torch.float64 else np.float32
        # A later change of the working directory must not lead to other files.
        self._files, self._folder = _listed_files(settings.source), Path.cwd()
        reader.inputs.extend(self._folder / name for name in (settings.source, *self._files))
        with self._open(self._files[0]) as datasets:
            self.shapes = [(self.batch_size, *dataset.shape[1:]) for dataset in datasets]

    def batches(self) -> Batches:
        batch, filled = self._blank(), 0
        first, step = self.share
        arrays: list[Array] = []
        for path in self._paths():
            if len(self._files) > 1 or not arrays:
                arrays.clear()  # before the next file takes its memory
                arrays = yield from retried(partial(self._load, path))
            rows = self._order(len(arrays[0]))[first::step]
            first = (first - len(arrays[0])) % step
            while len(rows):
                taken, rows = np.split(rows, [self.batch_size - filled])
                for index, target in enumerate(batch):
                    target[filled : filled + len(taken)] = arrays[index][taken]
                filled += len(taken)
                if filled == self.batch_size:
                    yield batch
                    batch, filled = self._blank(), 0

    def _blank(self) -> list[Array]:
        return [np.empty(shape, self._type) for shape in self.shapes]

    def _paths(self) -> Iterator[str]:
        while True:
            yield from (self._files[index] for index in self._order(len(self._files)))

    def _order(self, length: int) -> Array:
        return self.order_rng.permutation(length) if self._shuffle else np.arange(length)

    def _load(self, path: str) -> list[Array]:
        arrays = []
        with self._open(path) as datasets:
            for dataset, shape in zip(datasets, self.shapes, strict=True):
                if count(dataset.shape[1:]) != count(shape[1:]):
                    raise ShapeError(
                        f"{path}: the rows of {dataset.name} have shape {show(dataset.shape[1:])}, "
                        f"but in {self._files[0]} {show(shape[1:])}"
                    )
                try:
                    arrays.append(dataset[...].reshape(len(dataset), *shape[1:]))
                except MemoryError:
                    raise UsageError(
                        f"{path}: there is not enough memory for {_too_big(dataset)}"
                    ) from None
        return arrays

    @contextmanager
    def _open(self, path: str) -> Iterator[list[h5py.Dataset]]:
        try:
            with h5py.File(self._folder / path, "r") as file:
                yield self._datasets(path, file)
        except DAMAGE as error:
            raise FormatError(f"{path}: cannot be read as HDF5: {error}") from None

    def _datasets(self, path: str, file: h5py.File) -> list[h5py.Dataset]:
        datasets = [file.get(name) for name in self._names]
        for name, dataset in zip(self._names, datasets, strict=True):
            if not isinstance(dataset, h5py.Dataset):
                raise FormatError(
                    f"{path}: there is no dataset {name!r}; name the tops after "
                    f"{quoted(map(str, file))}"
                )
            if dataset.dtype.kind not in "fiu" or not dataset.shape or not dataset.shape[0]:
                raise FormatError(f"{path}: {name!r} does not hold rows of numbers")
            if count(dataset.shape) > MAX_COUNT:
                raise ShapeError(
                    f"{path}: as in Caffe, a blob of at most {MAX_COUNT} values must hold "
                    f"{_too_big(dataset)}"
                )
        if len(set(map(len, datasets))) > 1:
            lengths = ", ".join(f"{dataset.name} has {len(dataset)}" for dataset in datasets)
            raise ShapeError(f"{path}: the datasets need equally many rows, but {lengths}")
        return datasets


def _too_big(dataset: h5py.Dataset) -> str:
    size = count(dataset.shape) * dataset.dtype.itemsize
    return (
        f"the whole of {dataset.name}, of shape {show(dataset.shape)} and {size / 1e9:.1f} GB; "
        "split it into several files, and list them all"
    )


def hdf5_inputs(net: Message) -> list[FilePath]:
    """What a net's HDF5Data layers read, in any phase. Another phase's may be missing."""
    files: list[FilePath] = []
    for spec in net.layer:
        if source := spec.hdf5_data_param.source:
            with suppress(FormatError, OSError):
                files += [source, *_listed_files(source)]
    return files


def _listed_files(source: str) -> list[str]:
    if not source:
        raise DefinitionError("give the list of HDF5 files as hdf5_data_param's source")
    require_file(source)
    if h5py.is_hdf5(source):
        raise FormatError(f"{source}: this is an HDF5 file; give a text file that lists its path")
    # Caffe splits at any whitespace. A whole line that names a file may hold spaces too.
    lines = [line for _, line in listed_lines(source)]
    files = [name for line in lines for name in ([line] if isfile(line) else words(line))]  # noqa: PTH113
    if not files:
        raise FormatError(f"{source}: this list is empty; write an HDF5 file's path on each line")
    for name in files:
        require_file(name, f"listed in {source}")
    return files
