"""Caffe's data transformer: crop, mirror, and `(pixel - mean) * scale`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..core.shapes import Shape, count, show
from ..errors import DefinitionError, ShapeError
from ..formats.arrays import read_mean
from ..formats.files import require_file
from ..formats.schema import Message
from .background import in_parallel
from .upload import Unfinished, Uploader

_LARGE = 2**14  # values in an image that is worth a worker's call
_COPIERS = 4  # threads; more take longer to start than they save


class Cuts(NamedTuple):
    """What was drawn for a batch: the part of each image that is taken, and whether mirrored."""

    starts: Array  # a top and a left for each image
    size: Shape
    flips: Array

    def window(self, index: int, mirror: bool = True) -> tuple[slice, slice, slice]:
        (top, left), (height, width) = self.starts[index].tolist(), self.size
        columns = slice(left, left + width)
        if mirror and self.flips[index]:
            columns = slice(left + width - 1, left - 1 if left else None, -1)
        return slice(None), slice(top, top + height), columns


class Transformer:
    """Applies a `transform_param` to a batch: `draw`, then `on_host` or `for_device`."""

    def __init__(self, settings: Message, training: bool) -> None:
        self.crop = _crop(settings)
        self.mirror: bool = settings.mirror
        self.mirrors_mean = True  # BVLC reads a mean image at the source pixel
        self._scale, self._training = np.float32(settings.scale), training
        if settings.force_color and settings.force_gray:
            raise DefinitionError("give force_color or force_gray, not both")
        self.color = True if settings.force_color else False if settings.force_gray else None
        self.mean_values = np.array(settings.mean_value, np.float32).reshape(-1, 1, 1)
        self.mean_file, self.mean_image = settings.mean_file, None
        if settings.HasField("mean_file"):
            if settings.mean_value:
                raise DefinitionError("give mean_file or mean_value, not both")
            require_file(self.mean_file)
            self.mean_image = read_mean(self.mean_file)
        mean = self.mean_values if self.mean_image is None else self.mean_image
        self._mean = np.array(mean if mean.size else [[[0]]], np.float32)
        self._means: dict[torch.device, Tensor] = {}

    def output_shape(self, source: Shape) -> Shape:
        """Check an image's shape, and return what it becomes."""
        if self.crop and (source[1] < self.crop[0] or source[2] < self.crop[1]):
            height, width = self.crop
            crop = f"crop_size {height}" if height == width else f"a crop of {show(self.crop)}"
            raise ShapeError(f"its shape {show(source)} is too small for {crop}")
        if self.mean_image is not None and self.mean_image.shape != source:
            raise ShapeError(
                f"it has shape {show(source)}, but the mean in {self.mean_file} has "
                f"{show(self.mean_image.shape)}; compute it for these images, or use mean_value"
            )
        self.check_channels(source[0])
        return (source[0], *self.crop) if self.crop else source

    def check_channels(self, channels: int) -> None:
        if len(self.mean_values) not in (0, 1, channels):
            raise ShapeError(
                f"it has {channels} channel(s); give one mean_value, or one for each, or "
                "force_color for encoded images"
            )

    def draw(
        self, images: Sequence[Array], name: Callable[[int], str], rng: np.random.Generator
    ) -> Cuts:
        """Check a batch, and draw for it. `name(index)` says where an image came from."""
        self._check(images, name)
        size, starts = self.crop or images[0].shape[1:], np.zeros((len(images), 2), np.int64)
        if self.crop:
            slack = np.array([image.shape[1:] for image in images]) - size
            starts = rng.integers(slack + 1) if self._training else slack // 2
        # Caffe mirrors at random in TEST too.
        return Cuts(starts, size, rng.integers(1 + self.mirror, size=len(images)))

    def _check(self, images: Sequence[Array], name: Callable[[int], str]) -> None:
        """A batch takes its shape from its first image."""
        outputs: dict[Shape, Shape] = {}
        for index, image in enumerate(images):
            if image.shape in outputs:
                continue
            try:
                outputs[image.shape] = self.output_shape(image.shape)
                if outputs[image.shape] != outputs[images[0].shape]:
                    cure = "set force_color" if len(image) != len(images[0]) else "use batch_size 1"
                    raise ShapeError(
                        f"it has shape {show(image.shape)}, but its batch starts with "
                        f"{show(images[0].shape)}; make the images alike, or {cure}"
                    )
            except ShapeError as error:
                raise ShapeError(f"{name(index)}: {error}") from None

    def on_host(self, images: Sequence[Array], cuts: Cuts, workers: int = 1) -> Array:
        """The batch, in float32."""
        batch = np.empty((len(images), len(images[0]), *cuts.size), np.float32)

        def fill(indices: range) -> None:
            part, mean = batch[indices.start : indices.stop], self._mean
            if self.crop or self.mirror:
                sources = [images[index][cuts.window(index)] for index in indices]
                if self.mean_image is not None:
                    mean = np.stack([mean[cuts.window(i, self.mirrors_mean)] for i in indices])
            else:
                sources = [images[index] for index in indices]
            np.stack(sources, out=part)
            if self.mean_values.size or self.mean_image is not None:
                part -= mean
            if self._scale != 1:
                part *= self._scale

        step = 1 if count(batch.shape[1:]) >= _LARGE else len(images)
        in_parallel(fill, [range(i, i + step) for i in range(0, len(images), step)], workers)
        return batch

    def for_device(
        self, images: Sequence[Array], cuts: Cuts, uploader: Uploader, workers: int = 1
    ) -> Unfinished:
        """The batch as stored, in bytes if it can be, and what makes `on_host`'s values of it."""
        if len({image.shape for image in images}) > 1:  # only their crops fit into one array
            images = [image[cuts.window(i, mirror=False)] for i, image in enumerate(images)]
            cuts = cuts._replace(starts=np.zeros_like(cuts.starts))
        pixels = _packed(images, uploader, workers)
        if not (self.crop or self.mirror):
            return Unfinished([pixels], self._finish)
        rows, columns = (cuts.starts[:, [axis]] + np.arange(cuts.size[axis]) for axis in (0, 1))
        mirrored = np.where(cuts.flips[:, None], columns[:, ::-1], columns)
        places = [rows, mirrored]
        if self.mean_image is not None:
            places.append(mirrored if self.mirrors_mean else columns)
        return Unfinished([pixels, *map(torch.from_numpy, places)], self._finish)

    def _finish(self, pixels: Tensor, *places: Tensor) -> Tensor:
        if pixels.device not in self._means:
            self._means[pixels.device] = torch.from_numpy(self._mean).to(pixels.device)
        mean = self._means[pixels.device]
        if places:
            rows, columns, *mean_columns = places
            if mean_columns:
                mean = _picked(mean.expand_as(pixels), rows, *mean_columns)
            pixels = _picked(pixels, rows, columns)
        batch = torch.sub(pixels, mean, out=mean.new_empty(pixels.shape))
        return batch if self._scale == 1 else batch.mul_(float(self._scale))


