"""Caffe's Net."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..blob import Blob, to_tensor
from ..devices import Device, exact_convolutions, usable_device
from ..errors import (
    CaffeError,
    ShapeError,
    UnsupportedError,
    UsageError,
    WeightsError,
    did_you_mean,
    quoted,
    warn,
)
from ..formats import StoredBlob, StoredWeights, write_weights
from ..formats.files import FilePath
from ..graph import DefinitionLike, Graph, GraphParam, Phase, resolve
from ..graph.backward import plan_backward
from ..graph.weights import WeightsLike, initial_tensor, stored_values, to_stored
from ..layers.sources import DataStandIn
from ..shapes import show
from . import debug_info
from .layer import NetLayer

Callback = Callable[[int], object]
LayerKey = str | int


class Net:
    """A net with Caffe's blobs and Caffe's backward pass, on torch tensors.

    Layers that `weights` does not cover start from their fillers, with a warning, or with
    `strict` an error. `input_shapes` replaces declared shapes, and turns a data layer's tops
    into inputs.
    """

    def __init__(
        self,
        prototxt: DefinitionLike,
        weights: WeightsLike | None = None,
        *,
        phase: Phase = "test",
        level: int = 0,
        stages: Iterable[str] | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        strict: bool = False,
        device: Device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.device, self.dtype = usable_device(device, dtype), dtype
        graph = resolve(
            prototxt, phase=phase, level=level, stages=stages, input_shapes=input_shapes
        )
        _refuse_data_sources(graph, input_shapes or {})
        graph.check()
        self._graph = graph
        self.name: str = graph.definition.message.name
        self.phase = "train" if graph.state.training else "test"
        self.debug_info: bool = graph.definition.message.debug_info
        self.inputs = [blob.name for blob in graph.inputs]
        self.outputs = [blob.name for blob in graph.outputs]
        self.blob_loss_weights = {blob.name: blob.loss_weight for blob in graph.blobs}
        self.top_names = {node.name: [top.name for top in node.tops] for node in graph.nodes}
        self.bottom_names = {node.name: [b.name for b in node.bottoms] for node in graph.nodes}
        self._loss_terms: list[Tensor] = []
        self._before_forward: list[Callback] = []
        self._after_forward: list[Callback] = []
        self._before_backward: list[Callback] = []
        self._after_backward: list[Callback] = []

        self._sharers: dict[GraphParam, list[Blob]] = {}  # the owner's blob first
        self._build(stored_values(graph, weights, strict))
        self.layer_dict = {layer.name: layer for layer in self.layers}
        self.params = {layer.name: layer.blobs for layer in self.layers if layer.blobs}
        self.learnable_params = [blobs[0] for blobs in self._sharers.values()]
        self._warn_of_lost_gradients()

    def _build(self, stored: dict[GraphParam, StoredBlob]) -> None:
        graph = self._graph
        blobs = {blob: Blob(0, dtype=self.dtype, device=self.device) for blob in graph.blobs}
        self.blobs = {blob.name: values for blob, values in blobs.items()}
        self.layers: list[NetLayer] = []
        for node, plan in plan_backward(graph).items():
            params = [
                self._param_blob(param, spec.shape, stored.pop(param, None))
                for param, spec in zip(node.params, node.param_specs, strict=True)
            ]
            bottoms, tops = [blobs[b] for b in node.bottoms], [blobs[top] for top in node.tops]
            self.layers.append(NetLayer(node, plan, graph.state.training, bottoms, tops, params))

    def _param_blob(
        self, param: GraphParam, shape: Sequence[int], stored: StoredBlob | None
    ) -> Blob:
        blob = Blob(shape, dtype=self.dtype, device=self.device)
        sharers = self._sharers.setdefault(param, [])
        if sharers:
            blob.share_data(sharers[0])
            blob.share_diff(sharers[0])
        else:
            blob._data.take(initial_tensor(param, stored, self.dtype, self.device))
            if stored is not None and stored.diff is not None:
                blob.diff = stored.diff.reshape(shape)
        sharers.append(blob)
        return blob

    def __repr__(self) -> str:
        return f"<Net {self.name!r}, {self.phase}: {len(self.layers)} layers on {self.device}>"

    # Running

    def forward(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        start: LayerKey | None = None,
        end: LayerKey | None = None,
        **named: Any,
    ) -> dict[str, Tensor]:
        """Set the given blobs, reshaping them to fit, and run from `start` to `end` inclusive.

        Return copies of the net's outputs, or of the tops of `end`.
        """
        first, last = self._position(start, 0), self._position(end, -1)
        self._check_order(first, last, "forward")
        for name, values in self._tensors(inputs, named).items():
            self.blobs[name].reshape(values.shape)
            self.blobs[name].data = values
        self._run_forward(first, last)
        names = self.outputs if end is None else [top.name for top in self._graph.nodes[last].tops]
        return {name: _copy(self.blobs[name], diff=False) for name in names}

    def backward(
        self,
        diffs: Mapping[str, Any] | None = None,
        /,
        *,
        start: LayerKey | None = None,
        end: LayerKey | None = None,
        **named: Any,
    ) -> dict[str, Tensor]:
        """Set the given blobs' diffs, and run from `start` down to `end` inclusive.

        Return copies of the diffs of the net's inputs, or of the bottoms of `end`.
        """
        first, last = self._position(start, -1), self._position(end, 0)
        self._check_order(last, first, "backward")
        for name, values in self._tensors(diffs, named).items():
            try:
                self.blobs[name].diff = values
            except ShapeError as error:
                raise ShapeError(f"the diff of {name!r}: {error}") from None
        self._run_backward(first, last)
        names = self.inputs if end is None else [b.name for b in self._graph.nodes[last].bottoms]
        return {name: _copy(self.blobs[name], diff=True) for name in names}

    def forward_backward(self) -> Tensor:
        """Run both passes over the whole net, and return the loss."""
        self._run_forward(0, len(self.layers) - 1)
        self._run_backward(len(self.layers) - 1, 0)
        return self.loss

    @property
    def loss(self) -> Tensor:
        """The weighted loss of the layers in the last forward."""
        return sum(self._loss_terms, torch.zeros((), dtype=self.dtype, device=self.device))

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. Forward does this too."""
        for layer in self.layers:
            self._call(layer, layer._reshape)

    def before_forward(self, callback: Callback) -> None:
        """Call `callback(index)` before each layer's forward. The next three are alike."""
        self._before_forward.append(callback)

    def after_forward(self, callback: Callback) -> None:
        self._after_forward.append(callback)

    def before_backward(self, callback: Callback) -> None:
        self._before_backward.append(callback)

    def after_backward(self, callback: Callback) -> None:
        self._after_backward.append(callback)

    @torch.no_grad()
    def _run_forward(self, first: int, last: int) -> None:
        self._loss_terms = []
        for index in range(first, last + 1):
            layer = self.layers[index]
            _notify(self._before_forward, index)
            self._loss_terms += self._call(layer, layer._forward)
            if self.debug_info:
                debug_info.log_forward(layer)
            _notify(self._after_forward, index)

    @torch.no_grad()
    def _run_backward(self, first: int, last: int) -> None:
        with exact_convolutions(self.device):
            for index in range(first, last - 1, -1):
                layer = self.layers[index]
                _notify(self._before_backward, index)
                if layer.needs_backward:
                    self._call(layer, layer._backward)
                    if self.debug_info:
                        debug_info.log_backward(layer)
                _notify(self._after_backward, index)
        if self.debug_info and (first, last) == (len(self.layers) - 1, 0):
            debug_info.log_norms(self.learnable_params)

    def _call(self, layer: NetLayer, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except CaffeError as error:
            place = f"{self._graph.definition.source}: {layer._node.label}"
            raise type(error)(f"{place}: {error}") from None

    # Parameters

    def update(self) -> None:
        """Subtract each parameter's diff from its data; once, for a shared one."""
        if self.debug_info:
            for layer in self.layers:
                debug_info.log_update(layer)
        for blob in self.learnable_params:
            blob.update()

    def clear_param_diffs(self) -> None:
        for blob in self.learnable_params:
            if blob._diff.allocated:
                blob.diff.zero_()

    def copy_from(self, source: "WeightsLike | Net", *, strict: bool = False) -> None:
        """Copy parameters by layer name, from a file or a net. An error changes nothing."""
        if isinstance(source, Net):
            source = source._stored(diff=False)
        for param, stored in stored_values(self._graph, source, strict).items():
            blob = self._sharers[param][0]
            blob.data = stored.data.reshape(blob.shape)
            if stored.diff is not None:
                blob.diff = stored.diff.reshape(blob.shape)

    def share_with(self, source: "Net") -> None:
        """From now on, use the source's parameter data in the layers of the same name."""
        if (source.device, source.dtype) != (self.device, self.dtype):
            raise UsageError("nets can share weights only on one device and with one dtype")
        offered = {(n.name, n._node.occurrence): n.blobs for n in source.layers if n.blobs}
        pairs: list[tuple[GraphParam, Blob]] = []
        for layer in self.layers:
            blobs = offered.get((layer.name, layer._node.occurrence))
            if blobs is None or not self.params.get(layer.name):
                continue
            ours, theirs = ([show(blob.shape) for blob in side] for side in (layer.blobs, blobs))
            if ours and ours != theirs:
                raise WeightsError(
                    f"{layer._node.label} has blobs {', '.join(ours)}, but in the source net "
                    f"{', '.join(theirs)}; rename it to keep it apart"
                )
            pairs += zip(layer._node.params, blobs, strict=False)
        for param, shared in pairs:
            for blob in self._sharers[param]:
                blob.share_data(shared)

    def save(self, path: FilePath, *, diff: bool = False, hdf5: bool | None = None) -> None:
        """Write the weights, and with `diff` their diffs. A name in .h5 or .hdf5 implies `hdf5`."""
        write_weights(path, self._stored(diff), as_hdf5=hdf5)

    def _stored(self, diff: bool) -> StoredWeights:
        owners = {param: blobs[0] for param, blobs in self._sharers.items()}
        read_diff = (lambda param: owners[param].diff) if diff else None
        return to_stored(self._graph, lambda param: owners[param].data, read_diff)

    # Look-up

    def has_blob(self, name: str) -> bool:
        return name in self.blobs

    def has_layer(self, name: str) -> bool:
        return name in self.layer_dict

    def blob_by_name(self, name: str) -> Blob:
        if name not in self.blobs:
            raise self._unknown("blob", name, self.blobs)
        return self.blobs[name]

    def layer_by_name(self, name: str) -> NetLayer:
        if name not in self.layer_dict:
            raise self._unknown("layer", name, self.layer_dict)
        return self.layer_dict[name]

    def _unknown(self, noun: str, name: str, known: Iterable[str]) -> UsageError:
        hint = did_you_mean(str(name), known)
        return UsageError(f"{self._graph.definition.source}: there is no {noun} {name!r}{hint}")

    def _position(self, key: LayerKey | None, default: int) -> int:
        if isinstance(key, str):
            self.layer_by_name(key)
            return [layer.name for layer in self.layers].index(key)
        index = default if key is None else key
        if not -len(self.layers) <= index < len(self.layers):
            raise UsageError(f"there is no layer {index} among {len(self.layers)}")
        return index % len(self.layers)

    def _check_order(self, earlier: int, later: int, direction: str) -> None:
        if earlier > later:
            names = quoted(self.layers[index].name for index in (later, earlier))
            raise UsageError(f"start and end are swapped for {direction}: the order is {names}")

    def _tensors(self, given: Mapping[str, Any] | None, named: dict[str, Any]) -> dict[str, Tensor]:
        if given is not None and not isinstance(given, Mapping):
            raise UsageError(f"give blobs by name; the inputs are {quoted(self.inputs)}")
        values = {**(given or {}), **named}
        for name in values:
            self.blob_by_name(name)
        return {
            name: value if isinstance(value, Tensor) else to_tensor(np.asarray(value), self.dtype)
            for name, value in values.items()
        }

    def _warn_of_lost_gradients(self) -> None:
        """Flatten makes its bottom share the top's diff, which undoes any earlier sharing."""
        sharing = set()
        for layer in self.layers:
            node = layer._node
            flattens = node.layer.shares_diff == "from backward"
            if flattens and layer.needs_backward and node.bottoms[0] in sharing:
                warn(
                    f"{self._graph.definition.source}: {node.label}: as in Caffe, no gradient "
                    f"gets past the layer that makes {node.bottoms[0].name!r}; write this layer "
                    "as a Reshape to keep it"
                )
            if node.layer.shares_diff == "from reshape":
                sharing.add(node.tops[0])


def _refuse_data_sources(graph: Graph, input_shapes: Mapping[str, Sequence[int]]) -> None:
    for node in graph.nodes:
        missing = [top for top in node.tops if top.name not in input_shapes]
        if isinstance(node.layer, DataStandIn) and missing:
            graph.inputs = [blob for blob in graph.inputs if blob not in missing]
            node.problems.append(
                UnsupportedError(
                    "data sources are not read; to feed its tops yourself, give their shapes as "
                    f"input_shapes={{{missing[0].name!r}: (N, C, H, W), ...}} to torchcaffe.Net"
                )
            )


def _notify(callbacks: list[Callback], index: int) -> None:
    for callback in callbacks:
        callback(index)


def _copy(blob: Blob, diff: bool) -> Tensor:
    memory = blob._diff if diff else blob._data
    return memory.read(blob.shape).clone(memory_format=torch.contiguous_format)
