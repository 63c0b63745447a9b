"""A Caffe net as OpenCV sees it: numbered layers with distinct names, none working in place."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..core.names import claim_name
from ..core.options import ORIGINAL_CROP, with_original_crop
from ..errors import UnsupportedError
from ..formats import Definition, StoredLayer, StoredWeights, schema
from ..formats.schema import Message
from ..graph import Graph, Node, resolve
from ..graph.crop_offsets import shifted_crops
from ..graph.dialects import settle
from ..graph.reports import problems_of
from ..graph.state import State
from ..graph.weights import match_weights, spelling, stored_values
from ..layers.registry import find_layer_type, find_variant
from ..layers.stock.python import refusal
from .contents import Contents, Entry
from .custom_layers import registered_class

_OPENCV_TYPES = {"Axpy": "Eltwise", "ConvolutionDepthwise": "Convolution"}


class Outline:
    """The `contents`, and a `definition` that uses their layers' names."""

    def __init__(
        self,
        definition: Definition,
        weights: StoredWeights | None,
        allow_python: bool,
        fork_options: Iterable[str],
    ) -> None:
        self.written = definition
        options = with_original_crop(fork_options)
        # The warning waits for a run, by when a script may have registered a Crop of its own.
        self.shifted_crops = shifted_crops(definition.message) if ORIGINAL_CROP in options else {}
        options = ["bvlc_crop" if option == ORIGINAL_CROP else option for option in options]
        definition, weights = settle(definition, weights, options)
        definition = _for_inference(definition)
        graph = resolve(definition, stored_shapes={})
        if not allow_python:
            _refuse_python(graph)
        _refuse_unsupported(graph)

        self.allow_python = allow_python
        self.declared_shapes = graph.input_shapes
        inputs = [blob.name for blob in graph.inputs]
        self._layers = [Entry("_input", "", inputs)]
        self.contents = Contents(definition.source, self._layers, inputs, dict(graph.input_shapes))
        self.written_names: dict[str, int] = {}  # the ids, by the prototxt's names
        self._blob_names = {blob.name for blob in graph.blobs}
        self._latest: dict[str, str] = {}  # each blob's name after the layers so far
        self._uses: Counter[str] = Counter()
        self._layer_names = {"_input"}

        originals = dict(zip(definition.origins, definition.message.layer, strict=True))
        stored = _stored_layers(graph, weights) if weights else {}
        self.unused = weights and _unused(graph, weights)
        net, origins = schema.text().NetParameter(name=definition.message.name), []
        for node in (node for node in graph.nodes if not node.inserted):
            name = self._distinct(node.name)
            for message in _parts(originals[node.origin], name):
                if not node.is_input:
                    self._add(node, message, stored.get(node))
                    self.written_names.setdefault(name, len(self._layers) - 1)
                net.layer.append(message)
                origins.append(node.origin)
        self.definition = replace(definition, message=net, origins=origins)

    def _add(self, node: Node, message: Message, stored: StoredLayer | None) -> None:
        message.name = name = claim_name(message.name, self._layer_names)
        self._rewire(node, message)
        # OpenCV makes two layers of these. The first only takes its id here.
        norm, bottoms = message.batch_norm_param, list(message.bottom)
        if node.type == "Axpy":
            self._layers.append(
                Entry(self._distinct(f"{name}/scale"), "Scale", (), -1, bottoms[::-2])
            )
            bottoms = bottoms[1:]
        elif norm.HasField("use_global_stats") and not norm.use_global_stats:
            self._layers.append(Entry(self._distinct(f"{name}/mvn"), "MVN", (), -1, bottoms))
        kind, blobs = _OPENCV_TYPES.get(node.type, node.type), stored.blobs if stored else {}
        self._layers.append(Entry(name, kind, list(message.top), node.origin, bottoms, blobs))

    def _distinct(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name] - 1}"

    def _rewire(self, node: Node, message: Message) -> None:
        """Give each result a blob of its own, so that any layer's can be asked for."""
        bottoms = list(message.bottom)
        message.bottom[:] = [self._latest.get(name, name) for name in bottoms]
        for index, name in enumerate(list(message.top)):
            if name in bottoms[index : index + 1]:
                self._latest[name] = claim_name(f"{name} after {message.name}", self._blob_names)
                message.top[index] = self._latest[name]
        if message.type == "Silence" and bottoms:  # in OpenCV it hands its bottom on
            message.type = "Split"
            del message.bottom[1:]
        if not message.top and (message.type == "Split" or node.layer.is_loss):
            message.top.append(claim_name(message.name, self._blob_names))


