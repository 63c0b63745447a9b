"""ImageLabelmapData, ImageSegData and WindowSegData: images with a label for each pixel."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.shapes import Shape, check_blob_shape, show
from ..errors import DefinitionError, FormatError, ShapeError
from ..formats.files import missing_file
from ..formats.schema import Message, enum_name, given, optional
from .datum import named
from .feed import Reader
from .images import read_image, resize_image
from .item_feed import ItemFeed
from .lists import as_integer, listed_lines, listed_pairs, words
from .shuffling import shuffled
from .transform import Transformer
from .upload import Top

_BYTES = np.arange(256, dtype=np.float32)
_ROUNDED = (_BYTES >= 128).astype(np.float32)  # OpenCV rounds where it divides bytes by 255
_RCF_LABELS = np.where(_ROUNDED, _ROUNDED, _BYTES * np.float32(1 / 255))


class _Line(NamedTuple):
    image: str
    labels: str | int  # a file, or one value for all pixels
    window: Sequence[int] = ()  # left, top, right and bottom, which are inside it


class _Sample(NamedTuple):
    image: Array
    labels: Array
    size: Shape  # which the third top reports


class _PixelLabels(ItemFeed[_Line, _Sample]):
    """The map of labels gets its image's crop and mirror."""

    _labels_of_bytes: Array = _BYTES

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.image_data_param
        super().__init__(spec, reader, settings.batch_size)
        self._transformer = Transformer(spec.transform_param, self.training)
        self._size = (settings.new_height, settings.new_width)
        self._root, self._color = settings.root_folder, settings.is_color
        if any(self._size) and not all(self._size):
            raise DefinitionError("give both new_height and new_width, or neither")
        if not settings.source:
            raise DefinitionError("give the list of images as image_data_param's source")
        self._configure(spec)
        lines = list(self._lines(settings.source))
        if not lines:
            raise FormatError(f"{settings.source}: this list is empty; name an image on each line")
        skipped = int(self.order_rng.integers(settings.rand_skip or 1)) % len(lines)
        order = chain.from_iterable(
            shuffled(len(lines), self.order_rng) if settings.shuffle else range(len(lines))
            for _ in count()
        )
        first = self.start(lines[index] for index in islice(order, skipped, None))
        image = self.read(first, 0).image
        with named(self.name(first)):
            channels, *size = self._transformer.output_shape(image.shape)
        shapes = [(channels, *size), (1, *size), (1, 1, 2)][: len(spec.top)]
        self.shapes = [(self.batch_size, *shape) for shape in shapes]
        reader.inputs.extend([settings.source, self._transformer.mean_file])

    def _configure(self, spec: Message) -> None:
        raise NotImplementedError

    def _lines(self, source: str) -> Iterator[_Line]:
        raise NotImplementedError

    def name(self, item: _Line) -> str:
        return str(self._root + item.image)  # a plain prefix

    def _pair(self, item: _Line) -> tuple[Array, Array]:
        image = read_image(self.name(item), self._color)
        if isinstance(item.labels, int):
            return image, np.full((1, *image.shape[1:]), item.labels, np.uint8)
        return image, read_image(self._root + item.labels, False)

    def _require_alike(self, item: _Line, image: Array, labels: Array) -> None:
        if image.shape[1:] != labels.shape[1:]:
            raise ShapeError(
                f"{self.name(item)}: it has size {show(image.shape[1:])}, but its labels in "
                f"{self._root}{item.labels} have {show(labels.shape[1:])}; make them alike"
            )

    def _resized(self, pixels: Array, nearest: bool = False) -> Array:
        return resize_image(pixels, *self._size, nearest) if all(self._size) else pixels

    def collate(self, items: Sequence[_Line], samples: Sequence[_Sample]) -> Sequence[Top]:
        images, maps, sizes = zip(*samples, strict=True)
        batch, cuts = self.transformed(self._transformer, items, images)
        labels = np.stack([one[cuts.window(index)] for index, one in enumerate(maps)])
        seen = np.minimum(sizes, cuts.size).astype(np.float32).reshape(-1, 1, 1, 2)
        return [batch, self._labels_of_bytes[labels], seen][: len(self.shapes)]


class ImageLabelmapData(_PixelLabels):
    """HED's, RCF's and DSS's, which differ in what they make of a map's grey values."""

    top_count = (2, 2)

    def _configure(self, spec: Message) -> None:
        settings = spec.image_data_param
        self._transformer = Transformer(spec.transform_param, True)  # a random crop in TEST too
        if unread := given(settings, "label_type", "ignore_label"):
            raise DefinitionError(f"this type does not read {unread[0]}; remove it")
        if settings.HasField("normalize"):
            self._labels_of_bytes = _ROUNDED if settings.normalize else _BYTES
        elif settings.HasField("label_maps"):
            is_rcfs = enum_name(settings, "label_maps") == "RCF"
            self._labels_of_bytes = _RCF_LABELS if is_rcfs else _ROUNDED
        else:
            raise DefinitionError(
                "forks differ in this layer's labels, and nothing says which this net is for. Add "
                "the fork option 'rcf_loss' or 'hed_loss'; for DSS's, give image_data_param "
                "normalize: true (labels of 0 and 1) or false (the grey values)"
            )

    def _lines(self, source: str) -> Iterator[_Line]:
        return (_Line(*pair) for pair in listed_pairs(source, "an image's path and its labels'"))

    def read(self, item: _Line, seed: int) -> _Sample:
        image, labels = self._pair(item)
        self._require_alike(item, image, labels)
        return _Sample(self._resized(image), self._resized(labels), image.shape[1:])


