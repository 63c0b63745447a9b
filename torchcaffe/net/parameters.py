"""A net's parameter blobs."""

from collections.abc import Mapping, Sequence

import torch

from ..blob import Blob
from ..errors import WeightsError
from ..formats import StoredBlob, StoredWeights
from ..graph import Graph, GraphParam
from ..graph.weights import initial_tensor, to_stored
from ..shapes import show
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
        self.of_node = {
            node: [Blob(spec.shape, dtype=dtype, device=device) for spec in node.param_specs]
            for node in graph.nodes
        }
        for node, blobs in self.of_node.items():
            for param, blob in zip(node.params, blobs, strict=True):
                self._add(param, blob, stored.pop(param, None), adopt)

    def _add(self, param: GraphParam, blob: Blob, stored: StoredBlob | None, adopt: bool) -> None:
        sharers = self.setdefault(param, [])
        if sharers:
            blob.share_data(sharers[0])
            blob.share_diff(sharers[0])
        else:
            blob._data.take(initial_tensor(param, stored, blob.dtype, blob.device, adopt))
            if stored is not None and stored.diff is not None:
                blob.diff = stored.diff.reshape(blob.shape)
        sharers.append(blob)

    def assign(self, values: Mapping[GraphParam, StoredBlob]) -> None:
        for param, stored in values.items():
            blob = self[param][0]
            blob.data = stored.data.reshape(blob.shape)
            if stored.diff is not None:
                blob.diff = stored.diff.reshape(blob.shape)

    def share(self, source: Sequence[NetLayer]) -> None:
        """Use the data of the source's layers of the same name. An error changes nothing."""
        offered = {(n.name, n._node.occurrence): n.blobs for n in source if n.blobs}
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
        read_diff = (lambda param: self[param][0].diff) if diff else None
        return to_stored(self._graph, lambda param: self[param][0].data, read_diff)
