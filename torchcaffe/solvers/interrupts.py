"""Keeps Python's signal handlers, such as Ctrl-C's, from running in the middle of an update."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# Those that people and job schedulers send to stop a run, or to have it saved.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def holding_signals(patience: float = float("inf")) -> Iterator[None]:
    """Run their handlers after the block, as pycaffe does after a call into C++.

    A signal that is sent again more than `patience` seconds later is not held, to end a hang.
    """
    if threading.current_thread() is not threading.main_thread():  # only there do handlers run
        yield
        return
    found: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
    handlers = {number: handler for number, handler in found.items() if callable(handler)}
    held: dict[int, float] = {}
    holder: int | None = os.getpid()  # a child that is forked meanwhile holds nothing

    def hold(number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if holder != os.getpid() or now - held.setdefault(number, now) > patience:
            held.pop(number, None)
            handlers[number](number, frame)

    def put_back() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        try:
            put_back()
        except BaseException:  # from a handler that was already back
            put_back()
            raise
        finally:
            holder = None
        with ExitStack() as stack:  # each runs, even if an earlier one raises
            for number in reversed(held):
                stack.callback(handlers[number], number, None)