class ImageSegData(_PixelLabels):
    """DeepLab's and DeconvNet's: pads to the crop, with the mean and with `ignore_label`."""

    top_count = (1, 3)
    fork_transform_fields = ("scale_factors", "crop_height", "crop_width")

    def _configure(self, spec: Message) -> None:
        settings, transform = spec.image_data_param, spec.transform_param
        self._label_type = enum_name(settings, "label_type")
        if settings.HasField("normalize"):  # DSS's, which always reads maps
            self._label_type = "PIXEL"
            self._labels_of_bytes = _ROUNDED if settings.normalize else _BYTES
        self._ignored: int = settings.ignore_label
        self._nearest: bool | None = optional(settings, "nearest_labels")
        self._zooms = np.array(transform.scale_factors, np.float32)
        if not 0 <= self._ignored <= 255:
            raise DefinitionError("labels are bytes here; give an ignore_label from 0 to 255")
        if transform.HasField("mean_file"):
            raise DefinitionError("this type takes no mean_file; give mean_value")
        if given(transform, "crop_height", "crop_width"):
            self._transformer.crop = (transform.crop_height, transform.crop_width)
            if transform.HasField("crop_size") or not all(self._transformer.crop):
                raise DefinitionError("give either crop_size, or both crop_height and crop_width")
        if not all(0 < zoom < np.inf for zoom in self._zooms):
            raise DefinitionError("scale_factors must be above 0")
        if any(self._zooms != 1) and not self._transformer.crop:
            raise DefinitionError("scale_factors need a crop_size, which gives the tops their size")

    def _lines(self, source: str) -> Iterator[_Line]:
        if not Path(source).exists():
            raise missing_file(source)
        for number, line in listed_lines(source):
            with named(f"{source}:{number}"):
                parsed = self._line(*words(line))
            yield parsed

    def _line(self, image: str, *rest: str) -> _Line:
        if self._label_type == "NONE":
            return _Line(image, self._ignored)
        if self._label_type == "PIXEL" and rest:
            return _Line(image, rest[0])
        if rest and (label := as_integer(rest[0])) is not None and 0 <= label <= 255:
            return _Line(image, label)
        raise FormatError(
            f"label_type is {self._label_type}. After an image's path, IMAGE needs a class from 0 "
            "to 255, PIXEL the path of its labels, and NONE nothing"
        )

    def _labelled(self, item: _Line) -> _Sample:
        image, labels = self._pair(item)
        is_resized = all(self._size) and labels.shape[1:] != self._size
        if is_resized and self._nearest is None and isinstance(item.labels, str):
            raise DefinitionError(
                "DeconvNet resizes a map of labels by the nearest pixel, and DeepLab blends them. "
                "Choose with the fork option 'nearest_labels' or 'blended_labels'"
            )
        image, labels = self._resized(image), self._resized(labels, bool(self._nearest))
        self._require_alike(item, image, labels)
        return _Sample(image, labels, image.shape[1:])

    def read(self, item: _Line, seed: int) -> _Sample:
        image, labels, size = self._labelled(item)
        with named(self.name(item)):
            self._transformer.check_channels(len(image))
            if self._zooms.size and (zoom := np.random.default_rng(seed).choice(self._zooms)) != 1:
                height, width = (max(1, int(np.float32(side) * zoom)) for side in image.shape[1:])
                check_blob_shape((len(image), height, width))
                image = resize_image(image, height, width)
                labels = resize_image(labels, height, width, nearest=True)
        height, width = map(max, image.shape[1:], self._transformer.crop or (0, 0))
        if (height, width) != image.shape[1:]:
            window, mean = (0, 0, width - 1, height - 1), self._transformer.mean_values
            image = _part(image, window, mean if mean.size else np.uint8(0))
            labels = _part(labels, window, np.uint8(self._ignored))
        return _Sample(image, labels, size)


class WindowSegData(ImageSegData):
    """DeconvNet's: each line also has a window, which is cut out before all else."""

    def _line(self, image: str, *rest: str) -> _Line:
        numbers = [as_integer(word) for word in rest[self._label_type != "NONE" :][:4]]
        window = [number for number in numbers if number is not None]
        if len(window) < 4 or window[2] < window[0] or window[3] < window[1]:
            raise FormatError("this line must end in a window's left, top, right and bottom")
        check_blob_shape((3, window[3] - window[1] + 1, window[2] - window[0] + 1))
        return super()._line(image, *rest)._replace(window=window)

    def _labelled(self, item: _Line) -> _Sample:
        image, labels = self._pair(item)
        self._require_alike(item, image, labels)
        return _Sample(
            self._resized(_part(image, item.window, np.uint8(0))),
            self._resized(_part(labels, item.window, np.uint8(self._ignored)), nearest=True),
            image.shape[1:],
        )


def _part(pixels: Array, window: Sequence[int], outside: Array | np.uint8) -> Array:
    """What lies in a window that may reach beyond the image, in the type of `outside`."""
    left, top, right, bottom = window
    check_blob_shape(shape := (len(pixels), bottom - top + 1, right - left + 1))
    part = np.full(shape, outside)
    inside = pixels[:, max(top, 0) : max(bottom + 1, 0), max(left, 0) : max(right + 1, 0)]
    part[:, max(-top, 0) :, max(-left, 0) :][:, : inside.shape[1], : inside.shape[2]] = inside
    return part
