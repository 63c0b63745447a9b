"""The calls of `cv2.dnn.Net` that describe a net without running it."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.shapes import Shape, count
from ..errors import UsageError, did_you_mean, quoted
from ..formats.dot import dot_string
from ..formats.files import FilePath, replacing
from ..graph import Node
from .contents import Contents, Entry, Holder
from .costs import flops
from .layer import Layer
from .opencv import raising_cv2_errors, refused
from .outline import Outline
from .running import Runner

_FLOAT_BYTES = 4


class _Sized(NamedTuple):
    layer: Entry
    node: Node | None
    bottoms: list[Shape]
    tops: list[Shape]


class Structure(Holder):
    """A net's layers, by name, or by id from 1 on. Layer 0 holds the inputs."""

    def __init__(self, outline: Outline | None = None) -> None:
        self._contents = outline.contents if outline else Contents()
        self._source, self._layers = self._contents.source, self._contents.layers
        self._ids = dict(outline.written_names) if outline else {}
        self._ids.update({layer.name: index for index, layer in enumerate(self._layers)})
        self._runner = Runner(outline) if outline else None
        self._registered: list[int] = []  # the ids that registerOutput gave

    def empty(self) -> bool:
        """Whether the net has no layers."""
        return len(self._layers) == 1

    def getLayerNames(self) -> tuple[str, ...]:
        """The layers' names, in order."""
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 if there is no such layer."""
        return self._ids.get(layer, -1)

    @raising_cv2_errors()
    def getLayer(self, layerId: int | str | None = None, *, layerName: str | None = None) -> Layer:
        """A layer, by its number or its name."""
        return Layer(self._entry(layerName if layerId is None else layerId), self._contents)

    def getLayerTypes(self) -> tuple[str, ...]:
        """The types that it uses, by OpenCV's names."""
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._layers}))

    def getLayersCount(self, layerType: str) -> int:
        """How many layers have that type."""
        return sum((layer.type or "__NetInputLayer__") == layerType for layer in self._layers)

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the registered outputs, or else of the layers none of whose tops is read."""
        read = {blob for layer in self._layers for blob in layer.bottoms}
        ids = self._registered or [
            index
            for index, layer in enumerate(self._layers)
            if index and layer.tops and read.isdisjoint(layer.tops)
        ]
        return np.array(ids, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        """The names of the layers whose tops nothing reads."""
        return tuple(self._layers[index].name for index in self.getUnconnectedOutLayers())

    @raising_cv2_errors()
    def registerOutput(self, outputName: str, layerId: int, outputPort: int) -> int:
        """Give one of a layer's tops a name for `forward`. Return the id of that name."""
        layer = self._entry(layerId)
        if not 0 <= outputPort < len(layer.tops):
            raise UsageError(f"{self._source}: layer {layer.name!r} has no top {outputPort}")
        if outputName not in self._ids:
            top = [layer.tops[outputPort]]
            self._ids[outputName] = len(self._layers)
            self._layers.append(Entry(outputName, "Identity", top, -1, top))
        elif outputPort or self._entry(outputName) is not layer:
            raise UsageError(f"{self._source} already has a layer {outputName!r}")
        self._registered.append(self._ids[outputName])
        return self._ids[outputName]

    def getLayersShapes(
        self, netInputShapes: Any = None, *, netInputShape: Any = None
    ) -> tuple[Array, Any, Any]:
        """The ids, and each layer's bottoms' and tops' shapes, for one input's shape or a list."""
        sized = self._sized(None, netInputShapes, netInputShape)
        bottoms = tuple(tuple(map(_as_array, layer.bottoms)) for layer in sized)
        tops = tuple(tuple(map(_as_array, layer.tops)) for layer in sized)
        return np.arange(len(sized), dtype=np.int32), bottoms, tops

    def getFLOPS(
        self, layerId: Any = None, netInputShapes: Any = None, *, netInputShape: Any = None
    ) -> int:
        """OpenCV's estimate, for the net, or with an id first for one layer."""
        chosen = self._sized(layerId, netInputShapes, netInputShape)
        return sum(flops(layer.type, node, bottoms, tops) for layer, node, bottoms, tops in chosen)

    def getMemoryConsumption(
        self, layerId: Any = None, netInputShapes: Any = None, *, netInputShape: Any = None
    ) -> tuple[int, int]:
        """The bytes of the weights and of the tops, as if none shared memory."""
        chosen = self._sized(layerId, netInputShapes, netInputShape)
        weights = sum(blob.data.size for one in chosen for blob in one.layer.stored.values())
        tops = sum(count(top) for one in chosen for top in one.tops)
        return weights * _FLOAT_BYTES, tops * _FLOAT_BYTES

    def dump(self) -> str:
        """The layers and their connections, in Graphviz's language."""
        lines, makers = [], dict[str, int]()
        for index, layer in enumerate(self._layers):
            lines.append(f"{index} [label={dot_string(layer.name, layer.type)} shape=box]")
            lines += [f"{makers[blob]} -> {index}" for blob in layer.bottoms if blob in makers]
            if index and not self._layers[index - 1].tops and self._layers[index - 1].bottoms:
                lines.append(f"{index - 1} -> {index}")
            makers.update(dict.fromkeys(layer.tops, index))
        return "digraph G {\n" + "".join(f"\t{line}\n" for line in lines) + "}\n"

    @raising_cv2_errors()
    def dumpToFile(self, path: FilePath) -> None:
        """Write what `dump` gives."""
        with replacing(path) as temporary:
            temporary.write_text(self.dump(), encoding="utf-8")

    addLayer = refused("addLayer", "add the layer to the prototxt")
    addLayerToPrev = refused("addLayerToPrev", "add the layer to the prototxt")
    connect = refused("connect", "connect the layers in the prototxt")
    dumpToPbtxt = refused("dumpToPbtxt", "use dumpToFile, or `torchcaffe convert` for ONNX")

    def _entry(self, key: int | str | None) -> Entry:
        if isinstance(key, str) and key in self._ids:
            return self._layers[self._ids[key]]
        if isinstance(key, Integral) and 0 <= int(key) < len(self._layers):
            return self._layers[int(key)]
        hint = did_you_mean(str(key), self._ids)
        for layer in self._layers[1:]:
            if key in layer.tops:
                hint = f" (it is a top of layer {layer.name!r})"
        raise UsageError(f"{self._source} has no layer {key!r}{hint}; getLayerNames lists them")

    @raising_cv2_errors()
    def _sized(self, layer: Any, shapes: Any, shape: Any) -> list[_Sized]:
        """That layer, or all of them. Without a layer, the shapes come first."""
        shapes = shape if shapes is None else shapes
        if shapes is None:
            layer, shapes = None, layer
        if self._runner is None:
            raise UsageError(f"{self._source} has no layers")
        graph = self._runner.graph(self._named_shapes(shapes))
        nodes = {node.name: node for node in graph.nodes if not (node.inserted or node.is_input)}
        blobs = {blob.name: blob.shape or (1,) for blob in graph.blobs}
        sized = []
        for one in self._layers:
            bottoms, tops = ([blobs[name] for name in names] for names in (one.bottoms, one.tops))
            sized.append(_Sized(one, nodes.get(one.name), bottoms, tops or bottoms[:1]))
        sized[0] = sized[0]._replace(node=None, bottoms=sized[0].tops)
        chosen = None if layer is None else self._entry(layer)
        return [one for one in sized if chosen in (None, one.layer)]

    def _named_shapes(self, shapes: Any) -> dict[str, Sequence[int]]:
        names = self._contents.inputs
        given = list(shapes) if np.iterable(shapes) else []
        given = given if any(map(np.iterable, given)) else [given]
        if len(given) != len(names) or not all(np.ndim(one) == 1 and np.size(one) for one in given):
            raise UsageError(f"{self._source}: give a shape for each of {quoted(names)}")
        return dict(zip(names, given, strict=True))


def _as_array(shape: Shape) -> Array:
    return np.array(shape, np.int32)
