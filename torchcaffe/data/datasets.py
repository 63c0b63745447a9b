"""Caffe's databases as torch Datasets."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.utils.data import Dataset

from ..core.blob import to_tensor
from ..formats.files import FilePath
from .databases import Database, open_database
from .datum import read_record
from .store import Record

_Item = TypeVar("_Item")


class RecordDataset(Dataset[_Item]):
    """A database's records in key order, each as `_item` makes it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.keys = database.keys()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> _Item:
        return self._items([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[_Item]:
        """What a DataLoader calls. A subclass's own `__getitem__` must not be passed over."""
        if type(self).__getitem__ is not RecordDataset.__getitem__:
            return [self[index] for index in indices]
        return self._items(indices)

    def _items(self, indices: Sequence[int]) -> list[_Item]:
        keys = [self.keys[index] for index in indices]
        return list(map(self._item, zip(keys, self._database.values(keys), strict=True)))

    def _item(self, record: Record) -> _Item:
        raise NotImplementedError


class DatumDataset(RecordDataset[tuple[Any, int]]):
    """The records of an LMDB or a LevelDB, in key order, as pairs of an image and its label.

    An image is a float32 tensor of channels x height x width, with the stored values: for a
    picture, BGR from 0 to 255. `color` decodes encoded records in colour, or if false in grey.
    """

    def __init__(
        self,
        path: FilePath,
        transform: Callable[[Any], Any] | None = None,
        *,
        color: bool | None = None,
    ) -> None:
        super().__init__(open_database(path))
        self.transform, self._color = transform, color

    def _item(self, record: Record) -> tuple[Any, int]:
        pixels, label = read_record(self._database, record, self._color)
        image = to_tensor(pixels)
        return self.transform(image) if self.transform else image, label
