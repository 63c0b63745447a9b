"""Keeps Python's cycle collector from walking a net again and again while that is being built."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def paused_collection() -> Iterator[None]:
    """Otherwise the time to build grows faster than the number of layers."""
    global _is_paused
    was_enabled = gc.isenabled()
    _is_paused |= was_enabled
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


if sys.platform != "win32":  # a Python layer's setup may fork a process that never returns
    os.register_at_fork(after_in_child=_resume)
