"""Preprocessing of a net's inputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from torchcaffe.core.arrays import Array
from torchcaffe.errors import UsageError, quoted

from ._images import resize_image


class Transformer:
    """Turns images into a net's inputs, and back. `inputs` maps their names to (N, C, H, W)."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: Array) -> Array:
        """Resize, transpose, swap channels, apply the raw scale, the mean and the input scale.

        As in Caffe, a float32 image that needs no resizing and no swap is changed in place.
        """
        size = self._shape(in_)[2:]
        values = data.astype(np.float32, copy=not data.flags.writeable)
        if values.shape[:2] != size:
            values = resize_image(values, size)
        if (axes := self.transpose.get(in_)) is not None:
            values = values.transpose(axes)
        if (channels := self.channel_swap.get(in_)) is not None:
            values = values[list(channels)]
        for apply, _, operand in self._arithmetic(in_):
            apply(values, operand, out=values)
        return values

    def deprocess(self, in_: str, data: Array) -> Array:
        """Undo `preprocess`, except for the resizing. `data` may be a batch of one."""
        shape = tuple(self._shape(in_)[1:])
        values = data.squeeze().copy()
        # Squeezing also takes the channel axis of a grey image, which these steps need.
        needs_axes = in_ in self.transpose or in_ in self.channel_swap
        if values.ndim < len(shape) and (needs_axes or np.ndim(self.mean.get(in_, 0)) == 3):
            values = values.reshape(data.shape[-3:] if data.ndim > 2 else (1, *data.shape))
        for _, undo, operand in reversed(self._arithmetic(in_)):
            undo(values, operand, out=values)
        if (channels := self.channel_swap.get(in_)) is not None:
            values = values[np.argsort(channels)]
        if (axes := self.transpose.get(in_)) is not None:
            values = values.transpose(np.argsort(axes))
        return values

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the axes: (2, 0, 1) turns (H, W, C) into (C, H, W)."""
        axes = len(self._shape(in_)) - 1
        if len(order) != axes:
            raise UsageError(f"an item of {in_!r} has {axes} axes, but the order is {order}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the channels, once they are the first axis: (2, 1, 0) turns RGB into BGR."""
        channels = self._shape(in_)[1]
        if len(order) != channels:
            raise UsageError(f"{in_!r} has {channels} channels, but the order is {order}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Multiply before subtracting the mean: by 255, for a model trained on 0..255."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array) -> None:
        """Subtract a value a channel, or an image, (H, W) or (C, H, W), which is resized to fit."""
        channels, *size = self._shape(in_)[1:]
        if mean.shape == (channels,):
            mean = mean.reshape(channels, 1, 1)
        elif not (mean.ndim == 2 or (mean.ndim == 3 and len(mean) in (1, channels))):
            raise ValueError(
                f"the mean of {in_!r} has shape {mean.shape}; it needs ({channels},), (H, W) or "
                f"({channels}, H, W)"
            )
        elif mean.shape[-2:] != tuple(size):
            image = mean.reshape(-1, *mean.shape[-2:]).transpose(1, 2, 0).astype(np.float64)
            mean = resize_image(image, size).transpose(2, 0, 1)
        self.mean[in_] = mean

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Multiply after subtracting the mean."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, name: str) -> Sequence[int]:
        if name not in self.inputs:
            raise UsageError(f"there is no input {name!r}; the inputs are {quoted(self.inputs)}")
        return self.inputs[name]

    def _arithmetic(self, name: str) -> list[tuple[np.ufunc, np.ufunc, Array | float]]:
        """The steps that are set, in order: an operation, its inverse, and the operand."""
        steps = [
            (np.multiply, np.divide, self.raw_scale.get(name)),
            (np.subtract, np.add, self.mean.get(name)),
            (np.multiply, np.divide, self.input_scale.get(name)),
        ]
        return [(apply, undo, operand) for apply, undo, operand in steps if operand is not None]
