"""A random order of any length that takes no memory."""

from collections.abc import Iterator

import numpy as np

_ROUNDS, _CHUNK = 8, 4096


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
