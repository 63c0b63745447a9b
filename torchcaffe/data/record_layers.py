"""Data and ImageData: labelled images, through the transformer."""

from collections.abc import Sequence
from itertools import chain, count, islice
from typing import TypeVar

import numpy as np

from ..core.arrays import Array
from ..errors import DefinitionError, FormatError, ShapeError
from ..formats.schema import Message, enum_name, optional
from .databases import Database, open_database
from .datum import datum_pixels, named, parse_datum, record_name
from .feed import Reader
from .float_labels import float_label, has_no_classes
from .image_list import Entry, ImageList
from .images import read_image
from .item_feed import ItemFeed
from .shuffling import pooled, shuffled
from .ssd.retouching import RETOUCHING_FIELDS, Retouching
from .store import Record
from .transform import Transformer
from .upload import Top

_Item = TypeVar("_Item")
_Sample = tuple[Array, int | list[float]]


class _LabelledImages(ItemFeed[_Item, _Sample]):
    top_count = (1, 2)
    fork_transform_fields = RETOUCHING_FIELDS

    def __init__(self, spec: Message, reader: Reader, batch_size: int) -> None:
        super().__init__(spec, reader, batch_size)
        self._transformer = Transformer(spec.transform_param, self.training)
        self._retouching = Retouching(spec.transform_param)
        self._top_count = len(spec.top)
        reader.inputs.append(self._transformer.mean_file)

    def _take_shapes(self, first: _Item, is_encoded: bool) -> None:
        self.reads_in_parallel = is_encoded
        self._transformer.mirrors_mean = not (is_encoded and self._retouching.is_asked_for)
        image, label = self.read(first, 0)
        with named(self.name(first)):
            shape = self._transformer.output_shape(image.shape)
        label_axes = (len(label), 1, 1) if isinstance(label, list) else ()
        self._label_shape = (self.batch_size, *label_axes)
        self.shapes = [(self.batch_size, *shape), self._label_shape][: self._top_count]

    def _retouched(self, image: Array, is_encoded: bool, seed: int) -> Array:
        if not self._retouching.is_asked_for:
            return image
        return self._retouching(image, is_encoded, np.random.default_rng(seed))

    def collate(self, items: Sequence[_Item], samples: Sequence[_Sample]) -> Sequence[Top]:
        images, labels = zip(*samples, strict=True)
        batch, _ = self.transformed(self._transformer, items, images)
        return batch, np.array(labels, np.float32).reshape(self._label_shape)


def database_of(spec: Message, reader: Reader) -> Database:
    """The one that a layer's `data_param` names."""
    settings = spec.data_param
    if not settings.source:
        raise DefinitionError("give the database's folder as data_param's source")
    database = open_database(settings.source, enum_name(settings, "backend"))
    reader.inputs.extend(database.folder.iterdir())
    return database


class Data(_LabelledImages[Record]):
    """An LMDB or LevelDB in key order, wrapping round in mid-batch."""

    def __init__(self, spec: Message, reader: Reader) -> None:
        super().__init__(spec, reader, spec.data_param.batch_size)
        self._database = database_of(spec, reader)
        records = self._database.endless_records()
        if (batches := spec.data_param.shuffle_pool_size) > 1:
            records = pooled(records, self.batch_size, batches, self.order_rng)
        first = self.start(records)
        with named(self.name(first)):
            datum = parse_datum(first[1])
        floats = optional(spec.data_param, "float_labels")
        self._labels_are_chosen = floats is not None
        if floats is None:
            floats = datum.data and datum.float_data and has_no_classes(self._database.records())
        self._label_length = len(datum.float_data) if floats and len(spec.top) > 1 else None
        self._take_shapes(first, datum.encoded)

    def name(self, item: Record) -> str:
        return record_name(self._database, item)

    def read(self, item: Record, seed: int) -> _Sample:
        try:  # `named` would take as long as reading a small record
            datum = parse_datum(item[1])
            image = self._retouched(
                datum_pixels(datum, self._transformer.color), datum.encoded, seed
            )
            if self._label_length is None:
                return image, datum.label
            return image, float_label(datum, self._label_length, self._labels_are_chosen)
        except (FormatError, ShapeError) as error:
            raise type(error)(f"{self.name(item)}: {error}") from None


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
        self._take_shapes(self.start(images.entries(islice(order, skipped, None))), is_encoded=True)
        reader.inputs.append(settings.source)

    def name(self, item: Entry) -> str:
        return self._root + item.path  # a plain prefix

    def read(self, item: Entry, seed: int) -> _Sample:
        image = read_image(self.name(item), self._color, self._size)
        with named(self.name(item)):
            return self._retouched(image, True, seed), item.label
