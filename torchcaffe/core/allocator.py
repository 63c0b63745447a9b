"""Keeps the C library from handing activations back to the system between layers.

glibc maps each large block afresh, and returns freed memory early. The page faults that follow
can take as long as the arithmetic. The settings are the whole process's, so only our commands and
a user's own call change them.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED, _MOST_KEPT = 2**28, 2**30
_USERS_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES")
_CHANGES_BETWEEN_TRIMS = 32

_tuned_glibc: ctypes.CDLL | None = None


def tune_allocator() -> bool:
    """Have malloc keep freed memory for reuse, which speeds nets up on the CPU.

    It holds for the whole process, and cannot be undone. Returns whether it took effect: it does
    nothing without glibc, or where the environment tunes malloc.
    """
    global _tuned_glibc
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USERS_SETTINGS):
        return False
    glibc = ctypes.CDLL(None)
    # Before 2.35, it refuses more than 32 MB.
    if any(glibc.mallopt(_M_MMAP_THRESHOLD, size) for size in (_LARGEST_REUSED, 2**25)):
        glibc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
        _tuned_glibc = glibc
    return _tuned_glibc is not None


class SizeWatch:
    """A net tells it the shapes of its inputs, before each pass on the CPU."""

    def __init__(self) -> None:
        self._shapes: object = None
        self._changes = 0

    def note(self, shapes: object) -> None:
        if _tuned_glibc and shapes != self._shapes:
            self._shapes, self._changes = shapes, self._changes + 1
            # oneDNN caches small objects for each size, which leave ever more holes in the heap.
            if self._changes % _CHANGES_BETWEEN_TRIMS == 0:
                _tuned_glibc.malloc_trim(0)
