"""What a Net offered before 2015: the process's phase and mode, and preprocessing."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

import torchcaffe
from torchcaffe.core.arrays import Array
from torchcaffe.core.numpy_blob import NumpyBlob

from . import _mode
from ._transformer import Transformer


class _Unchosen:
    """Stands for `training` while there is no phase, and stops the layers that ask."""

    def __bool__(self) -> NoReturn:
        raise torchcaffe.UsageError(
            "its result depends on the phase, and none is set; give caffe.TEST or caffe.TRAIN to "
            "Net, or call caffe.set_phase_test()"
        )


class OldCalls:
    _net: torchcaffe.Net
    inputs: list[str]
    blobs: OrderedDict[str, NumpyBlob]
    _follows_process = False

    set_mode_cpu = staticmethod(_mode.set_mode_cpu)
    set_mode_gpu = staticmethod(_mode.set_mode_gpu)
    set_device = staticmethod(_mode.set_device)

    def set_phase_test(self) -> None:
        """Set the process's phase, which this net follows from now on."""
        _mode.set_phase_test()
        self._follows_process = True

    def set_phase_train(self) -> None:
        _mode.set_phase_train()
        self._follows_process = True

    def _in_process_phase(self) -> AbstractContextManager[None]:
        return self._switched_phase() if self._follows_process else nullcontext()

    @contextmanager
    def _switched_phase(self) -> Iterator[None]:
        """Layers such as Dropout read the phase on each pass. Which layers exist is settled."""
        net, phase = self._net, _mode.current_phase()
        own = _mode.TRAIN if net.phase == "train" else _mode.TEST
        switched = net.layers if phase != own else []
        if python := [layer.name for layer in switched if layer.type == "Python"]:
            raise torchcaffe.UsageError(
                f"the Python layer {python[0]!r} was set up for {net.phase.upper()}; give the "
                "phase to Net, as caffe.TEST or caffe.TRAIN"
            )
        training: Any = _Unchosen() if phase is None else phase == _mode.TRAIN
        try:
            for layer in switched:
                layer.set_training(training)
            yield
        finally:
            for layer in switched:
                layer.set_training(own == _mode.TRAIN)

    # Cached rather than read-only, as today's scripts give nets attributes of these names.

    @cached_property
    def mean(self) -> dict[str, Array]:
        return self._preprocessing.mean

    @cached_property
    def raw_scale(self) -> dict[str, float]:
        return self._preprocessing.raw_scale

    @cached_property
    def input_scale(self) -> dict[str, float]:
        return self._preprocessing.input_scale

    @cached_property
    def channel_swap(self) -> dict[str, Sequence[int]]:
        return self._preprocessing.channel_swap

    def set_mean(self, input_: str, mean: Array, mode: str = "elementwise") -> None:
        """Subtract a (C, H, W) image, or with the mode "channel" its mean for each channel."""
        if not isinstance(mean, np.ndarray):
            raise TypeError(
                "set_mean takes an array, such as np.load(file). A script that gives it a file's "
                "name is older than set_raw_scale, and means that by set_input_scale"
            )
        if mode not in ("elementwise", "channel"):
            raise torchcaffe.UsageError(f"mode must be 'elementwise' or 'channel', not {mode!r}")
        self._fitted().set_mean(input_, mean.mean((1, 2)) if mode == "channel" else mean)

    def set_raw_scale(self, input_: str, scale: float) -> None:
        self._fitted().set_raw_scale(input_, scale)

    def set_input_scale(self, input_: str, scale: float) -> None:
        self._fitted().set_input_scale(input_, scale)

    def set_channel_swap(self, input_: str, order: Sequence[int]) -> None:
        self._fitted().set_channel_swap(input_, order)

    def preprocess(self, input_name: str, input_: Array) -> Array:
        """An (H, W, C) image as the (C, H, W) item that the input now takes."""
        return self._fitted().preprocess(input_name, input_)

    def deprocess(self, input_name: str, input_: Array) -> Array:
        return self._fitted().deprocess(input_name, input_)

    @cached_property
    def _preprocessing(self) -> Transformer:
        return Transformer({})

    def _fitted(self) -> Transformer:
        transformer = self._preprocessing
        transformer.inputs = {name: self.blobs[name].torch_blob.shape for name in self.inputs}
        for name in self.inputs:
            transformer.transpose.setdefault(name, (2, 0, 1))
        return transformer
