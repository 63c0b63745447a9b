"""pycaffe's Net."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import torchcaffe
from torchcaffe.formats.blobs import Array
from torchcaffe.formats.files import FilePath
from torchcaffe.net import NetLayer

from ._blob import Blob

TRAIN = 0
TEST = 1


class Layer:
    """A layer of a net: its `type`, and its parameters as `blobs`."""

    def __init__(self, layer: NetLayer) -> None:
        self.type = layer.type
        self.blobs = [Blob(blob) for blob in layer.blobs]


class Net:
    """`Net(file, phase, level=0, stages=None, weights=None)`, or `Net(file, weights, phase)`."""

    def __init__(
        self,
        network_file: FilePath,
        phase: Any,
        level: int = 0,
        stages: Iterable[str] | None = None,
        weights: FilePath | None = None,
    ) -> None:
        if not isinstance(phase, int | np.integer):
            weights, phase, level = phase, level, 0
        with _missing_file_as_runtime_error():
            net = torchcaffe.Net(network_file, weights, phase=phase, level=level, stages=stages)
        self._net = net
        self.inputs, self.outputs = list(net.inputs), list(net.outputs)
        self.layers = [Layer(layer) for layer in net.layers]
        self._layer_names = [layer.name for layer in net.layers]
        self._blob_names = list(net.blobs)
        self.blobs = OrderedDict((name, Blob(blob)) for name, blob in net.blobs.items())
        self.blob_loss_weights = OrderedDict(net.blob_loss_weights)
        self.top_names = OrderedDict(net.top_names)
        self.bottom_names = OrderedDict(net.bottom_names)
        named = list(zip(self._layer_names, self.layers, strict=True))
        self.layer_dict = OrderedDict(named)
        self.params = OrderedDict((name, layer.blobs) for name, layer in named if layer.blobs)

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: Any,
    ) -> dict[str, Array]:
        """Run from layer `start` to layer `end`, after setting the inputs if any are given.

        Return live views of the outputs, or of the tops of `end`, and of `blobs`.
        """
        first, last = self._position(start, 0), self._position(end, len(self.layers) - 1)
        self._assign("data", inputs, self.inputs)
        self._forward(first, last)
        names = self.outputs if end is None else self.top_names[end]
        return {name: self.blobs[name].data for name in (*names, *(blobs or ()))}

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: Any,
    ) -> dict[str, Array]:
        """Run from layer `start` down to layer `end`, after setting any output diffs given.

        Return live views of the diffs of the inputs, or of the bottoms of `end`, and of `diffs`.
        """
        first, last = self._position(start, len(self.layers) - 1), self._position(end, 0)
        self._assign("diff", outputs, self.outputs)
        self._backward(first, last)
        names = self.inputs if end is None else self.bottom_names[end]
        return {name: self.blobs[name].diff for name in (*names, *(diffs or ()))}

    def reshape(self) -> None:
        self._net.reshape()

    def clear_param_diffs(self) -> None:
        self._net.clear_param_diffs()

    def save(self, path: FilePath) -> None:
        """Write a binary caffemodel, whatever the name."""
        self._net.save(path, hdf5=False)

    def copy_from(self, path: FilePath) -> None:
        with _missing_file_as_runtime_error():
            self._net.copy_from(path)

    def _forward(self, start: int, end: int) -> float:
        self._net._run_forward(start, end)
        return float(self._net.loss)

    def _backward(self, start: int, end: int) -> None:
        self._net._run_backward(start, end)

    def _position(self, name: str | None, default: int) -> int:
        return default if name is None else self._layer_names.index(name)

    def _assign(self, field: str, given: Mapping[str, Any], expected: list[str]) -> None:
        """Only axis 0 is checked. The rest broadcasts, and nothing is reshaped."""
        if given and sorted(given) != sorted(expected):
            raise torchcaffe.UsageError(
                f"the {field} arguments {sorted(given)} do not match the net's {expected}"
            )
        for name, values in given.items():
            target = getattr(self.blobs[name], field)
            if np.shape(values)[:1] != target.shape[:1]:
                raise torchcaffe.ShapeError(
                    f"{name!r} is not batch sized: it has shape {np.shape(values)}, and the blob "
                    f"{target.shape}; reshape the blob first"
                )
            target[...] = values


@contextmanager
def _missing_file_as_runtime_error() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise RuntimeError(f"Could not open file {error.filename}") from error
