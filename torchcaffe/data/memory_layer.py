"""MemoryData."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.shapes import Shape, count, show
from ..errors import DefinitionError, ShapeError, UsageError, warn
from ..formats.schema import Message
from ..layers import Context, Source
from .feed import Reader


class MemoryData(Source):
    """Batches of the caller's arrays, in turn. Later edits to those arrays count."""

    feeds = True
    top_count = (2, 2)

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.memory_data_param
        self.shape: Shape = (
            settings.batch_size,
            settings.channels,
            settings.height,
            settings.width,
        )
        if not all(self.shape):
            raise DefinitionError("give batch_size, channels, height and width, all above 0")
        self._reader, self._transforms = reader, spec.HasField("transform_param")
        self._arrays: tuple[Any, ...] = ()
        self._position = 0

    def declared_shapes(self) -> Sequence[Shape]:
        return [self.shape, self.shape[:1]]

    def set_arrays(self, data: Any, labels: Any) -> None:
        batch, *row = self.shape
        if list(data.shape[1:]) != row or not len(data) or len(data) % batch:
            raise ShapeError(
                f"the data has shape {show(data.shape)}, but must be whole batches of "
                f"{show(self.shape)}"
            )
        if labels.shape[:1] != data.shape[:1] or count(labels.shape[1:]) != 1:
            raise ShapeError(
                f"{len(data)} labels are needed, but their shape is {show(labels.shape)}"
            )
        if self._transforms:
            warn("as in Caffe, MemoryData does not apply its transform_param to arrays")
        self._arrays, self._position = (data, labels), 0

    def forward(self, ctx: Context) -> Sequence[Tensor]:
        if not self._arrays:
            raise UsageError("it has no data yet; call the net's set_input_arrays(data, labels)")
        rows = slice(self._position, self._position + self.shape[0])
        self._position = rows.stop % len(self._arrays[0])
        data, labels = (self._copy(array[rows]) for array in self._arrays)
        return data, labels.view(-1, 1, 1, 1)

    def _copy(self, values: Any) -> Tensor:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(values.copy())
        if tensor.is_cpu and self._reader.device.type == "cuda":
            return tensor.pin_memory().to(self._reader.device, non_blocking=True)
        return tensor.to(self._reader.device, copy=isinstance(values, Tensor))
