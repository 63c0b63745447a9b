"""Data and ImageData: labelled images, through the transformer."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count, islice
from typing import Generic, TypeVar

import numpy as np

from ..core.arrays import Array
from ..errors import DefinitionError, FormatError, ShapeError
from ..formats.schema import Message, enum_name
from .background import in_parallel
from .databases import open_database
from .datum import is_encoded, read_record, record_name
from .feed import Batches, Feed, Reader, retried
from .image_list import Entry, ImageList
from .images import read_image
from .shuffling import shuffled
from .store import Record
from .transform import Transformer

_Item = TypeVar("_Item")


class _LabelledImages(Feed, Generic[_Item]):
    top_count = (1, 2)

    def __init__(self, spec: Message, reader: Reader, batch_size: int) -> None:
        super().__init__(spec, reader, batch_size)
        self._transformer = Transformer(spec.transform_param, self.training)
        self._top_count, self._decodes = len(spec.top), True
        reader.inputs.append(self._transformer.mean_file)

    def _read(self, item: _Item) -> tuple[Array, int]:
        raise NotImplementedError

    def _name(self, item: _Item) -> str:
        raise NotImplementedError

    def _start(self, items: Iterator[_Item]) -> _Item:
        """Take the shapes from the first of an endless series, without consuming it."""
        first = next(items)
        self._items = chain([first], items)
        try:
            shape = self._transformer.output_shape(self._read(first)[0].shape)
        except ShapeError as error:
            raise ShapeError(f"{self._name(first)}: {error}") from None
        self.shapes = [(self.batch_size, *shape), (self.batch_size,)][: self._top_count]
        return first

    def batches(self) -> Batches:
        for items in self.in_batches(self._items):
            yield (yield from retried(partial(self._batch, items)))

    def _batch(self, items: list[_Item]) -> Sequence[Array]:
        read = in_parallel(self._read, items) if self._decodes else map(self._read, items)
        images, labels = zip(*read, strict=True)
        batch = self._transformer(images, lambda index: self._name(items[index]), self.own_rng)
        return batch, np.array(labels, np.float32)


class Data(_LabelledImages[Record]):
    """An LMDB or LevelDB in key order, wrapping round in mid-batch."""

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.data_param
        super().__init__(spec, reader, settings.batch_size)
        if not settings.source:
            raise DefinitionError("give the database's folder as data_param's source")
        self._database = open_database(settings.source, enum_name(settings, "backend"))
        self._decodes = is_encoded(self._start(self._records()))
        reader.inputs.extend(self._database.folder.iterdir())

    def _records(self) -> Iterator[Record]:
        while True:
            records = self._database.records()
            if (first := next(records, None)) is None:
                raise FormatError(f"{self._database.name}: this database is empty; make it again")
            yield first
            yield from records

    def _read(self, item: Record) -> tuple[Array, int]:
        return read_record(self._database, item, self._transformer.color)

    def _name(self, item: Record) -> str:
        return record_name(self._database, item)


class ImageData(_LabelledImages[Entry]):
    """The images in a list. With `shuffle`, each pass has a new order."""

    top_count = (2, 2)

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.image_data_param
        super().__init__(spec, reader, settings.batch_size)
        self._size = (settings.new_height, settings.new_width)
        self._root, self._color = settings.root_folder, settings.is_color
        if any(self._size) and not all(self._size):
            raise DefinitionError("give both new_height and new_width, or neither")
        if not settings.source:
            raise DefinitionError("give the image list as image_data_param's source")
        images = ImageList(settings.source)
        skipped = int(self.order_rng.integers(settings.rand_skip or 1)) % len(images)
        order = chain.from_iterable(
            shuffled(len(images), self.order_rng) if settings.shuffle else range(len(images))
            for _ in count()
        )
        self._start(images.entries(islice(order, skipped, None)))
        reader.inputs.append(settings.source)

    def _read(self, item: Entry) -> tuple[Array, int]:
        return read_image(self._name(item), self._color, self._size), item.label

    def _name(self, item: Entry) -> str:
        return self._root + item.path  # a plain prefix
