"""Classification of whole images."""

from collections.abc import Iterable, Sequence

import numpy as np

from torchcaffe.core.arrays import Array

from . import io
from ._images import Sizes, crop_at, margins
from ._net import FileName
from ._preprocessing_net import PreprocessingNet

__all__ = ["Classifier"]


class Classifier(PreprocessingNet):
    """Resizes images to `image_dims`, crops them to the net's input, and classifies them.

    `image_dims` defaults to the input's size. The other options are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: FileName,
        pretrained_file: FileName | None,
        image_dims: Sizes | None = None,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        *,
        gpu: bool | None = None,
        fork_options: Iterable[str] = (),
    ) -> None:
        steps = mean, input_scale, raw_scale, channel_swap
        super().__init__(model_file, pretrained_file, *steps, gpu, fork_options)
        self.crop_dims = np.array(self._input_shape[2:])
        self.image_dims = (
            self.crop_dims if image_dims is None or not len(image_dims) else image_dims
        )

    def predict(self, inputs: Sequence[Array] | Array, oversample: bool = True) -> Array:
        """The first output for each (H, W, C) image: of its centre, or averaged over ten crops."""
        if not len(inputs):
            raise IndexError("there are no images to classify")
        if np.ndim(inputs[0]) != 3:
            raise IndexError(
                f"predict takes a list of (H, W, C) images; the first has shape {inputs[0].shape}"
            )
        images = [io.resize_image(image, self.image_dims) for image in inputs]
        if oversample:
            scores = self._score(io.oversample(images, self.crop_dims))
            return scores.reshape(len(images), 10, -1).mean(axis=1)
        origin = [spare // 2 for spare in margins(self.image_dims, self.crop_dims)]
        return self._score(crop_at(image, origin, self.crop_dims) for image in images)
