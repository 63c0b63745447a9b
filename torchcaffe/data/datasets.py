"""Caffe's databases as torch Datasets."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Dataset

from ..core.blob import to_tensor
from ..formats.files import FilePath
from .databases import open_database
from .datum import read_record


class DatumDataset(Dataset[tuple[Any, int]]):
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
        self.transform, self._color = transform, color
        self._database = open_database(path)
        self.keys = self._database.keys()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._items([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """What a DataLoader calls. A subclass's own `__getitem__` must not be passed over."""
        if type(self).__getitem__ is not DatumDataset.__getitem__:
            return [self[index] for index in indices]
        return self._items(indices)

    def _items(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        keys = [self.keys[index] for index in indices]
        items = []
        for record in zip(keys, self._database.values(keys), strict=True):
            pixels, label = read_record(self._database, record, self._color)
            image = to_tensor(pixels)
            items.append((self.transform(image) if self.transform else image, label))
        return items
