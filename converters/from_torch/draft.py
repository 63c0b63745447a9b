"""A Caffe net under construction. Names are given at the end, when all layers are known."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchcaffe.blob import to_array
from torchcaffe.formats import StoredBlob, StoredLayer, StoredWeights, schema
from torchcaffe.formats.schema import Message
from torchcaffe.shapes import Shape


class Inexpressible(Exception):
    """An operation has no exact form in Caffe 1.0. The message says why, or what to use instead."""


@dataclass(eq=False)
class Blob:
    shape: Shape
    maker: "DraftLayer | None" = None
    name: str = ""


@dataclass(eq=False)
class DraftLayer:
    message: Message
    bottoms: Sequence[Blob]
    weights: Sequence[Tensor]
    wanted_name: str
    main: bool  # it does the work of its operation, and the others help
    tops: list[Blob] = field(default_factory=list)


class Draft:
    def __init__(self) -> None:
        self.layers: list[DraftLayer] = []
        self.scope = ""  # names the layers of the operation at hand
        self.expected: Shape = ()  # that operation's first result

    def add(
        self,
        kind: str,
        bottoms: Sequence[Blob],
        shape: Sequence[int] | None = None,
        weights: Sequence[Tensor] = (),
        main: bool = False,
        **settings: Any,
    ) -> Blob:
        """Add a layer with one top, whose shape is by default the first bottom's."""
        message = schema.bvlc().LayerParameter(type=kind, **settings)
        top = bottoms[0].shape if shape is None else tuple(shape)
        return self.add_message(message, bottoms, [top], weights, main)[0]

    def add_message(
        self,
        message: Message,
        bottoms: Sequence[Blob],
        shapes: Sequence[Shape],
        weights: Sequence[Tensor] = (),
        main: bool = False,
    ) -> list[Blob]:
        layer = DraftLayer(message, bottoms, weights, self.scope, main)
        layer.tops = [Blob(shape, layer) for shape in shapes]
        self.layers.append(layer)
        return layer.tops

    def blob(self, value: Blob | Tensor) -> Blob:
        """A constant becomes a Parameter layer that does not learn."""
        if isinstance(value, Blob):
            return value
        settings = {"shape": {"dim": value.shape}}
        return self.add(
            "Parameter", [], value.shape, [value], parameter_param=settings, param=[FIXED]
        )

    def finish(
        self, name: str, inputs: Mapping[str, Blob], outputs: Mapping[str, Blob]
    ) -> tuple[Message, StoredWeights]:
        results = self._own_tops(outputs)
        layers = _needed(self.layers, results)
        for blob_name, blob in (*inputs.items(), *zip(outputs, results, strict=True)):
            blob.name = blob_name
        names = _Names([*inputs, *outputs])
        _name_layers(layers, names)

        net = schema.bvlc().NetParameter(name=name)
        for blob in inputs.values():
            shapes = {"shape": [{"dim": blob.shape}]}
            net.layer.add(name=blob.name, type="Input", top=[blob.name], input_param=shapes)
        stored = []
        for layer in layers:
            layer.message.bottom.extend(blob.name for blob in layer.bottoms)
            layer.message.top.extend(blob.name for blob in layer.tops)
            net.layer.append(layer.message)
            blobs = [StoredBlob(to_array(tensor.float())) for tensor in layer.weights]
            stored.append(
                StoredLayer(layer.message.name, dict(enumerate(blobs)), message=layer.message)
            )
        used = {*results, *(blob for layer in layers for blob in layer.bottoms)}
        made = (*inputs.values(), *(top for layer in layers for top in layer.tops))
        if unused := [blob.name for blob in made if blob not in used]:
            net.layer.add(name=names.claim("unused"), type="Silence", bottom=unused)
        ends = [StoredLayer(name, {}) for name in inputs]
        return net, StoredWeights([*ends, *stored], name)

    def _own_tops(self, outputs: Mapping[str, Blob]) -> list[Blob]:
        """In Caffe an output is a blob that nothing reads, so some need a copy of their own."""
        read = {
            blob for layer in _needed(self.layers, list(outputs.values())) for blob in layer.bottoms
        }
        results: list[Blob] = []
        for name, blob in outputs.items():
            if blob.maker is None or blob in read or list(outputs.values()).count(blob) > 1:
                self.scope = f"{name}_copy"
                blob = self.add("Power", [blob], main=True)
            results.append(blob)
        return results


FIXED = {"lr_mult": 0, "decay_mult": 0}


class _Names:
    def __init__(self, taken: Sequence[str]) -> None:
        self._taken = set(taken)
        self._uses: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted] + 1}"
        self._taken.add(name)
        return name


def _needed(layers: Sequence[DraftLayer], results: Sequence[Blob]) -> list[DraftLayer]:
    needed = {blob.maker for blob in results}
    for layer in reversed(layers):
        if layer in needed:
            needed.update(blob.maker for blob in layer.bottoms)
    return [layer for layer in layers if layer in needed]


def _name_layers(layers: Sequence[DraftLayer], names: _Names) -> None:
    for layer in sorted(layers, key=lambda layer: (not layer.main, not layer.weights)):
        suffix = "" if layer.main else f"_{layer.message.type.lower()}"
        layer.message.name = names.claim(layer.wanted_name + suffix)
    for layer in layers:
        for index, top in enumerate(layer.tops):
            own = layer.message.name
            top.name = top.name or (own if len(layer.tops) == 1 else names.claim(f"{own}_{index}"))
