"""Runs a Python layer directly on a net's blobs."""

from torch import Tensor

from ..layers.stock.python import PythonLayer
from ..layers.stock.user_layer import UserLayer
from .layer import NetLayer
from .passes import Backward, Forward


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

    def forward(self, run: Forward) -> list[Tensor]:
        run.tally.flush()  # the user's code may read any blob
        return super().forward(run)

    def _produce(self) -> None:
        self._layer.call("forward")

    @property
    def scales_its_diffs(self) -> bool:
        return bool(self.tops) and len(self._weighted) == len(self.tops)

    def backward(self, run: Backward) -> None:
        if run.loss_scale is None or not self.scales_its_diffs:
            return self._layer.call_backward(self.plan.bottoms)
        earlier = [blob.diff.clone() for blob in self.blobs]
        self._layer.call_backward(self.plan.bottoms)
        for blob, diff in zip(self.blobs, earlier, strict=True):
            blob.diff.sub_(diff).mul_(run.loss_scale).add_(diff)
        for blob, is_written in zip(self.bottoms, self.plan.bottoms, strict=True):
            if is_written:
                blob.diff.mul_(run.loss_scale)
