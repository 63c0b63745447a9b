"""Caffe's data transformer: crop, mirror, and `(pixel - mean) * scale`."""

from collections.abc import Callable, Sequence

import numpy as np

from ..core.arrays import Array
from ..core.shapes import Shape, show
from ..errors import DefinitionError, ShapeError
from ..formats.arrays import read_mean
from ..formats.files import require_file
from ..formats.schema import Message


class Transformer:
    """Applies a `transform_param` to a batch at a time."""

    def __init__(self, settings: Message, training: bool) -> None:
        self.crop: int = settings.crop_size
        self.mirror: bool = settings.mirror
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

    def output_shape(self, source: Shape) -> Shape:
        """Check an image's shape, and return what it becomes."""
        if min(source[1:]) < self.crop:
            raise ShapeError(f"its shape {show(source)} is too small for crop_size {self.crop}")
        if self.mean_image is not None and self.mean_image.shape != source:
            raise ShapeError(
                f"it has shape {show(source)}, but the mean in {self.mean_file} has "
                f"{show(self.mean_image.shape)}; compute it for these images, or use mean_value"
            )
        self.check_channels(source[0])
        return (source[0], self.crop, self.crop) if self.crop else source

    def check_channels(self, channels: int) -> None:
        if len(self.mean_values) not in (0, 1, channels):
            raise ShapeError(f"it has {channels} channel(s); give one mean_value, or one for each")

    def __call__(
        self, images: Sequence[Array], name: Callable[[int], str], rng: np.random.Generator
    ) -> Array:
        """`name(index)` says where an image came from."""
        self._check(images, name)
        mean = self.mean_values if self.mean_image is None else self.mean_image
        if self.crop or self.mirror:
            windows = self._windows(np.array([image.shape[1:] for image in images]), rng)
            images = [image[window] for image, window in zip(images, windows, strict=True)]
            if self.mean_image is not None:  # read at the source pixel
                mean = np.stack([mean[window] for window in windows])
        batch = np.stack(images, dtype=np.float32)
        if mean.size:
            batch -= mean
        if self._scale != 1:
            batch *= self._scale
        return batch

    def _check(self, images: Sequence[Array], name: Callable[[int], str]) -> None:
        """A batch takes its shape from its first image."""
        outputs: dict[Shape, Shape] = {}
        for index, image in enumerate(images):
            if image.shape in outputs:
                continue
            try:
                outputs[image.shape] = self.output_shape(image.shape)
                if outputs[image.shape] != outputs[images[0].shape]:
                    raise ShapeError(
                        f"it has shape {show(image.shape)}, but its batch starts with "
                        f"{show(images[0].shape)}; make the images alike, or use batch_size 1"
                    )
            except ShapeError as error:
                raise ShapeError(f"{name(index)}: {error}") from None

    def _windows(self, sizes: Array, rng: np.random.Generator) -> list[tuple[slice, slice, slice]]:
        extents = np.full_like(sizes, self.crop) if self.crop else sizes
        slack = sizes - extents
        starts = rng.integers(slack + 1) if self._training else slack // 2
        # Caffe mirrors at random in TEST too.
        flips = rng.integers(1 + self.mirror, size=len(sizes))
        return [
            (slice(None), slice(top, top + height), _columns(left, width, flip))
            for (top, left), (height, width), flip in zip(starts, extents, flips, strict=True)
        ]


def _columns(left: int, width: int, flip: bool) -> slice:
    return (
        slice(left + width - 1, left - 1 if left else None, -1)
        if flip
        else slice(left, left + width)
    )
