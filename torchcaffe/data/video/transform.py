"""`transform_param` for a clip, whose frames share one crop and one mirror."""

from itertools import product

import numpy as np

from ...core.arrays import Array
from ...core.shapes import Shape, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ..images import resize_image
from ..transform import Transformer

TSN_FIELDS = ("fix_crop", "more_fix_crop", "multi_scale", "scale_ratios", "max_distort", "is_flow")

_RATIOS = (1, 0.875, 0.75, 0.66)
# Where fix_crop may start, in quarters of the rows and the columns that are to spare.
_CORNERS = ((0, 0), (0, 4), (4, 0), (4, 4), (2, 2))
_MORE = ((0, 2), (4, 2), (2, 0), (2, 4), (1, 1), (1, 3), (3, 1), (3, 3))


class ClipTransformer:
    """A clip is channels x height x width bytes, or has its frames on a second axis."""

    def __init__(self, settings: Message, training: bool) -> None:
        self._plain, self._training = Transformer(settings, training), training
        self.mean_file = self._plain.mean_file
        self.crop_size: int = settings.crop_size
        self.reaches_the_end = True  # C3D v1.0 never draws the last row and column
        self.x_channels = slice(0, None, 2)  # of a flow
        self._scale, self._is_flow = np.float32(settings.scale), settings.is_flow
        self._starts = _CORNERS + _MORE * settings.more_fix_crop if settings.fix_crop else ()
        self._multi_scale: bool = settings.multi_scale
        ratios = np.array(settings.scale_ratios or _RATIOS, np.float32)
        self._ratio_pairs = [
            (height, width)
            for (i, height), (j, width) in product(enumerate(ratios), repeat=2)
            if abs(i - j) <= settings.max_distort
        ]
        if self._multi_scale and not (self._ratio_pairs and ((ratios > 0) & (ratios <= 1)).all()):
            raise DefinitionError("scale_ratios must be above 0 and up to 1; max_distort 0 or more")

    def __call__(self, clip: Array, rng: np.random.Generator) -> Array:
        """The clip in float32, as the net takes it."""
        mean = self._mean_for(clip.shape)
        is_mirrored = self._plain.mirror and bool(rng.integers(2))
        if size := self.crop_size:
            window = self._draw_window(clip.shape, rng)
            clip = clip[(..., *window)]
            if clip.shape[-2:] != (size, size):
                clip = np.concatenate([resize_image(plane[None], size, size) for plane in clip])
            if self._plain.mean_image is not None:
                # With multi_scale the fork takes the mean's first corner, in either phase.
                mean = mean[..., :size, :size] if self._multi_scale else mean[(..., *window)]
        values = clip.astype(np.float32, order="C")
        if is_mirrored and self._is_flow:
            values[self.x_channels] = 255 - values[self.x_channels]
        values -= mean
        if self._scale != 1:
            values *= self._scale
        return values[..., ::-1] if is_mirrored else values

    def _mean_for(self, shape: Shape) -> Array:
        image, values = self._plain.mean_image, self._plain.mean_values.ravel()
        if image is not None:
            if image.shape not in (shape, (1, *shape)):
                raise ShapeError(
                    f"its clip has shape {show(shape)}, but the mean in {self.mean_file} has "
                    f"{show(image.shape)}; compute it for these clips, or use mean_value"
                )
            return image.reshape(shape)
        if values.size and shape[0] % values.size:
            raise ShapeError(f"{values.size} mean_values do not repeat to {shape[0]} channels")
        return np.resize(values, shape[0]).reshape(-1, *[1] * (len(shape) - 1))

    def _draw_window(self, shape: Shape, rng: np.random.Generator) -> tuple[slice, slice]:
        sizes, whole = np.array([self.crop_size] * 2), np.array(shape[-2:])
        if whole.min() < self.crop_size + (not self.reaches_the_end):
            raise ShapeError(
                f"its frames of {show(shape[-2:])} are too small for crop_size {self.crop_size}"
            )
        if self._training and self._multi_scale:
            ratios = self._ratio_pairs[rng.integers(len(self._ratio_pairs))]
            drawn = (np.array(ratios) * np.float32(whole.min())).astype(int).clip(1)
            sizes = np.where(abs(drawn - sizes) < 3, sizes, drawn)
        slack = whole - sizes
        if not self._training:
            starts = slack // 2
        elif self._starts:
            starts = slack // 4 * self._starts[rng.integers(len(self._starts))]
        else:
            starts = rng.integers(slack + self.reaches_the_end)
        return slice(starts[0], starts[0] + sizes[0]), slice(starts[1], starts[1] + sizes[1])
