"""Random orders: of any length, in no memory; or of an endless series, through a pool."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np

_ROUNDS, _CHUNK = 8, 4096
_Item = TypeVar("_Item")


def shuffled(length: int, rng: np.random.Generator) -> Iterator[int]:
    """Each index below `length` once: those that a Feistel cipher makes of 0, 1, 2, ..."""
    half = max(4, ((length - 1).bit_length() + 1) // 2)
    keys = rng.integers(2**64, size=_ROUNDS, dtype=np.uint64)
    for start in range(0, 4**half, _CHUNK):
        plain = np.arange(start, min(start + _CHUNK, 4**half), dtype=np.uint64)
        left, right = np.divmod(plain, np.uint64(2**half))
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> np.uint64(64 - half))
        indices = left * np.uint64(2**half) + right
        yield from indices[indices < length].tolist()


def pooled(
    items: Iterator[_Item], batch_size: int, batches: int, rng: np.random.Generator
) -> Iterator[_Item]:
    """Cysu's `shuffle_pool_size`, for an endless series.

    So many batches come in order, and fill a pool. Each later one is drawn from the pool, and the
    next items take its places.
    """
    pool = []
    for _ in range(batch_size * batches):
        pool.append(next(items))
        yield pool[-1]
    while True:
        for place in rng.choice(len(pool), batch_size, replace=False):
            yield pool[place]
            pool[place] = next(items)
