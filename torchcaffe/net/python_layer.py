"""Runs a Python layer directly on a net's blobs."""

from typing import Any

from ..layers.python import PythonLayer
from .layer import NetLayer


class PythonNetLayer(NetLayer):
    """`instance` is the user's object."""

    _layer: PythonLayer

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        layer = self._layer
        self.instance = layer.instance
        for seen, top in zip(layer.tops, self._tops, strict=True):
            if seen._blob._data.allocated and seen not in layer.bottoms:  # written in its setup
                top.data = seen._blob.data
        ours = [*self._inputs, *self._tops]
        for seen, blob in zip([*layer._inputs, *layer.tops], ours, strict=True):
            seen._blob = blob

    def _reshape(self) -> None:
        self.instance.reshape(self._layer.bottoms, self._layer.tops)
        self._top_shapes = [top.shape for top in self._tops]
        self._shape_tops()

    def _produce(self) -> None:
        self.instance.forward(self._layer.bottoms, self._layer.tops)

    def _backward(self) -> None:
        self.instance.backward(self._layer.tops, list(self._plan.bottoms), self._layer.bottoms)
