"""What Classifier and Detector have in common."""

from collections.abc import Iterable, Sequence
from os import fsdecode

import numpy as np

from torchcaffe.core.arrays import Array

from ._mode import TEST, set_mode_cpu, set_mode_gpu
from ._net import FileName, Net
from ._transformer import Transformer


class PreprocessingNet(Net):
    """A net in the TEST phase, whose `transformer` prepares images for its first input."""

    def __init__(
        self,
        model_file: FileName,
        pretrained_file: FileName | None,
        mean: Array | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
        gpu: bool | None,
        fork_options: Iterable[str],
    ) -> None:
        if gpu is not None:
            (set_mode_gpu if gpu else set_mode_cpu)()
        super().__init__(model_file, TEST, weights=pretrained_file, fork_options=fork_options)
        if not self.inputs:
            raise IndexError(
                f"{fsdecode(model_file)}: the net has no input; use its deploy prototxt"
            )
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
    def _preprocessing(self) -> Transformer:
        return self.transformer

    @property
    def _input_shape(self) -> tuple[int, ...]:
        return tuple(self.blobs[self.inputs[0]].shape)

    def _score(self, images: Iterable[Array]) -> Array:
        """The first output for each image. Crops may overlap, so each is preprocessed as a copy."""
        name = self.inputs[0]
        items = np.array([self.transformer.preprocess(name, image.copy()) for image in images])
        return self.forward_all(None, **{name: items})[self.outputs[0]]
