"""pycaffe's Layer, which users subclass."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, SupportsIndex

import numpy as np
import torch

from ...core.arrays import Array
from ...core.blob import Blob
from ...core.fixed import FixedAttributes, FixedList, refuse_change
from ...core.memory import Memory
from ...core.numpy_blob import NumpyBlob
from ...formats.schema import Message


class LayerPhase(IntEnum):
    """BVLC's layers compare it with a number. py-faster-rcnn's look its name up."""

    TRAIN = 0
    TEST = 1

    def __str__(self) -> str:
        return self.name


class BlobVec(list[NumpyBlob]):
    """A layer's parameters."""

    dtype, device = torch.float32, torch.device("cpu")  # of those that are added

    def add_blob(self, *sizes: SupportsIndex) -> None:
        """In `setup`, add a parameter of that shape."""
        self.append(NumpyBlob(Blob(*sizes, dtype=self.dtype, device=self.device)))


class FixedBlobVec(FixedList[NumpyBlob], BlobVec):
    """The same, once the layer is set up."""

    add_blob = refuse_change


class UserLayer(FixedAttributes):
    """A subclass has `setup(bottom, top)`, `reshape(bottom, top)`, `forward(bottom, top)` and
    `backward(top, propagate_down, bottom)`.
    """

    _fixed: ClassVar[tuple[str, ...]] = ("blobs",)

    type = "Python"
    blobs: BlobVec
    param_str: str
    param_str_: str  # py-faster-rcnn's name for it
    phase: int
    bottoms_and_tops: Sequence[NumpyBlob] = ()

    def __new__(cls, *_: object, **__: object) -> Any:
        layer = super().__new__(cls)
        layer.blobs = BlobVec()
        return layer

    def __init__(self, param: Message = None) -> None:
        pass

    def setup(self, bottom: Sequence[NumpyBlob], top: Sequence[NumpyBlob]) -> None:
        pass

    def reshape(self, bottom: Sequence[NumpyBlob], top: Sequence[NumpyBlob]) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        """In a copy, the arrays that viewed this layer's blobs view the copy's."""
        blobs = [seen.torch_blob for seen in (*self.bottoms_and_tops, *self.blobs)]
        memories = [memory for blob in blobs for memory in (blob.data_memory, blob.diff_memory)]
        return _with_views_marked(vars(self), memories)


def own_state(layer: UserLayer) -> dict[str, Any]:
    """What the user's code has put on the object, but for blobs and views, which `setup` makes."""
    wiring = ("blobs", "bottoms_and_tops", "phase")
    return {
        name: value
        for name, value in layer.__getstate__().items()
        if name not in wiring and not _holds_blobs(value)
    }


def _holds_blobs(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_blobs, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _View | NumpyBlob)


@dataclass
class _View:
    """Turns into an array in that memory when it is copied or unpickled."""

    memory: Memory
    array: Array
    offset: int

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self.array.shape, self.array.dtype, self.offset, self.array.strides
        return _view_into, (self.memory, *layout)


def _view_into(memory: Memory, shape: Any, dtype: Any, offset: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, memory.on_host((memory.capacity,)).numpy(), offset, strides)


def _with_views_marked(value: Any, memories: Sequence[Memory]) -> Any:
    """The value itself, unless it is a view, or a list, tuple or dict with one inside."""
    if isinstance(value, np.ndarray):
        for memory in memories:
            if (offset := memory.offset_on_host(value.ctypes.data)) is not None:
                return _View(memory, value, offset)
    elif type(value) in (list, tuple, dict):
        items = list(value.values()) if isinstance(value, dict) else value
        marked = [_with_views_marked(item, memories) for item in items]
        if any(new is not old for new, old in zip(marked, items, strict=True)):
            return type(value)(zip(value, marked, strict=True) if type(value) is dict else marked)
    return value
