"""Caffe's Blob, on torch tensors."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from ..errors import ShapeError
from . import shapes
from .arrays import Array
from .devices import Device
from .memory import Memory
from .shapes import Shape, show

Sizes = SupportsIndex | Sequence[int]


def to_tensor(array: Array, dtype: torch.dtype = torch.float32) -> Tensor:
    """A contiguous copy of an array of any numeric type, byte order and layout."""
    wide = np.float64 if dtype == torch.float64 else np.float32
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(array, wide, order="C")).to(dtype)


def to_array(tensor: Tensor) -> Array:
    """A tensor's values in one of the two types that Caffe stores. It may share memory."""
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).numpy(force=True)


class Blob:
    """An array with two fields of one shape: `data`, and its gradient `diff`.

    Both start as zeros and are allocated on first use. Each is a live, contiguous view: it sees
    later forward and backward passes, until the blob grows past its capacity.

    The package itself works on `data_memory` and `diff_memory`, which need no such view.

    A shape or an index is given as separate integers or as one sequence.
    """

    def __init__(
        self, *shape: Sizes, dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> None:
        self._shape = _integers(shape)
        shapes.check_blob_shape(self._shape)
        self._allocate(dtype, torch.device(device))

    def _allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        self.data_memory = Memory(self.count(), dtype, device)
        self.diff_memory = Memory(self.count(), dtype, device)

    def __repr__(self) -> str:
        return f"Blob({show(self._shape)}, dtype={self.dtype}, device={str(self.device)!r})"

    @property
    def data(self) -> Tensor:
        """The values, as a contiguous view that later passes write into."""
        return self.data_memory.pin(self._shape)

    @data.setter
    def data(self, values: Any) -> None:
        _assign(self.data_memory.writable(self._shape), values)

    @property
    def diff(self) -> Tensor:
        """The gradient, as a contiguous view that later passes write into."""
        return self.diff_memory.pin(self._shape)

    @diff.setter
    def diff(self, values: Any) -> None:
        _assign(self.diff_memory.writable(self._shape), values)

    @property
    def dtype(self) -> torch.dtype:
        """The data's type."""
        return self.data_memory.dtype

    @property
    def device(self) -> torch.device:
        """Where the data is kept."""
        return self.data_memory.device

    @property
    def shape(self) -> Shape:
        """The size of each axis. `reshape` changes it."""
        return self._shape

    @property
    def num_axes(self) -> int:
        """The number of axes; 0 for a single value such as a loss."""
        return len(self._shape)

    @property
    def num(self) -> int:
        """The size of axis 0, in a blob of up to four axes."""
        return shapes.legacy_shape(self._shape)[0]

    @property
    def channels(self) -> int:
        """The size of axis 1, or 1 without it, in a blob of up to four axes."""
        return shapes.legacy_shape(self._shape)[1]

    @property
    def height(self) -> int:
        """The size of axis 2, or 1 without it, in a blob of up to four axes."""
        return shapes.legacy_shape(self._shape)[2]

    @property
    def width(self) -> int:
        """The size of axis 3, or 1 without it, in a blob of up to four axes."""
        return shapes.legacy_shape(self._shape)[3]

    def shape_string(self) -> str:
        """The shape as Caffe logs it: `2 3 4 (24)`."""
        return " ".join([*map(str, self._shape), f"({self.count()})"])

    def reshape(self, *shape: Sizes) -> None:
        """Within the largest count so far the buffers stay; past it, both become fresh zeros."""
        new_shape = _integers(shape)
        shapes.check_blob_shape(new_shape)
        self._shape = new_shape
        if self.count() > min(self.data_memory.capacity, self.diff_memory.capacity):
            self._allocate(self.dtype, self.device)

    def reshape_like(self, other: "Blob") -> None:
        """Takes another blob's shape, as `reshape` does."""
        self.reshape(other.shape)

    def count(self, start: int = 0, end: int | None = None) -> int:
        """The product of the sizes from axis `start` up to, but without, axis `end`."""
        end = self.num_axes if end is None else end
        if not 0 <= start <= end <= self.num_axes:
            raise ShapeError(f"axes {start} to {end} are out of range for {show(self._shape)}")
        return shapes.count(self._shape[start:end])

    def canonical_axis(self, axis: int) -> int:
        """The axis counted from the front, where -1 is the last."""
        return shapes.canonical_axis(axis, self._shape)

    def offset(self, *index: Sizes) -> int:
        """The flat position of an element. Missing trailing indices are 0."""
        indices = _integers(index)
        sizes = shapes.legacy_shape(self._shape) if self.num_axes <= 4 else self._shape
        padded = (*indices, *[0] * (len(sizes) - len(indices)))
        if len(padded) > len(sizes) or not all(
            0 <= i < n for i, n in zip(padded, sizes, strict=True)
        ):
            raise ShapeError(f"index {show(indices)} is out of range for {show(self._shape)}")
        return int(np.ravel_multi_index(padded, sizes))

    def data_at(self, *index: Sizes) -> float:
        """One value of the data, indexed as in `offset`."""
        return float(self.data.view(-1)[self.offset(*index)])

    def diff_at(self, *index: Sizes) -> float:
        """One value of the diff, indexed as in `offset`."""
        return float(self.diff.view(-1)[self.offset(*index)])

    def asum_data(self) -> float:
        """The sum of the data's absolute values."""
        return float(self.data_memory.read(self._shape).abs().sum())

    def asum_diff(self) -> float:
        """The sum of the diff's absolute values."""
        return float(self.diff_memory.read(self._shape).abs().sum())

    def sumsq_data(self) -> float:
        """The sum of the data's squares."""
        return float(self.data_memory.read(self._shape).square().sum())

    def sumsq_diff(self) -> float:
        """The sum of the diff's squares."""
        return float(self.diff_memory.read(self._shape).square().sum())

    def scale_data(self, factor: float) -> None:
        """Multiplies the data in place."""
        if self.data_memory.allocated:
            self.data.mul_(factor)

    def scale_diff(self, factor: float) -> None:
        """Multiplies the diff in place."""
        if self.diff_memory.allocated:
            self.diff.mul_(factor)

    def update(self) -> None:
        """`data -= diff`."""
        if self.diff_memory.allocated:
            self.data.sub_(self.diff)

    def copy_from(self, source: "Blob", diff: bool = False, reshape: bool = False) -> None:
        """Copy the source's data, or with `diff` its diff instead."""
        if source.shape != self._shape:
            if not reshape:
                raise ShapeError(
                    f"cannot copy a blob of shape {show(source.shape)} into one of shape "
                    f"{show(self._shape)}; pass reshape=True"
                )
            self.reshape_like(source)
        if diff:
            self.diff = source.diff
        else:
            self.data = source.data

    def share_data(self, other: "Blob") -> None:
        """Use the other blob's data from now on. The counts must be equal; the shapes need not."""
        self._check_shareable(other)
        self.data_memory = other.data_memory

    def share_diff(self, other: "Blob") -> None:
        """Uses the other blob's diff from now on. The counts must be equal."""
        self._check_shareable(other)
        self.diff_memory = other.diff_memory

    def to_proto(self, write_diff: bool = False) -> Any:
        """The blob as a BlobProto."""
        from ..formats import blobs, schema

        stored = blobs.StoredBlob(to_array(self.data), to_array(self.diff) if write_diff else None)
        return schema.bvlc().BlobProto.FromString(blobs.to_bytes(stored))

    def from_proto(self, message: Any, reshape: bool = True) -> None:
        """Take the values of a BlobProto, and its diff if it has one."""
        from ..formats import blobs

        stored = blobs.from_bytes(message.SerializeToString())
        if reshape:
            self.reshape(stored.data.shape)
        elif not stored.fits(self._shape):
            raise ShapeError(
                f"a BlobProto of shape {show(stored.data.shape)} does not fit a blob of shape "
                f"{show(self._shape)}; pass reshape=True"
            )
        self.data = stored.data.reshape(self._shape)
        if stored.diff is not None:
            self.diff = stored.diff.reshape(self._shape)

    def _check_shareable(self, other: "Blob") -> None:
        if other.shape != self._shape and other.count() != self.count():
            raise ShapeError(
                f"blobs of shapes {show(self._shape)} and {show(other.shape)} cannot share: "
                "their counts differ"
            )


def _integers(given: tuple[Any, ...]) -> Shape:
    if len(given) == 1 and np.ndim(given[0]) == 1:
        given = given[0]
    return tuple(map(operator.index, given))


def _assign(target: Tensor, values: Any) -> None:
    values = values.detach() if isinstance(values, Tensor) else np.asarray(values)
    if values.ndim and values.shape != target.shape:
        raise ShapeError(
            f"cannot assign values of shape {show(values.shape)} to a blob of shape "
            f"{show(target.shape)}; reshape the blob first"
        )
    if isinstance(values, Tensor):
        target.copy_(values)
    elif target.is_cpu and target.dtype == torch.float32:
        target.numpy()[...] = values  # saves a copy of large weights
    else:
        target.copy_(to_tensor(values, target.dtype))
