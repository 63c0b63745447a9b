"""HDF5Output."""

import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import h5py
from torch import Tensor

from ..core.arrays import Array
from ..core.blob import to_array
from ..core.shapes import Shape, count, legacy_shape
from ..errors import DefinitionError, FormatError, ShapeError, UsageError
from ..formats.files import FilePath, refuse_overwriting, replacing
from ..formats.hdf5 import DAMAGE
from ..formats.schema import Message
from ..layers import Context
from ..layers.stock.sources import HDF5OutputStandIn

_CHUNK_VALUES = 2**12
_INDEX_BYTES, _SLACK_BYTES = 256, 2**16  # what HDF5 may add for each chunk, and for a dataset


class HDF5Output(HDF5OutputStandIn):
    """Its first forward starts the file anew, and later ones append. One that fails adds nothing.

    `inputs` are the files that the net reads. They are all known by the first forward.
    """

    def __init__(self, spec: Message, inputs: Iterable[FilePath]) -> None:
        super().__init__(spec)
        self._path, self._inputs = Path(self.file_name).absolute(), inputs
        if not self.file_name or not self._path.parent.is_dir():
            raise DefinitionError(f"file_name {self.file_name!r} must be in a folder that exists")
        self._process = os.getpid()
        self._file: os.stat_result | None = None
        self._rows = 0
        self._row_shapes: list[Shape] = []
        self._check_replaceable()

    def caution(self, *bottoms: Shape) -> None:
        return None

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        if os.getpid() != self._process:
            raise UsageError(
                f"{self.file_name}: two processes cannot write one file; make the net after the "
                "fork, with a file_name of its own"
            )
        blobs = {
            name: to_array(bottom).reshape(legacy_shape(tuple(bottom.shape)))
            for name, bottom in zip(("data", "label"), bottoms, strict=False)
        }
        row_shapes = [values.shape[1:] for values in blobs.values()]
        if self._file is None:
            self._check_replaceable()
            with replacing(self._path) as temporary:
                temporary.write_bytes(_empty_file(blobs))
                self._append(temporary, blobs)
            self._file, self._row_shapes = self._path.stat(), row_shapes
        elif row_shapes != self._row_shapes:
            raise ShapeError(f"{self.file_name} already holds rows of another shape")
        elif self._path.exists() and os.path.samestat(self._file, self._path.stat()):
            self._append(self._path, blobs)
        else:
            raise self._changed()
        self._rows += len(blobs["data"])
        return []

    def _check_replaceable(self) -> None:
        if not self._path.exists():
            return
        refuse_overwriting(self._path, self._inputs)
        if not self._path.is_file():
            raise DefinitionError(f"file_name {self.file_name!r} must be a plain file")
        with suppress(*DAMAGE), h5py.File(self._path, "r") as file:
            if any(isinstance(file.get(name), h5py.Group) for name in ("data", "history")):
                raise UsageError(
                    f"{self.file_name}: this holds weights or a solver's state; choose another "
                    "file_name"
                )

    def _append(self, path: Path, blobs: dict[str, Array]) -> None:
        with self._open(path, "r") as file:
            for name, values in blobs.items():
                if getattr(file.get(name), "shape", None) != (self._rows, *values.shape[1:]):
                    raise self._changed()
        _make_room(path, sum(map(_most_bytes, blobs.values())))
        with self._open(path, "r+") as file:
            datasets = [file[name] for name in blobs]
            try:
                for dataset, values in zip(datasets, blobs.values(), strict=True):
                    dataset.resize(self._rows + len(values), axis=0)
                    dataset[self._rows :] = values
            except BaseException:
                for dataset in datasets:
                    dataset.resize(self._rows, axis=0)
                raise

    def _open(self, path: Path, mode: str) -> h5py.File:
        try:
            return h5py.File(path, mode)
        except OSError as error:
            raise FormatError(
                f"{self.file_name}: cannot add to this file; close it wherever it is open ({error})"
            ) from None

    def _changed(self) -> UsageError:
        return UsageError(
            f"{self.file_name}: something else has changed or removed this file since the last "
            "forward; give each net a file_name of its own, or make the net again"
        )


def _empty_file(blobs: dict[str, Array]) -> bytes:
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        for name, values in blobs.items():
            row = values.shape[1:]
            chunks = (_chunk_rows(values), *row) if count(row) else None
            file.create_dataset(name, (0, *row), values.dtype, maxshape=(None, *row), chunks=chunks)
    return content.getvalue()


def _chunk_rows(values: Array) -> int:
    return max(1, _CHUNK_VALUES // max(1, count(values.shape[1:])))


def _most_bytes(values: Array) -> int:
    rows = _chunk_rows(values)
    chunk_bytes = rows * count(values.shape[1:]) * values.itemsize
    return _SLACK_BYTES + (len(values) // rows + 1) * (chunk_bytes + _INDEX_BYTES)


def _make_room(path: Path, size: int) -> None:
    """Lengthen the file, since a full disk makes HDF5 lose it all, and crash.

    HDF5 writes over these zeros, and cuts the rest off when it closes the file.
    """
    before = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(bytes(size))
    except OSError as error:
        os.truncate(path, before)
        raise OSError(error.errno, error.strerror, str(path)) from None
