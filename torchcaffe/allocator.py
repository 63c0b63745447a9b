"""Keeps the C library from handing activations back to the system between layers.

glibc maps each large block afresh, and returns freed memory early. The page faults that follow
can take as long as the arithmetic.
"""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED, _MOST_KEPT = 2**28, 2**30
_USERS_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES")
_CHANGES_BETWEEN_TRIMS = 32


class SizeWatch:
    """A net tells it the shapes of its inputs, before each pass on the CPU."""

    def __init__(self) -> None:
        self._shapes: object = None
        self._changes = 0

    def note(self, shapes: object) -> None:
        if (glibc := _tuned_glibc()) and shapes != self._shapes:
            self._shapes, self._changes = shapes, self._changes + 1
            # oneDNN caches small objects for each size, which leave ever more holes in the heap.
            if self._changes % _CHANGES_BETWEEN_TRIMS == 0:
                glibc.malloc_trim(0)


@cache
def _tuned_glibc() -> ctypes.CDLL | None:
    """None for another C library, or where the user has tuned it."""
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USERS_SETTINGS):
        return None
    glibc = ctypes.CDLL(None)
    # Before 2.35, it refuses more than 32 MB.
    if any(glibc.mallopt(_M_MMAP_THRESHOLD, size) for size in (_LARGEST_REUSED, 2**25)):
        glibc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
    return glibc
