"""Caffe's Net."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..core.allocator import SizeWatch
from ..core.blob import Blob, to_tensor
from ..core.collector import paused_collection
from ..core.devices import Device, usable_device
from ..core.fixed import FixedAttributes, FixedDict, FixedList
from ..core.precision import PRECISIONS, Precision, chosen_precision, exact
from ..core.shapes import Shape, count
from ..data.feed import Feed, Reader
from ..data.flo_output import FLOOutput
from ..data.hdf5_layers import hdf5_inputs
from ..data.hdf5_output import HDF5Output
from ..data.memory_layer import MemoryData
from ..data.opening import open_layer
from ..errors import (
    CaffeError,
    ShapeError,
    UsageError,
    did_you_mean,
    quoted,
    warn,
)
from ..formats import StoredWeights, write_weights
from ..formats.files import FilePath, needed_by
from ..formats.schema import Message
from ..graph import DefinitionLike, Node, Phase, resolve
from ..graph.backward import plan_backward
from ..graph.dialects import settle
from ..graph.early_blobs import EarlyBlobs
from ..graph.reports import check_graph
from ..graph.weights import WeightsLike, stored_values
from ..layers import Layer
from ..layers.normalising import Tally
from ..layers.stock.python import PythonLayer, python_layer
from . import debug_info, param_diffs
from .layer import NetLayer
from .loss_scale import scaled_loss_weights
from .normalising import NormLayer, ScaleLayer, is_normaliser, is_scale_of
from .param_diffs import ParamDiffs, ReadyCallback
from .parameters import Parameters
from .passes import Backward, Forward
from .pickling import make_picklable
from .python_layer import PythonNetLayer

Callback = Callable[[int], object]
LayerKey = str | int

_NAMED_ERRORS = (CaffeError, FileNotFoundError)


class Net(FixedAttributes):
    """A net with Caffe's blobs and Caffe's backward pass, on torch tensors.

    Layers that `weights` does not cover start from their fillers, with a warning, or with
    `strict` an error. `input_shapes` replaces declared shapes, and turns a data layer's tops
    into inputs. With `share=(rank, count)`, data layers in TRAIN read every count-th record.
    With `precision` "bf16" or "fp16" the activations have that type, and "tf32" lets CUDA use
    TF32; `mixed_precision` means "bf16". `allow_python` lets Python layers be imported and run.

    `files` lists those that it has read its layers and weights from, which nothing that it does
    may overwrite. `loss_scale` multiplies the loss weights in backward. `on_diffs_ready`, if set,
    is called in backward with the positions in `learnable_params` whose diffs have become final.
    """

    _fixed = (
        *("blobs", "params", "learnable_params", "layers"),
        *("phase", "device", "dtype", "precision"),
    )

    @paused_collection()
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
        fork_options: Iterable[str] = (),
        allow_python: bool = False,
        share: tuple[int, int] = (0, 1),
        precision: Precision = "fp32",
        mixed_precision: bool = False,
        device: Device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.device, self.dtype = usable_device(device, dtype), dtype
        self.precision = chosen_precision(precision, mixed_precision)
        self.loss_scale: float | Tensor = 1.0
        self.on_diffs_ready: ReadyCallback | None = None
        adopt = not isinstance(weights, StoredWeights)
        self.files = [
            Path(f).resolve() for f in (prototxt, weights) if isinstance(f, str | PathLike)
        ]
        definition, weights = settle(prototxt, weights, fork_options)
        if not 0 <= share[0] < share[1]:
            raise UsageError(f"share must be a rank and the number of ranks, not {share}")
        reader = Reader(self.device, dtype, *share, [*self.files, *hdf5_inputs(definition.message)])

        def make_layer(spec: Message) -> Layer | None:
            if spec.type == "Python":
                return python_layer(spec, allow_python, input_shapes or ())
            with needed_by(f"layer {spec.name!r} of {definition.source}"):
                return open_layer(spec, reader, input_shapes or ())

        early_blobs = EarlyBlobs(dtype, self.device)
        graph = resolve(
            definition,
            phase=phase,
            level=level,
            stages=stages,
            input_shapes=input_shapes,
            make_layer=make_layer,
            early_blobs=early_blobs,
        )
        check_graph(graph)
        self.graph = graph
        self.name: str = graph.definition.message.name
        self.phase = "train" if graph.state.training else "test"
        self.debug_info: bool = graph.definition.message.debug_info
        self.inputs = [blob.name for blob in graph.inputs]
        self.outputs = [blob.name for blob in graph.outputs]
        self.blob_loss_weights = {blob.name: blob.loss_weight for blob in graph.blobs}
        self.top_names = {node.name: [top.name for top in node.tops] for node in graph.nodes}
        self.bottom_names = {node.name: [b.name for b in node.bottoms] for node in graph.nodes}
        self._loss_terms: list[Tensor] = []
        self._sizes, self._on_cpu = SizeWatch(), self.device.type == "cpu"
        self._most_input_values = self._pass_count = 0
        self._is_all_torch = not any(node.layer.is_opaque for node in graph.nodes)
        self._before_forward: list[Callback] = []
        self._after_forward: list[Callback] = []
        self._before_backward: list[Callback] = []
        self._after_backward: list[Callback] = []

        stored = stored_values(graph, weights, strict)
        del weights
        self._parameters = Parameters(graph, stored, dtype, self.device, adopt)
        self._build(early_blobs)
        self.layer_dict = FixedDict((layer.name, layer) for layer in self.layers)
        self.params = FixedDict((layer.name, layer.blobs) for layer in self.layers if layer.blobs)
        self.learnable_params = FixedList(blobs[0] for blobs in self._parameters.values())
        self.learnable_definitions = FixedList(self._parameters)  # their owners and multipliers
        self._owned_params: dict[Node, list[int]] = {}
        for index, param in enumerate(self._parameters):
            self._owned_params.setdefault(param.owner, []).append(index)
        if narrow := PRECISIONS[self.precision]:
            for layer in self.layers:
                layer.mix_precision(narrow)
        self._warn_of_lost_gradients()

    def _build(self, early_blobs: EarlyBlobs) -> None:
        graph = self.graph
        blobs = {
            blob: early_blobs.get(blob) or Blob(0, dtype=self.dtype, device=self.device)
            for blob in graph.blobs
        }
        self.blobs = FixedDict((blob.name, values) for blob, values in blobs.items())
        layers: list[NetLayer] = []
        for node, plan in plan_backward(graph).items():
            params = self._parameters.of_node[node]
            bottoms, tops = [blobs[b] for b in node.bottoms], [blobs[top] for top in node.tops]
            before = layers[-1] if layers else None
            layer = _kind_of(node, before)(node, plan, graph.state.training, bottoms, tops, params)
            if isinstance(layer, ScaleLayer) and isinstance(before, NormLayer):
                layer.join(before, len(layers))
            layers.append(layer)
        self.layers = FixedList(layers)

    def __getstate__(self) -> dict[str, Any]:
        for node in self.graph.nodes:
            if isinstance(node.layer, Feed):
                raise UsageError(
                    f"{self.graph.definition.source}: {node.label}: a net that reads files "
                    "cannot be pickled or copied; save its weights and build it anew, or turn "
                    "this layer's tops into inputs with input_shapes"
                )
        make_picklable(node.message for node in self.graph.nodes)
        return vars(self)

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
        first, last = 0, len(self.layers) - 1
        if start is not None or end is not None or not self.layers:
            first, last = self._position(start, 0), self._position(end, -1)
            self._check_order(first, last, "forward")
        given = self._tensors(inputs, named)
        for name, values in given.items():
            try:
                if values.shape != self.blobs[name].shape:
                    self.blobs[name].reshape(values.shape)
            except ShapeError as error:
                raise ShapeError(f"the data of {name!r}: {error}") from None
        self._watch_sizes(first, last)
        for name, values in given.items():
            self.blobs[name].data = values
        self._run_forward(first, last)
        names = self.outputs if end is None else [top.name for top in self.graph.nodes[last].tops]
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
        self.backward_from_to(first, last)
        names = self.inputs if end is None else [b.name for b in self.graph.nodes[last].bottoms]
        return {name: _copy(self.blobs[name], diff=True) for name in names}

    def forward_backward(self, *, fed: bool = False) -> Tensor:
        """Run both passes over the whole net, and return the loss. `fed` says that `feed` ran."""
        last = len(self.layers) - 1
        self._watch_sizes(0, last)
        self._run_forward(0, last, fed, backward_follows=self._is_left_alone())
        self.backward_from_to(last, 0)
        return self.loss

    def feed(self) -> None:
        """Run the data layers alone, into storage that stays put while their shapes do."""
        with torch.no_grad(), exact(self.device):
            for layer in self.layers:
                if layer.feeds:
                    self._call(layer, layer.feed)

    @property
    def is_capturable(self) -> bool:
        """Whether `forward_backward(fed=True)` launches the same kernels each time, and no more."""
        return self._is_left_alone() and not any(
            layer.shapes_depend_on_values
            or layer.carries_state
            or isinstance(layer, HDF5Output | FLOOutput)
            for layer in (node.layer for node in self.graph.nodes)
        )

    def replay_key(self) -> object:
        """Call it before each replay of captured passes, which fit only while it stays equal."""
        blobs = {*self.blobs.values(), *(blob for layer in self.layers for blob in layer.blobs)}
        places = {
            blob: (blob.shape, blob.data_memory.before_replay(), blob.diff_memory.before_replay())
            for blob in blobs
        }
        scale = self.loss_scale
        return self._pass_count, scale.data_ptr() if isinstance(scale, Tensor) else scale, places

    def _is_watched(self) -> bool:
        """Whether anyone looks at the blobs between two layers."""
        forward = self._before_forward or self._after_forward
        return bool(self.debug_info or forward or self._before_backward or self._after_backward)

    def _is_left_alone(self) -> bool:
        """Whether no code but ours runs during a pass."""
        return self._is_all_torch and not self._is_watched()

    @property
    def loss(self) -> Tensor:
        """The weighted loss of the layers in the last forward."""
        if not self._loss_terms:
            return torch.zeros((), dtype=self.dtype, device=self.device)
        return sum(self._loss_terms[1:], self._loss_terms[0] + 0)

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. Forward does this too."""
        for layer in self.layers:
            self._call(layer, layer.reshape)

    def set_input_arrays(self, data: Any, labels: Any, layer: str | None = None) -> None:
        """Give a MemoryData layer, by default the first, whole batches in arrays or tensors."""
        candidates = self.layers if layer is None else [self.layer_by_name(layer)]
        for candidate in candidates:
            if isinstance(source := candidate.node.layer, MemoryData):
                return self._call(candidate, partial(source.set_arrays, data, labels))
        raise UsageError(f"{self.graph.definition.source}: there is no such MemoryData layer")

    def before_forward(self, callback: Callback) -> None:
        """Call `callback(index)` before each layer's forward. The next three are alike."""
        self._before_forward.append(callback)

    def after_forward(self, callback: Callback) -> None:
        """Calls `callback` with each layer's index, after its forward."""
        self._after_forward.append(callback)

    def before_backward(self, callback: Callback) -> None:
        """Calls `callback` with each layer's index, before its backward."""
        self._before_backward.append(callback)

    def after_backward(self, callback: Callback) -> None:
        """Calls `callback` with each layer's index, after its backward."""
        self._after_backward.append(callback)

    def forward_from_to(self, first: int, last: int) -> None:
        """Run the layers at those positions, inclusive, on the blobs as they are."""
        self._check_range(first, last)
        self._watch_sizes(first, last)
        self._run_forward(first, last)

    def _run_forward(
        self, first: int, last: int, fed: bool = False, backward_follows: bool = False
    ) -> None:
        self._loss_terms.clear()
        self._pass_count += 1
        run = Forward(last, not self._is_watched(), Tally(), fed, backward_follows)
        with torch.set_grad_enabled(False), exact(self.device, self.precision == "tf32"):
            try:
                for index in range(first, last + 1):
                    layer = self.layers[index]
                    for callback in self._before_forward:
                        callback(index)
                    try:
                        self._loss_terms += layer.forward(run)
                    except _NAMED_ERRORS as error:
                        self._blame(layer, error)
                    if self.debug_info:
                        debug_info.log_forward(layer)
                    for callback in self._after_forward:
                        callback(index)
            finally:
                run.tally.flush()

    @torch.no_grad()
    def backward_from_to(self, first: int, last: int) -> None:
        """The same, from the later position down to the earlier."""
        self._check_range(last, first)
        self._pass_count += 1
        batched = not self._on_cpu and self._is_left_alone()
        diffs, scale = (
            ParamDiffs(self.learnable_params, batched, self.on_diffs_ready),
            self.loss_scale,
        )
        is_one = not isinstance(scale, Tensor) and scale == 1
        run = Backward(last, not self._is_watched(), diffs, None if is_one else scale)
        scaled = scaled_loss_weights(self.layers, run.loss_scale)
        with exact(self.device, self.precision == "tf32"), scaled:
            try:
                for index in range(first, last - 1, -1):
                    self._step_backward(index, run)
            finally:
                diffs.store()
            diffs.finish()
        if self.debug_info and (first, last) == (len(self.layers) - 1, 0):
            debug_info.log_norms(self.learnable_params)

    def _step_backward(self, index: int, run: Backward) -> None:
        layer = self.layers[index]
        for callback in self._before_backward:
            callback(index)
        if layer.needs_backward:
            try:
                layer.backward(run)
            except _NAMED_ERRORS as error:
                self._blame(layer, error)
            if self.debug_info:
                debug_info.log_backward(layer)
        for callback in self._after_backward:
            callback(index)
        if layer.blobs:
            run.param_diffs.pass_owner(self._owned_params.get(layer.node, ()))

    def _watch_sizes(self, first: int, last: int) -> None:
        """When the inputs grow, refuse a top past the limit before earlier ones use up memory.

        The allocator, too, is told of their shapes.
        """
        given = [self.blobs[name].shape for name in self.inputs]
        if self._on_cpu:
            self._sizes.note(given)
        values = sum(map(count, given))
        may_reshape_later = self._before_forward or self._after_forward
        if values > self._most_input_values and not may_reshape_later:
            shapes: dict[Blob, Shape] = {}
            for layer in self.layers[first : last + 1]:
                if not self._call(layer, partial(layer.foresee, shapes)):
                    break
            self._most_input_values = values

    def _call(self, layer: NetLayer, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except _NAMED_ERRORS as error:
            self._blame(layer, error)

    def _blame(self, layer: NetLayer, error: Exception) -> NoReturn:
        source = self.graph.definition.source
        if isinstance(error, CaffeError):
            raise type(error)(f"{source}: {layer.node.label}: {error}") from None
        with needed_by(f"layer {layer.name!r} of {source}"):
            raise error

    # Parameters

    def update(self) -> None:
        """Subtract each parameter's diff from its data; once, for a shared one."""
        if self.debug_info:
            for layer in self.layers:
                debug_info.log_update(layer)
        for blob in self.learnable_params:
            blob.update()

    def clear_param_diffs(self, *, lazy: bool = False) -> None:
        """Zero the parameters' diffs.

        With `lazy`, the next backward overwrites them instead. A blob that is asked before that
        has zeros, but a view that was taken earlier still has the old values.
        """
        if lazy and self._is_left_alone():
            for blob in self.learnable_params:
                blob.diff_memory.clear_lazily()
        else:
            param_diffs.zero(self.learnable_params)

    def copy_from(self, source: "WeightsLike | Net", *, strict: bool = False) -> None:
        """Copy parameters by layer name, from a file or a net. An error changes nothing."""
        if isinstance(source, Net):
            source = source.stored_weights()
        self._parameters.assign(stored_values(self.graph, source, strict))
        if isinstance(source, str | PathLike) and Path(source).resolve() not in self.files:
            self.files.append(Path(source).resolve())

    def share_with(self, source: "Net") -> None:
        """From now on, use the source's parameter data in the layers of the same name."""
        if (source.device, source.dtype) != (self.device, self.dtype):
            raise UsageError("nets can share weights only on one device and with one dtype")
        self._parameters.share(source.layers)

    def save(self, path: FilePath, *, diff: bool = False, hdf5: bool | None = None) -> None:
        """Write the weights, and with `diff` their diffs. A name in .h5 or .hdf5 implies `hdf5`."""
        write_weights(path, self.stored_weights(diff), as_hdf5=hdf5)

    def stored_weights(self, diff: bool = False) -> StoredWeights:
        """What `save` writes. Its arrays may view the net's own."""
        return self._parameters.stored(diff)

    # Look-up

    def has_blob(self, name: str) -> bool:
        """Whether a blob has this name."""
        return name in self.blobs

    def has_layer(self, name: str) -> bool:
        """Whether a layer has this name."""
        return name in self.layer_dict

    def blob_by_name(self, name: str) -> Blob:
        """The blob of this name. An unknown name raises."""
        if name not in self.blobs:
            raise self._unknown("blob", name, self.blobs)
        return self.blobs[name]

    def layer_by_name(self, name: str) -> NetLayer:
        """The layer of this name. An unknown name raises."""
        if name not in self.layer_dict:
            raise self._unknown("layer", name, self.layer_dict)
        return self.layer_dict[name]

    def _unknown(self, noun: str, name: str, known: Iterable[str]) -> UsageError:
        hint = did_you_mean(str(name), known)
        return UsageError(f"{self.graph.definition.source}: there is no {noun} {name!r}{hint}")

    def _position(self, key: LayerKey | None, default: int) -> int:
        if isinstance(key, str):
            self.layer_by_name(key)
            return [layer.name for layer in self.layers].index(key)
        index = default if key is None else key
        if not -len(self.layers) <= index < len(self.layers):
            raise UsageError(f"there is no layer {index} among {len(self.layers)}")
        return index % len(self.layers)

    def _check_range(self, lowest: int, highest: int) -> None:
        if lowest < 0 or highest >= len(self.layers):
            raise UsageError(
                f"layers {lowest} to {highest} were asked for, of 0 to {len(self.layers) - 1}"
            )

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
            node = layer.node
            flattens = node.layer.shares_diff == "from backward"
            if flattens and layer.needs_backward and node.bottoms[0] in sharing:
                warn(
                    f"{self.graph.definition.source}: {node.label}: as in Caffe, no gradient "
                    f"gets past the layer that makes {node.bottoms[0].name!r}; write this layer "
                    "as a Reshape to keep it"
                )
            if node.layer.shares_diff == "from reshape":
                sharing.add(node.tops[0])


def _kind_of(node: Node, before: NetLayer | None) -> type[NetLayer]:
    if isinstance(node.layer, PythonLayer):
        return PythonNetLayer
    if is_normaliser(node):
        return NormLayer
    return ScaleLayer if before and is_scale_of(node, before.node) else NetLayer


def _copy(blob: Blob, diff: bool) -> Tensor:
    memory = blob.diff_memory if diff else blob.data_memory
    return memory.read(blob.shape).clone(memory_format=torch.contiguous_format)