def _crop(settings: Message) -> Shape:
    """A height and a width, or nothing. crop_h and crop_w are the SSD fork's."""
    if settings.crop_size:
        return (settings.crop_size, settings.crop_size)
    if bool(settings.crop_h) != bool(settings.crop_w):
        raise DefinitionError("give both crop_h and crop_w, or neither")
    return (settings.crop_h, settings.crop_w) if settings.crop_h else ()


def _packed(images: Sequence[Array], uploader: Uploader, workers: int) -> Tensor:
    """In the images' own layout, so that each is one plain copy."""
    channels, height, width = images[0].shape
    dtype = torch.uint8 if all(image.dtype == np.uint8 for image in images) else torch.float32
    if images[0].strides[0] < images[0].strides[2]:
        pixels = uploader.buffer((len(images), height, width, channels), dtype).permute(0, 3, 1, 2)
    else:
        pixels = uploader.buffer((len(images), channels, height, width), dtype)
    pairs = list(zip(pixels.numpy(), images, strict=True))
    in_parallel(
        lambda pair: np.copyto(*pair),
        pairs,
        min(workers, _COPIERS) if images[0].size >= _LARGE else 1,
    )
    return pixels


def _picked(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each image's own rows and columns. Indexing would make an index for each value."""
    images = images.gather(2, rows[:, None, :, None].expand(-1, images.size(1), -1, images.size(3)))
    return images.gather(3, columns[:, None, None].expand(-1, images.size(1), images.size(2), -1))
