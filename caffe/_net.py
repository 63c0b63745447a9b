"""pycaffe's Net."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike, fsdecode
from typing import Any

import numpy as np

import torchcaffe
from torchcaffe.core.arrays import Array
from torchcaffe.core.fixed import FixedAttributes, FixedList
from torchcaffe.core.numpy_blob import NumpyBlob
from torchcaffe.core.options import listed, with_original_crop
from torchcaffe.errors import did_you_mean, quoted, warn
from torchcaffe.formats.files import FilePath
from torchcaffe.layers.stock.user_layer import FixedBlobVec, UserLayer
from torchcaffe.net import NetLayer
from torchcaffe.net.net import Callback
from torchcaffe.net.python_layer import PythonNetLayer

from ._batches import Collector, item_count, split
from ._mode import TRAIN, check_mode, current_device, current_phase
from ._old_calls import OldCalls

FileName = FilePath | bytes


class Net(OldCalls, FixedAttributes):
    """`Net(file, phase, level=0, stages=None, weights=None)`, or `Net(file, weights, phase)`.

    `Net(file)` and `Net(file, weights)` follow `set_phase_test` and `set_phase_train`.
    `Net(net)` shows a `torchcaffe.Net`, such as a solver's, through this interface.
    """

    _fixed = (
        *("blobs", "params", "layers", "layer_dict", "inputs", "outputs"),
        *("top_names", "bottom_names", "blob_loss_weights"),
    )

    def __init__(
        self,
        network_file: FileName | torchcaffe.Net,
        phase: Any = None,
        level: int | None = None,
        stages: Iterable[str | bytes] | None = None,
        weights: FileName | None = None,
        *,
        fork_options: Iterable[str] = (),
    ) -> None:
        if isinstance(network_file, torchcaffe.Net):
            if (phase, level, stages, weights) != (None,) * 4 or fork_options:
                raise TypeError("a net that is already built takes no further arguments")
            self._attach(network_file)
            return
        if not isinstance(phase, int | np.integer):
            is_name = isinstance(phase, str) and phase.upper() in ("TRAIN", "TEST")
            is_file = isinstance(phase, str | bytes | PathLike | None) and not is_name
            if weights is not None or not is_file:
                raise TypeError(
                    "write Net(file, phase, weights=...) or Net(file, weights, phase), where the "
                    "phase is caffe.TRAIN or caffe.TEST"
                )
            weights, phase, level = phase, level, 0
        if phase is None:
            self._follows_process, phase = True, current_phase() or TRAIN
        with missing_file_as_runtime_error():
            self._attach(
                torchcaffe.Net(
                    fsdecode(network_file),
                    None if weights is None else fsdecode(weights),
                    phase=phase,
                    level=level or 0,
                    stages=map(fsdecode, listed(stages)),  # type: ignore[arg-type]
                    fork_options=with_original_crop(fork_options),
                    allow_python=True,
                    device=current_device(),
                )
            )

    def _attach(self, net: torchcaffe.Net) -> None:
        self._net = net
        self.inputs, self.outputs = list(net.inputs), list(net.outputs)
        self.layers = FixedList(map(_as_seen, net.layers))
        self._layer_names = [layer.name for layer in net.layers]

        # Blobs go by position here, because two "(automatic)" tops have one name.
        graph = net.graph
        self._blob_ids = {blob: index for index, blob in enumerate(graph.blobs)}
        made = {
            top: blob
            for layer in net.layers
            for top, blob in zip(layer.node.tops, layer.tops, strict=True)
        }
        self._blobs = FixedBlobVec(NumpyBlob(made[blob]) for blob in graph.blobs)
        self._blob_names = [blob.name for blob in graph.blobs]
        self._blob_loss_weights = FixedList(blob.loss_weight for blob in graph.blobs)
        self._inputs = [self._blob_ids[blob] for blob in graph.inputs]
        self._outputs = [self._blob_ids[blob] for blob in graph.outputs]

        self.blobs = OrderedDict(zip(self._blob_names, self._blobs, strict=True))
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
        self._run_forward(first, last)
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

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: Any) -> dict[str, Array]:
        """Run any number of items in batches. Return copies of the outputs, and of `blobs`."""
        if not inputs:
            raise torchcaffe.UsageError(f"give the arrays to run by name: {quoted(self.inputs)}")
        blobs = list(blobs or ())
        results = Collector([*self.outputs, *blobs], item_count(inputs), self._batch_size)
        for batch in self._batch(inputs):
            results.add(self.forward(blobs, None, None, **batch))
        return results.joined()

    def forward_backward_all(
        self, blobs: Iterable[str] | None = None, diffs: Iterable[str] | None = None, **arrays: Any
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Run both passes in batches, on arrays that are inputs, or diffs of outputs.

        Return copies of the outputs and `blobs`, and of the diffs of the inputs and `diffs`.
        """
        ends = [*self.inputs, *self.outputs]
        given = {name: values for name, values in arrays.items() if name in ends}
        if not given:
            raise torchcaffe.UsageError(f"give the arrays to run by name: {quoted(ends)}")
        if unused := [name for name in arrays if name not in given]:
            warn(f"{quoted(unused)}: not an input or an output of the net, and so ignored")
        blobs, diffs = list(blobs or ()), list(diffs or ())
        results = Collector([*self.outputs, *blobs], item_count(given), self._batch_size)
        gradients = Collector([*self.inputs, *diffs], item_count(given), self._batch_size)
        for batch in self._batch(given):
            inputs, seeds = (
                {name: batch[name] for name in names if name in batch}
                for names in (self.inputs, self.outputs)
            )
            outputs = self.forward(blobs, None, None, **inputs)
            gradients.add(self.backward(diffs, None, None, **seeds))
            results.add(outputs)
        return results.joined(), gradients.joined()

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        """Give the MemoryData layer whole batches. Later edits to the arrays count."""
        for name, array in (("data", data), ("labels", labels)):
            if not (isinstance(array, np.ndarray) and array.dtype == np.float32):
                raise RuntimeError(f"the {name} array must be float32")
        try:
            self._net.set_input_arrays(data, labels)
        except torchcaffe.CaffeError as error:
            raise RuntimeError(str(error)) from None

    _set_input_arrays = set_input_arrays

    def before_forward(self, callback: Callback) -> None:
        """Call `callback(index)` before each layer's forward. The next three are alike."""
        self._net.before_forward(callback)

    def after_forward(self, callback: Callback) -> None:
        self._net.after_forward(callback)

    def before_backward(self, callback: Callback) -> None:
        self._net.before_backward(callback)

    def after_backward(self, callback: Callback) -> None:
        self._net.after_backward(callback)

    def reshape(self) -> None:
        self._net.reshape()

    def clear_param_diffs(self) -> None:
        self._net.clear_param_diffs()

    def save(self, path: FileName) -> None:
        """Write a binary caffemodel, whatever the name."""
        self._net.save(fsdecode(path), hdf5=False)

    def copy_from(self, path: FileName) -> None:
        with missing_file_as_runtime_error():
            self._net.copy_from(fsdecode(path))

    def save_hdf5(self, path: FileName) -> None:
        self._net.save(fsdecode(path), hdf5=True)

    def load_hdf5(self, path: FileName) -> None:
        self.copy_from(path)  # which tells the format from the content

    def share_with(self, other: Net) -> None:
        """From now on, use the other net's parameter data in the layers of the same name."""
        if not isinstance(other, Net):
            raise TypeError(f"share_with takes a caffe.Net, not a {type(other).__name__}")
        self._net.share_with(other._net)

    @property
    def _batch_size(self) -> int:
        return self._blobs[0].shape[0]

    def _batch(self, blobs: Mapping[str, Any]) -> Iterator[dict[str, Array]]:
        return split(blobs, self._batch_size)

    def _top_ids(self, layer: int) -> list[int]:
        return [self._blob_ids[blob] for blob in self._net.layers[layer].node.tops]

    def _bottom_ids(self, layer: int) -> list[int]:
        return [self._blob_ids[blob] for blob in self._net.layers[layer].node.bottoms]

    def _forward(self, start: int, end: int) -> float:
        self._run_forward(start, end)
        return float(self._net.loss)

    def _run_forward(self, start: int, end: int) -> None:
        check_mode(self._net)
        with self._in_process_phase():
            self._net.forward_from_to(start, end)

    def _backward(self, start: int, end: int) -> None:
        with self._in_process_phase():
            self._net.backward_from_to(start, end)

    def _position(self, name: str | None, default: int) -> int:
        if name is None:
            return default
        if name not in self._layer_names:
            hint = did_you_mean(str(name), self._layer_names)
            raise ValueError(f"there is no layer {name!r}{hint}")
        return self._layer_names.index(name)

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


class _BuiltInLayer(UserLayer):
    _fixed = ("blobs", "type")

    def __init__(self, layer: NetLayer) -> None:
        vars(self).update(type=layer.type, blobs=FixedBlobVec(map(NumpyBlob, layer.blobs)))

    def setup(self, bottom: Any, top: Any) -> None:
        raise TypeError("only its net can set a layer up or reshape it; call the net's `reshape`")

    reshape = setup


def _as_seen(layer: NetLayer) -> UserLayer:
    """A Python layer is the user's own object. Any other has its `type` and its `blobs`."""
    if isinstance(layer, PythonNetLayer):
        return layer.instance
    return _BuiltInLayer(layer)


@contextmanager
def missing_file_as_runtime_error() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError) as error:
        raise RuntimeError(f"Could not open file {error.filename}: {error.strerror}") from error
