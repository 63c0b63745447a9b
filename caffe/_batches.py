"""Cutting arrays into a net's batches, and joining the results."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from torchcaffe.core.arrays import Array
from torchcaffe.errors import ShapeError


def item_count(arrays: Mapping[str, Any]) -> int:
    lengths = {name: len(values) for name, values in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ShapeError(f"the arrays need one length, but have {lengths}")
    return max(lengths.values(), default=0)


def split(arrays: Mapping[str, Any], size: int) -> Iterator[dict[str, Array]]:
    """Batches of `size` items. Zeros fill up the last."""
    for start in range(0, item_count(arrays), size):
        yield {name: _padded(values[start : start + size], size) for name, values in arrays.items()}


class Collector:
    """Copies the named blobs batch by batch, and joins them without the padding."""

    def __init__(self, names: Iterable[str], items: int, batch_size: int) -> None:
        self._rows: dict[str, list[Array]] = {name: [] for name in names}
        self._remaining, self._batch_size = items, batch_size

    def add(self, blobs: Mapping[str, Array]) -> None:
        padded = self._remaining < self._batch_size
        for name, values in blobs.items():
            if not values.ndim:
                raise TypeError(f"{name!r} is a scalar, with no items to collect; use forward")
            if padded and len(values) != self._batch_size:
                raise ShapeError(
                    f"{name!r} has shape {values.shape}, not one row an item, so the padding of "
                    f"the last batch cannot be removed; give a multiple of {self._batch_size} items"
                )
            self._rows[name].extend((values[: self._remaining] if padded else values).copy())
        self._remaining -= self._batch_size

    def joined(self) -> dict[str, Array]:
        return {name: _stack(rows) for name, rows in self._rows.items()}


def _padded(items: Any, size: int) -> Array:
    values = np.asarray(items)
    if len(values) == size:
        return values
    return np.concatenate([values, np.zeros((size - len(values), *values.shape[1:]))])


def _stack(rows: list[Array]) -> Array:
    """Rows of several shapes, such as detections, make an array of objects."""
    if len({row.shape for row in rows}) > 1:
        return np.fromiter(rows, object, len(rows))
    return np.array(rows)
