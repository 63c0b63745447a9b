"""Runs a Python layer directly on a net's blobs."""

from ..layers.stock.python import PythonLayer
from ..layers.stock.user_layer import UserLayer
from .layer import NetLayer


class PythonNetLayer(NetLayer):
    _layer: PythonLayer

    @property
    def instance(self) -> UserLayer:
        """The user's object."""
        return self._layer.instance

    def reshape(self) -> None:
        self._layer.call("reshape")
        self._top_shapes = [top.shape for top in self.tops]
        self._shape_tops()

    def _produce(self) -> None:
        self._layer.call("forward")

    def backward(self) -> None:
        self._layer.call_backward(self.plan.bottoms)
