"""A net's parameter blobs."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ..core.blob import Blob, to_array
from ..core.shapes import show
from ..errors import WeightsError
from ..formats import StoredBlob, StoredWeights
from ..graph import Graph, GraphParam, Node
from ..graph.weights import initial_tensor, to_stored
from ..layers.stock.python import PythonLayer
from .layer import NetLayer


class Parameters(dict[GraphParam, list[Blob]]):
    """For each parameter, the blobs of the layers that share it, the owner's first."""

    def __init__(
        self,
        graph: Graph,
        stored: dict[GraphParam, StoredBlob],
        dtype: torch.dtype,
        device: torch.device,
        adopt: bool,
    ) -> None:
        """Empties `stored`, so that each array is freed once it is used."""
        super().__init__()
        self._graph = graph
        self.of_node = {node: _new_blobs(node, dtype, device) for node in graph.nodes}
        for node, blobs in self.of_node.items():
            for param, blob in zip(node.params, blobs, strict=True):
                self._add(param, blob, stored.pop(param, None), adopt)

    def __del__(self) -> None:
        # A node and its parameters point at each other, which would keep each layer's arrays,
        # threads and files until the cycle collector runs.
        for param in self:
            param.owner.params.clear()

    def _add(self, param: GraphParam, blob: Blob, stored: StoredBlob | None, adopt: bool) -> None:
        sharers = self.setdefault(param, [])
        if sharers:
            blob.share_data(sharers[0])
            blob.share_diff(sharers[0])
        else:
            values = initial_tensor(param, stored, blob.dtype, blob.device, adopt)
            if blob.data_memory.pinned:  # a Python layer may hold a view
                blob.data = values
            else:
                blob.data_memory.take(values)
            if stored is not None and stored.diff is not None:
                blob.diff = stored.diff.reshape(blob.shape)
        sharers.append(blob)

    def assign(self, values: Mapping[GraphParam, StoredBlob]) -> None:
        for node, blobs in self.of_node.items():
            for param, spec, blob in zip(node.params, node.param_specs, blobs, strict=True):
                if param in values and blob.shape != spec.shape:
                    raise WeightsError(
                        f"{self._graph.definition.source}: {node.label}: its {spec.name} was "
                        f"reshaped from {show(spec.shape)} to {show(blob.shape)}; load into a "
                        "net whose prototxt has the wanted shape"
                    )
        for param, stored in values.items():
            blob = self[param][0]
            blob.data = stored.data.reshape(blob.shape)
            if stored.diff is not None:
                blob.diff = stored.diff.reshape(blob.shape)

    def share(self, source: Sequence[NetLayer]) -> None:
        """Use the data of the source's layers of the same name. An error changes nothing."""
        offered = {(n.name, n.node.occurrence): n.blobs for n in source if n.blobs}
        pairs: list[tuple[GraphParam, Blob]] = []
        for node, own in self.of_node.items():
            blobs = offered.get((node.name, node.occurrence))
            if blobs is None or not own:
                continue
            ours, theirs = ([show(blob.shape) for blob in side] for side in (own, blobs))
            if ours != theirs:
                raise WeightsError(
                    f"{node.label} has blobs {', '.join(ours)}, but in the source net "
                    f"{', '.join(theirs)}; rename it to keep it apart"
                )
            pairs += zip(node.params, blobs, strict=True)
        for param, shared in pairs:
            for blob in self[param]:
                blob.share_data(shared)

    def stored(self, diff: bool) -> StoredWeights:
        """As in Caffe, a blob that was reshaped is written in its new shape."""

        def read(param: GraphParam, field: str) -> Tensor:
            blob, shape = self[param][0], param.spec.shape
            return getattr(blob, field) if blob.shape == shape else torch.empty(shape, device="cpu")

        read_diff = partial(read, field="diff") if diff else None
        stored = to_stored(self._graph, partial(read, field="data"), read_diff)
        for layer, (node, blobs) in zip(stored.layers, self.of_node.items(), strict=True):
            for index, (param, blob) in enumerate(zip(node.params, blobs, strict=True)):
                declared = node.param_specs[index].shape, param.spec.shape
                if (blob.shape, self[param][0].shape) != declared:
                    stored_diff = to_array(blob.diff) if diff else None
                    layer.blobs[index] = StoredBlob(to_array(blob.data), stored_diff)
        return stored


def _new_blobs(node: Node, dtype: torch.dtype, device: torch.device) -> list[Blob]:
    if isinstance(node.layer, PythonLayer):
        return [seen.torch_blob for seen in node.layer.instance.blobs]
    return [Blob(spec.shape, dtype=dtype, device=device) for spec in node.param_specs]
