"""Makes the module that computes some of an outline's blobs, and runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .. import layers
from ..core.arrays import Array
from ..core.collector import paused_collection
from ..core.devices import usable_device
from ..core.names import claim_name
from ..core.shapes import Shape, count, show
from ..errors import UsageError, WeightsError, quoted, warn
from ..formats import StoredLayer, StoredWeights
from ..formats.schema import Message
from ..graph import Graph
from ..graph.crop_offsets import describe_shift
from ..graph.reports import check_graph
from ..graph.weights import initial_tensor, match_weights, spelling, stored_values
from ..layers.stock import eltwise
from ..layers.stock.joining import Crop
from ..module.loading import assembled
from ..module.selection import Selection
from ..runtime import OptimizedModule
from .built_in_layers import Eltwise, MaxUnpool, opencv_class
from .custom_layers import CustomLayer, registered_class
from .custom_params import layer_params
from .opencv import mat_shape
from .outline import Outline

_KEPT_MODULES = 4  # each has its own copy of the weights


@dataclass
class _LayerMaker:
    """All by the layer's name."""

    custom: Mapping[str, CustomLayer]
    params: Mapping[str, Mapping[str, Any]]  # of those whose settings no schema has

    def __call__(self, message: Message) -> layers.Layer | None:
        if message.type == "Input":
            return None
        if message.name in self.custom:
            return self.custom[message.name]
        kind = opencv_class(message)
        return kind(self.params.get(message.name, message)) if kind else None


