"""WindowData, which R-CNN is fine-tuned with."""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.shapes import show
from ..errors import DefinitionError, FormatError, ShapeError
from ..formats.files import require_file
from ..formats.schema import Message
from .background import in_parallel
from .feed import Batches, Feed, Reader, retried
from .images import read_image, resize_image
from .lists import listed_lines, words
from .transform import Transformer


class _Window(NamedTuple):
    image: int
    label: int
    x1: int
    y1: int
    x2: int
    y2: int


class _Span(NamedTuple):
    """Along one axis: the pixels to cut out, their size once warped, and the padding around."""

    source: slice
    size: int
    before: int
    after: int


class WindowData(Feed):
    """Warped windows, drawn with replacement: the background ones first, then the foreground."""

    top_count = (2, 2)

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.window_data_param
        super().__init__(spec, reader, settings.batch_size)
        self._transformer = Transformer(spec.transform_param, self.training)
        self._crop, self._context = spec.transform_param.crop_size, settings.context_pad
        if self._crop <= 2 * self._context:
            raise DefinitionError("give transform_param a crop_size above twice the context_pad")
        if not 0 <= settings.fg_fraction <= 1:
            raise DefinitionError("fg_fraction must be from 0 to 1")
        self._square = settings.crop_mode == "square"
        self._scale = np.float32(settings.scale)  # Caffe ignores the one in transform_param
        self._mean = self._fitted_mean()
        self._paths, self._pools = _read_windows(settings)
        reader.inputs.extend([settings.source, self._transformer.mean_file, *self._paths])
        foreground = int(np.float32(self.batch_size) * np.float32(settings.fg_fraction))
        self._counts = (self.batch_size - foreground, foreground)
        read = partial(read_image, color=True)
        self._read = cache(read) if settings.cache_images else read
        self.shapes = [(self.batch_size, 3, self._crop, self._crop), (self.batch_size,)]

    def _fitted_mean(self) -> Array:
        shape, image = (3, self._crop, self._crop), self._transformer.mean_image
        if image is None:
            self._transformer.check_channels(3)
            values = self._transformer.mean_values
            return np.broadcast_to(values if values.size else np.float32(0), shape)
        start = (image.shape[-1] - self._crop) // 2  # from the width, on both axes
        if start >= 0 and image.ndim == 3:
            image = image[:, start : start + self._crop, start : start + self._crop]
        if image.shape != shape:
            raise ShapeError(f"{self._transformer.mean_file}: this mean must cover {show(shape)}")
        return image

    def batches(self) -> Batches:
        while True:
            yield (yield from retried(self._batch))

    def _batch(self) -> Sequence[Array]:
        windows = [
            _Window(*row)
            for pool, count in zip(self._pools, self._counts, strict=True)
            for row in self.own_rng.choice(pool, count).tolist()
        ]
        flips = self.own_rng.integers(1 + self._transformer.mirror, size=len(windows)).tolist()
        batch = np.stack(
            in_parallel(self._warp, list(zip(windows, flips, strict=True)), self.workers)
        )
        return batch, np.array([window.label for window in windows], np.float32)

    def _warp(self, drawn: tuple[_Window, bool]) -> Array:
        window, flip = drawn
        image = self._read(self._paths[window.image])
        rows, columns = self._spans(window, *image.shape[1:])
        top, left = rows.before, columns.after if flip else columns.before
        height, width = min(rows.size, self._crop - top), min(columns.size, self._crop - left)
        inside = all(
            0 <= span.source.start < span.source.stop <= size
            for span, size in zip((rows, columns), image.shape[1:], strict=True)
        )
        if not inside or min(height, width) < 1:
            raise FormatError(
                f"{self._paths[window.image]}: the window {window[2:]} is outside this image of "
                f"{show(image.shape[1:])}; correct the window file"
            )
        pixels = resize_image(image[:, rows.source, columns.source], height, width)
        place = np.s_[:, top : top + height, left : left + width]
        result = np.zeros(self._mean.shape, np.float32)
        result[place] = ((pixels[..., ::-1] if flip else pixels) - self._mean[place]) * self._scale
        return result

    def _spans(self, window: _Window, height: int, width: int) -> list[_Span]:
        axes = [(window.y1, window.y2, height), (window.x1, window.x2, width)]
        if not (self._context or self._square):
            return [_Span(slice(low, high + 1), self._crop, 0, 0) for low, high, _ in axes]
        # In float32, as the rounding depends on it.
        crop = np.float32(self._crop)
        growth = crop / np.float32(self._crop - 2 * self._context)
        halves = [np.float32((high - low + 1) / 2) for low, high, _ in axes]
        spans = []
        for (start, _, size), half in zip(axes, halves, strict=True):
            centre, reach = (
                np.float32(start) + half,
                (max(halves) if self._square else half) * growth,
            )
            low, high = _round(centre - reach), _round(centre + reach)
            zoom = crop / np.float32(max(1, high - low + 1))
            source = slice(max(low, 0), min(high + 1, size))
            lengths = (source.stop - source.start, source.start - low, high + 1 - source.stop)
            spans.append(_Span(source, *(_round(np.float32(length) * zoom) for length in lengths)))
        return spans


def _round(value: np.floating) -> int:
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def _read_windows(settings: Message) -> tuple[list[str], tuple[Array, Array]]:
    """The images' paths, and the background and foreground windows."""
    source = settings.source
    require_file(source)
    fields = (word for _, line in listed_lines(source) for word in words(line))
    paths: list[str] = []
    background: list[tuple[int, ...]] = []
    foreground: list[tuple[int, ...]] = []
    try:
        for mark in fields:
            index, path, _, _, _, window_count = islice(fields, 6)
            if mark != "#":
                raise ValueError(mark)
            for _ in range(int(window_count)):
                label, overlap, x1, y1, x2, y2 = islice(fields, 6)
                if not math.isfinite(float(overlap)):
                    raise ValueError(overlap)
                box = tuple(map(int, (x1, y1, x2, y2)))
                if np.float32(overlap) >= settings.fg_threshold:
                    foreground.append((int(index), int(label), *box))
                elif np.float32(overlap) < settings.bg_threshold:
                    background.append((int(index), 0, *box))
            paths.append(settings.root_folder + path)
    except ValueError:
        raise FormatError(
            f"{source}: entry {len(paths)} must hold '# index', a path, channels, height, width, a "
            "count, and that many lines of 'label overlap x1 y1 x2 y2'"
        ) from None
    if not (background and foreground):
        raise FormatError(
            f"{source}: windows are needed both above fg_threshold and below bg_threshold"
        )
    if any(window[1] < 1 for window in foreground):
        raise FormatError(f"{source}: a foreground window's label must be above 0")
    if any(not 0 <= window[0] < len(paths) for window in (*background, *foreground)):
        raise FormatError(f"{source}: number the images from 0")
    return paths, (np.array(background), np.array(foreground))
