"""Makes a net of a draft, between named inputs and outputs."""

from collections.abc import Mapping, Sequence

from torchcaffe.core.blob import to_array
from torchcaffe.formats import StoredBlob, StoredLayer, StoredWeights, schema
from torchcaffe.formats.schema import Message

from .draft import Blob, Draft, DraftLayer
from .naming import name_blobs, name_layers


class Assembly:
    def __init__(
        self, name: str, draft: Draft, inputs: Mapping[str, Blob], outputs: Mapping[str, Blob]
    ) -> None:
        self.name, self.inputs, self.outputs = name, dict(inputs), _own_tops(draft, outputs)
        self._draft, self.batch_axis = draft, next(iter(inputs.values()), Blob(())).batch.axis
        self._layers = _needed(draft.layers, list(self.outputs.values()))
        self._blob_names: dict[Blob, str] = {}

    def assumed_axes(self) -> list[tuple[str, int]]:
        """The blobs and axes, in the latest net, whose sizes its layers were written for."""
        names = self._blob_names
        return [(names[blob], axis) for blob, axis in self._draft.assumed if blob in names]

    def fix_size(self, name: str, axis: int) -> None:
        """Put a Reshape after that input. It changes nothing, and fails at any other size."""
        x, draft = self.inputs[name], self._draft
        draft.scope = f"{name}_fixed_axis_{axis}"
        settings = {"axis": axis, "num_axes": 1, "shape": {"dim": [x.shape[axis]]}}
        fixed = draft.add("Reshape", [x], main=True, reshape_param=settings)
        for layer in self._layers:
            layer.bottoms = [fixed if blob is x else blob for blob in layer.bottoms]
        self._layers.insert(0, draft.layers[-1])

    def build(self) -> tuple[Message, StoredWeights]:
        layers, ends = self._layers, {**self.inputs, **self.outputs}
        layer_names = name_layers(layers)
        names = self._blob_names = name_blobs(layers, {blob: name for name, blob in ends.items()})

        net, stored = schema.text().NetParameter(name=self.name), []
        for name, blob in self.inputs.items():
            shapes = {"shape": [{"dim": blob.shape}]}
            own = layer_names.claim(name)
            net.layer.add(name=own, type="Input", top=[name], input_param=shapes)
            stored.append(StoredLayer(own, {}))
        for layer in layers:
            message = net.layer.add()
            message.CopyFrom(layer.message)
            message.bottom.extend(names[blob] for blob in layer.bottoms)
            message.top.extend(names[blob] for blob in layer.tops)
            blobs = [StoredBlob(to_array(tensor.float())) for tensor in layer.weights]
            stored.append(StoredLayer(message.name, dict(enumerate(blobs)), message=message))
        used = {*self.outputs.values(), *(blob for layer in layers for blob in layer.bottoms)}
        made = (*self.inputs.values(), *(top for layer in layers for top in layer.tops))
        if unused := [names[blob] for blob in made if blob not in used]:
            net.layer.add(name=layer_names.claim("unused"), type="Silence", bottom=unused)
        return net, StoredWeights(stored, self.name)


def _own_tops(draft: Draft, outputs: Mapping[str, Blob]) -> dict[str, Blob]:
    """In Caffe an output is a blob that nothing reads, so some need a copy of their own."""
    blobs = list(outputs.values())
    read = {blob for layer in _needed(draft.layers, blobs) for blob in layer.bottoms}
    results = {}
    for name, blob in outputs.items():
        if blob.maker is None or blob in read or blobs.count(blob) > 1:
            draft.scope = f"{name}_copy"
            blob = draft.add("Power", [blob], main=True)
        results[name] = blob
    return results


def _needed(layers: Sequence[DraftLayer], results: Sequence[Blob]) -> list[DraftLayer]:
    needed = {blob.maker for blob in results}
    for layer in reversed(layers):
        if layer in needed:
            needed.update(blob.maker for blob in layer.bottoms)
    return [layer for layer in layers if layer in needed]