class Runner:
    """Keeps a module for each of the latest sets of outputs. One takes any input size."""

    def __init__(self, outline: Outline) -> None:
        self._outline, self._contents = outline, outline.contents
        self._modules: dict[object, OptimizedModule] = {}
        self._custom: dict[str, CustomLayer] = {}
        self._laps: tuple[Sequence[str], list[float]] = ((), [])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_modules": {}}

    def seconds(self) -> dict[str, float]:
        """What each layer took in the last run."""
        names, times = self._laps
        seconds = dict.fromkeys(names, 0.0)
        for name, (start, end) in zip(names, pairwise(times), strict=False):
            seconds[name] += end - start
        return seconds

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str], device: str) -> list[Array]:
        self._forget_changed()
        kinds = [(name, x.ndim, count(x.shape[2:]) == 1) for name, x in inputs.items()]
        key = (frozenset(outputs), device, frozenset(kinds))
        if key in self._modules:
            self._modules[key] = module = self._modules.pop(key)
            return self._time(module, inputs, outputs, device)
        with paused_collection():  # a first run also makes objects for each layer
            module = self._build({name: x.shape for name, x in inputs.items()}, outputs, device)
            if len(self._modules) == _KEPT_MODULES:
                del self._modules[next(iter(self._modules))]
            self._modules[key] = module
            return self._time(module, inputs, outputs, device)

    def _time(
        self,
        module: OptimizedModule,
        inputs: Mapping[str, Array],
        outputs: Sequence[str],
        device: str,
    ) -> list[Array]:
        tensors = [torch.from_numpy(inputs[name]) for name in module.input_names]
        if device != "cpu":
            tensors = [x.to(device) for x in tensors]
        laps = module.laps = [perf_counter()]
        with torch.inference_mode():
            results = module.forward(*tensors)
        results = results if isinstance(results, dict) else {outputs[0]: results}
        arrays = [_as_mat(results[name]) for name in outputs]
        if len(set(outputs)) < len(outputs):
            arrays = [array.copy() for array in arrays]
        laps[-1] = perf_counter()  # the last layer also waits for a GPU
        self._laps = module.step_names, laps
        return arrays

    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        """The whole net, for inputs of those shapes."""
        self._forget_changed()
        graph, _ = self._select(shapes, None).resolve()
        check_graph(graph, quiet=True)
        return graph

    def _forget_changed(self) -> None:
        while self._contents.changed:
            self._modules.clear()
            self._custom.pop(self._contents.changed.pop(), None)

    def _select(
        self, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str] | None
    ) -> Selection:
        outline, params = self._outline, {}
        messages = {message.name: message for message in outline.definition.message.layer}
        for layer in (layer for layer in self._contents.layers[1:] if layer.tops):
            cls = registered_class(layer.type)
            if cls and layer.name not in self._custom:
                instance = cls(layer_params(outline.written, layer.origin), layer.arrays())
                self._custom[layer.name] = CustomLayer(instance, len(layer.tops))
            elif layer.type == MaxUnpool.type and opencv_class(messages[layer.name]):
                params[layer.name] = layer_params(outline.written, layer.origin)
        maker = _LayerMaker(dict(self._custom), params)
        given = {
            x.origin for x in self._contents.layers if x.name in self._custom or x.name in params
        }
        unknown = [field for field in outline.definition.unknown if field.layer not in given]
        definition = replace(outline.definition, unknown=unknown)
        selection = Selection.of(definition, outputs, shapes, allow_python=outline.allow_python)
        for message in selection.definition.message.layer:
            if message.name in self._custom:
                message.ClearField("param")  # its blobs are the object's own
        return replace(selection, make_layer=maker)

    def _build(
        self, shapes: Mapping[str, Shape], outputs: Sequence[str], device: str
    ) -> OptimizedModule:
        selection = self._select(shapes, outputs)
        graph, keys = selection.resolve()
        if unset := [blob.name for blob in graph.inputs if blob.name not in shapes]:
            raise UsageError(f"{selection.source}: call setInput for {quoted(unset)} first")
        check_graph(graph)
        # A sum of whole maps stays Caffe's, which can be fused with the convolution before it.
        for node in (node for node in graph.nodes if isinstance(node.layer, Eltwise)):
            if all(count(shape[2:]) > 1 for shape in node.bottom_shapes):
                node.layer = eltwise.Eltwise(node.message)
        weights = self._weights(graph)
        self._warn_of_crops(graph)
        try:
            stored = stored_values(graph, weights, strict=True)
        except WeightsError as error:
            declared = self._outline.declared_shapes
            notes = [
                f"\nInput {name!r} is {show(shape)}; the file declares {show(declared[name])}."
                for name, shape in shapes.items()
                if declared.get(name, shape)[1:] != shape[1:]
            ]
            raise WeightsError(f"{error}{''.join(notes)}") from None
        like = torch.empty(0, dtype=torch.float32, device=usable_device(device, torch.float32))
        values = {
            p: initial_tensor(p, stored.get(p), like.dtype, like.device) for p in graph.params
        }
        return OptimizedModule(assembled(selection, graph, keys, values, like))

    def _warn_of_crops(self, graph: Graph) -> None:
        written, crops = self._outline.written, self._outline.shifted_crops
        ours = {node.origin for node in graph.nodes if isinstance(node.layer, Crop)}
        if shifted := {at: cut for at, cut in crops.items() if written.origins[at] in ours}:
            warn(f"{written.source}: {describe_shift(written.message, shifted)}")

    def _weights(self, graph: Graph) -> StoredWeights:
        outline = self._outline
        unused = outline.unused or StoredWeights([], source="the assigned blobs")
        by_name = {layer.name: layer for layer in self._contents.layers[1:]}
        # The owner of a shared parameter may lie off the way to the outputs.
        nodes = dict.fromkeys([*graph.nodes, *(param.owner for param in graph.params)])
        stored = [
            StoredLayer(spelling(unused)(node.name), by_name[node.name].blobs_for(node))
            for node in nodes
            if node.name in by_name and node.name not in self._custom and not node.is_input
        ]
        # Unused layers give a misnamed frozen one away. They must not meet OpenCV's new names.
        taken = {spelling(unused)(node.name) for node in nodes}
        strays = [replace(layer, name=claim_name(layer.name, taken)) for layer in unused.layers]
        weights = replace(unused, layers=[*stored, *strays])
        if bare := match_weights(graph, weights).uncovered:
            written = dict(zip(outline.written.origins, outline.written.message.layer, strict=True))
            names = quoted([written[by_name[name].origin].name for name in bare])
            lack = f"{unused.source} has no weights" if outline.unused else "no weights were given"
            spare = f" (its {quoted([x.name for x in strays[:5]])} went unused)" if strays else ""
            source = self._contents.source
            raise WeightsError(
                f"{source}: {lack} for {names}{spare}, so the result would be made up. "
                "Give a caffemodel with layers of those names, or assign getLayer(name).blobs. To "
                'fine-tune them, use torchcaffe.load with phase="train" or strict=False'
            )
        return weights


def _as_mat(tensor: Tensor) -> Array:
    array = tensor.cpu().numpy()
    return array.reshape(mat_shape(array.shape))