def _for_inference(definition: Definition) -> Definition:
    """OpenCV has no TRAIN phase, and its Dropout never drops."""
    definition = replace(definition, message=schema.to_text(definition.message))
    layers, state = definition.message.layer, State.of(definition.message, "test", 0, None)
    kept = [layer for layer in layers if state.keeps(layer)]
    made = {name for layer in kept for name in layer.top}
    read = {name for layer in kept for name in layer.bottom}
    for layer in layers:
        layer.ClearField("phase")
        if layer.type != "Dropout":
            continue
        if layer.dropout_param.sample_weights_test:
            layer.dropout_param.ClearField("sample_weights_test")
        bridges = layer.top == layer.bottom or set(layer.top) <= read - made
        if not state.keeps(layer) and bridges and set(layer.bottom) <= made:
            for field in ("include", "exclude", "dropout_param"):
                layer.ClearField(field)
    return definition


def _unused(graph: Graph, weights: StoredWeights) -> StoredWeights:
    """The file's layers that the net lacks."""
    names = {spelling(weights)(node.name) for node in graph.nodes}
    return replace(weights, layers=[x for x in weights.layers if x.blobs and x.name not in names])


def _parts(original: Message, name: str) -> Iterator[Message]:
    """A copy under that name. But OpenCV makes a Convolution for each top, named after it."""
    by_top = original.type == "Convolution" and len(original.bottom) == len(original.top) > 0
    for index in range(len(original.top) if by_top else 1):
        message = schema.to_text(original)
        message.ClearField("include")
        message.ClearField("exclude")
        message.name = original.top[index] if by_top else name
        if by_top:
            for field in ("bottom", "top", "loss_weight", "propagate_down"):
                getattr(message, field)[:] = getattr(original, field)[index : index + 1]
        yield message


def _stored_layers(graph: Graph, weights: StoredWeights) -> dict[Node, StoredLayer]:
    match = match_weights(graph, weights)
    found, taken = dict(match.offered), set(map(id, match.offered.values()))
    left: dict[str, list[StoredLayer]] = defaultdict(list)
    for layer in weights.layers:
        if layer.blobs and id(layer) not in taken:
            left[layer.name].append(layer)
    for node in graph.nodes:  # those whose parameters are not known yet
        candidates = left[spelling(weights)(node.name)]
        if candidates and node not in found and (node.lacks_params or _is_open(node)):
            found[node] = candidates.pop(0)
    if not found:
        stored_values(graph, weights, strict=False)  # refuses another net's weights
    return found


def _is_open(node: Node) -> bool:
    """Whether it is for a user's code to run. Scripts may register theirs after reading."""
    unknown = not (node.is_input or find_variant(node.message) or find_layer_type(node.type))
    return unknown or registered_class(node.type) is not None


def _refuse_python(graph: Graph) -> None:
    for node in graph.nodes:
        if node.type == "Python" and not (find_variant(node.message) or registered_class("Python")):
            place = f"{graph.definition.source}:{graph.definition.line(node.origin)}"
            raise UnsupportedError(f"{place}: {node.label}: {refusal(node.message)}")


def _refuse_unsupported(graph: Graph) -> None:
    """Other faults wait for forward, which knows the inputs' shapes."""
    nodes = [node for node in graph.nodes if not _is_open(node)]
    origins = {None, *(node.origin for node in nodes)}
    unknown = [f for f in graph.definition.unknown if f.layer in origins or f.path == ("type",)]
    closed = replace(graph, nodes=nodes, definition=replace(graph.definition, unknown=unknown))
    if errors := [error for error in problems_of(closed) if isinstance(error, UnsupportedError)]:
        raise UnsupportedError("this net cannot run:\n  " + "\n  ".join(map(str, errors)))
