"""Makes the module that computes some of an outline's blobs, and runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .. import layers
from ..errors import UsageError, WeightsError, quoted, warn
from ..formats import StoredLayer, StoredWeights
from ..formats.blobs import Array
from ..formats.schema import Message
from ..graph import Graph
from ..graph.weights import spelling
from ..inference import OptimizedModule, rewritten
from ..layers.forks.ssd.opencv import OpenCVDetectionOutput, OpenCVPriorBox
from ..layers.registry import is_users_type
from ..module.model import build_module
from ..module.selection import Selection
from ..shapes import Shape, show
from .custom_layers import CustomLayer, registered_class
from .custom_params import layer_params
from .opencv import mat_shape
from .outline import Outline

_OPENCV_LAYERS = {"DetectionOutput": OpenCVDetectionOutput, "PriorBox": OpenCVPriorBox}
_KEPT_MODULES = 4  # each has its own copy of the weights


class Runner:
    """Keeps a module for each of the latest sets of outputs. One takes any input size."""

    def __init__(self, outline: Outline) -> None:
        self.seconds: dict[str, float] = {}  # by layer, in the last run
        self._outline = outline
        self._modules: dict[object, Any] = {}
        self._custom: dict[str, CustomLayer] = {}
        self._clock = 0.0

    def forget(self, layer_name: str) -> None:
        """That layer's blobs have changed."""
        self._modules.clear()
        self._custom.pop(layer_name, None)

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str], device: str) -> list[Array]:
        key = (frozenset(outputs), device, *((name, x.ndim) for name, x in inputs.items()))
        module = self._modules.pop(key, None)
        if module is None:
            module = self._build({name: x.shape for name, x in inputs.items()}, outputs, device)
        self._modules = dict([*self._modules.items(), (key, module)][-_KEPT_MODULES:])

        self.seconds, self._clock = {}, perf_counter()
        with torch.inference_mode():
            results = module(*[torch.from_numpy(inputs[n]).to(device) for n in module.input_names])
            results = results if isinstance(results, dict) else {outputs[0]: results}
            arrays = [_as_mat(results[name]) for name in outputs]
        if self.seconds:  # the last layer also waits for a GPU
            self._lap(next(reversed(self.seconds)))
        return arrays

    def _select(self, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> Selection:
        outline = self._outline
        for layer in outline.layers[1:]:
            cls = layer._tops and registered_class(layer.type)
            if cls and layer.name not in self._custom:
                instance = cls(layer_params(outline.written, layer._origin), layer.blobs)
                self._custom[layer.name] = CustomLayer(instance, len(layer._tops))
        custom = {layer._origin for layer in outline.layers if layer.name in self._custom}
        unknown = [field for field in outline.definition.unknown if field.layer not in custom]
        definition = replace(outline.definition, unknown=unknown)
        selection = Selection.of(definition, outputs, shapes, allow_python=outline.allow_python)
        for message in selection.definition.message.layer:
            if message.name in self._custom:
                message.ClearField("param")  # its blobs are the object's own
        return replace(selection, make_layer=partial(_make_layer, dict(self._custom)))

    def _build(self, shapes: Mapping[str, Shape], outputs: Sequence[str], device: str) -> Any:
        selection = self._select(shapes, outputs)
        graph, _ = selection.resolve()
        if unset := [blob.name for blob in graph.inputs if blob.name not in shapes]:
            raise UsageError(f"{selection.source}: call setInput for {quoted(unset)} first")
        graph.check(quiet=True)
        try:
            module = build_module(selection, self._weights(graph), device=device)
        except WeightsError as error:
            declared = self._outline.declared_shapes
            notes = [
                f"\nInput {name!r} is {show(shape)}; the file declares {show(declared[name])}."
                for name, shape in shapes.items()
                if declared.get(name, shape)[1:] != shape[1:]
            ]
            raise WeightsError(f"{error}{''.join(notes)}") from None
        fast = OptimizedModule(module, rewritten(module))  # custom layers must not be copied
        fast._after_step = self._lap
        return fast

    def _weights(self, graph: Graph) -> StoredWeights | None:
        weights = self._outline.weights or StoredWeights([], source="the assigned blobs")
        by_name = {layer.name: layer for layer in self._outline.layers[1:]}
        # The owner of a shared parameter may lie off the way to the outputs.
        nodes = dict.fromkeys([*graph.nodes, *(param.owner for param in graph.params)])
        stored = [
            StoredLayer(spelling(weights)(node.name), by_name[node.name]._blobs_for(node))
            for node in nodes
            if node.name in by_name and node.name not in self._custom and not node.is_input
        ]
        if any(layer.blobs for layer in stored):
            return replace(weights, layers=stored)
        if bare := [node.name for node in graph.nodes if any(not p.inline for p in node.params)]:
            warn(
                f"{self._outline.source}: layers such as {bare[0]!r} have no weights, so they "
                "start from their fillers"
            )
        return None

    def _lap(self, name: str) -> None:
        before, self._clock = self._clock, perf_counter()
        self.seconds[name] = self.seconds.get(name, 0) + self._clock - before


def _make_layer(custom: Mapping[str, CustomLayer], message: Message) -> layers.Layer | None:
    if message.name in custom and message.type != "Input":
        return custom[message.name]
    kind = _OPENCV_LAYERS.get(message.type)
    return kind(message) if kind and not is_users_type(message.type) else None


def _as_mat(tensor: Tensor) -> Array:
    copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copy.numpy().reshape(mat_shape(tensor.shape))
