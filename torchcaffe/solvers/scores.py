"""A net's outputs, element by element, as Caffe logs them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.shapes import show
from ..errors import ShapeError
from ..net import Net
from .detection import ROW_LENGTH, Precisions, precisions


class Score(NamedTuple):
    name: str
    value: float
    loss_weight: float

    def __str__(self) -> str:
        weight = self.loss_weight
        weighted = f" (* {weight:g} = {weight * self.value:g} loss)" if weight else ""
        return f"{self.name} = {self.value:g}{weighted}"


def current_outputs(net: Net) -> dict[str, Tensor]:
    """Not copies: to be read before the next forward."""
    return {name: net.blobs[name].data_memory.read(net.blobs[name].shape) for name in net.outputs}


def scores(net: Net, outputs: dict[str, Tensor]) -> list[Score]:
    return [
        Score(name, value, net.blob_loss_weights[name])
        for name, values in outputs.items()
        for value in values.flatten().tolist()
    ]


class MeanOutputs:
    """Plain means over batches, summed on the net's device.

    The outputs in `detections` hold DetectionEvaluate's rows, which are gathered instead.
    """

    def __init__(self, net: Net, detections: Iterable[str] = ()) -> None:
        self._net, self._batches = net, 0
        self._rows: dict[str, list[Tensor]] = {name: [] for name in detections}
        self._sums: dict[str, Tensor] = {}
        self._loss = torch.zeros((), dtype=torch.float64, device=net.device)

    def run_batch(self) -> None:
        self._net.forward_from_to(0, len(self._net.layers) - 1)
        self._loss += self._net.loss
        for name, values in current_outputs(self._net).items():
            (self._gather if name in self._rows else self._add)(name, values)
        self._batches += 1

    def _add(self, name: str, values: Tensor) -> None:
        total = self._sums.get(name)
        if total is not None and total.shape != values.shape:
            raise ShapeError(
                f"{self._net.graph.definition.source}: the output {name!r} changes its shape "
                "between batches, so it has no mean; give it to a Silence layer, or if it is "
                'DetectionEvaluate\'s, set eval_type: "detection"'
            )
        self._sums[name] = values.to(self._loss, copy=True) if total is None else total + values

    def _gather(self, name: str, values: Tensor) -> None:
        # SSD's rows lie along the last axis, and Cascade R-CNN's along the second.
        if values.dim() < 2 or ROW_LENGTH not in (values.shape[-1], values.shape[1:].numel()):
            raise ShapeError(
                f"{self._net.graph.definition.source}: the output {name!r} has shape "
                f'{show(values.shape)}, but with eval_type "detection" each must hold '
                "DetectionEvaluate's rows of 5; give it to a Silence layer"
            )
        self._rows[name].append(values.reshape(-1, ROW_LENGTH).to(torch.float32, copy=True))

    def precisions(self, ap_version: str) -> dict[str, Precisions]:
        return {name: precisions(rows, ap_version) for name, rows in self._rows.items() if rows}

    @property
    def loss(self) -> float:
        return float(self._loss / self._batches)

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: total / self._batches for name, total in self._sums.items()}
