"""What Classifier and Detector have in common."""

from collections.abc import Iterable, Sequence

import numpy as np

from torchcaffe.formats.blobs import Array
from torchcaffe.formats.files import FilePath

from ._net import TEST, Net
from ._transformer import Transformer


class PreprocessingNet(Net):
    """A net in the TEST phase, whose `transformer` prepares images for its first input."""

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath | None,
        mean: Array | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs:
            raise IndexError(f"{model_file}: the net has no input; use its deploy prototxt")
        name = self.inputs[0]
        self.transformer = Transformer({name: self._input_shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)

    @property
    def _input_shape(self) -> tuple[int, ...]:
        return tuple(self.blobs[self.inputs[0]].shape)

    def _score(self, images: Iterable[Array]) -> Array:
        """The first output for each image. Crops may overlap, so each is preprocessed as a copy."""
        name = self.inputs[0]
        items = np.array([self.transformer.preprocess(name, image.copy()) for image in images])
        return self.forward_all(None, **{name: items})[self.outputs[0]]
