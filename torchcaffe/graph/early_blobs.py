"""The blobs that Python layers see while a net is being set up."""

import torch

from ..core.blob import Blob
from ..layers import Source
from ..layers.stock.python import PythonLayer
from .nodes import GraphBlob, Node


class EarlyBlobs(dict[GraphBlob, Blob]):
    """Made only where a Python layer asks, with the values that Caffe's have by then.

    A Net keeps them, so arrays that a layer takes in its `setup` stay live.
    """

    def __init__(self, dtype: torch.dtype = torch.float32, device: torch.device | None = None):
        super().__init__()
        self._dtype, self._device = dtype, device or torch.device("cpu")
        self._makers: dict[GraphBlob, Node] = {}

    def add(self, node: Node) -> None:
        """Take each layer in order, before its setup."""
        for top in node.tops:
            self._makers.setdefault(top, node)
        if isinstance(node.layer, PythonLayer):
            bottoms, tops = ([self[blob] for blob in side] for side in (node.bottoms, node.tops))
            node.layer.connect(bottoms, tops, self._dtype, self._device)

    def __missing__(self, key: GraphBlob) -> Blob:
        shape, maker = (0,) if key.shape is None else key.shape, self._makers.get(key)
        blob = self[key] = Blob(shape, dtype=self._dtype, device=self._device)
        if maker is None or key.shape is None:
            return blob
        if maker.layer.shares_diff == "from reshape":
            blob.share_data(self[maker.bottoms[0]])
            blob.share_diff(self[maker.bottoms[0]])
        elif isinstance(maker.layer, Source) and maker.layer.fillers:
            filler = maker.layer.fillers[maker.tops.index(key)]
            if filler.type == "constant":
                filler.fill(blob.data)
        return blob
