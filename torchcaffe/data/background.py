"""Work on other threads.

No thread waits for work: each ends when it has none. So nothing is left to stop at exit, a fork
loses no thread, and a script may go on after its main thread has returned, which
concurrent.futures does not allow.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import h5py  # noqa: F401 (its fork handler takes a lock that a batch needs, so must run after ours)

from ..errors import UsageError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_WORKERS = 16  # by default; more would mostly wait for Python's lock
_SECONDS_BEFORE_FORK = 30


class Prefetcher(Generic[_Item]):
    """Keeps `depth` items of an endless series ready.

    The series may yield an error, and is then asked again by the next `take`. One that it raises
    is final.
    """

    def __init__(self, items: Iterator[_Item | Exception], depth: int) -> None:
        self._items, self._depth = items, depth
        self._ready: deque[_Item] = deque()
        self._error: BaseException | None = None
        self._error_is_final = False
        self._forget_threads()
        with _forking:
            _prefetchers.add(self)

    def take(self) -> _Item:
        with self._changed:
            if not self._ready and not self._error_is_final:
                self._error = None  # its cause may have been mended since
            self._start_filling()
            self._changed.wait_for(lambda: self._ready or self._error)
            if self._error and not self._ready:
                raise self._error
            item = self._ready.popleft()
            self._start_filling()
            return item

    def go_on_in_child(self, was_paused: bool) -> None:
        self._forget_threads()
        if not was_paused:
            self._error_is_final = True
            self._error = UsageError(
                "this process was forked in the middle of a slow read; make the net after the fork"
            )

    def _forget_threads(self) -> None:
        self._changed, self.advancing = threading.Condition(), threading.Lock()
        self._filling = False

    def _start_filling(self) -> None:
        """A thread takes time to start, so it waits until there is room for two items."""
        if len(self._ready) < max(1, self._depth - 1) and not (self._filling or self._error):
            if _start(self._fill, "torchcaffe-prefetch"):
                self._filling = True
            else:
                self._advance()

    def _fill(self) -> None:
        while True:
            with self._changed:
                if self._error or len(self._ready) >= self._depth:
                    self._filling = False
                    return
            self._advance()

    def _advance(self) -> None:
        with self.advancing:
            item: _Item | BaseException
            try:
                item, final = next(self._items), False
            except BaseException as error:
                item, final = error, True
            with self._changed:
                if isinstance(item, BaseException):
                    self._error, self._error_is_final = item, final
                else:
                    self._ready.append(item)
                self._changed.notify_all()


_prefetchers: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()
_paused: list[Prefetcher[Any]] = []
_forking = threading.RLock()


def _pause() -> None:
    """A series can go on in the child only if the fork comes between two of its items."""
    _forking.acquire()
    for prefetcher in _prefetchers:
        if prefetcher.advancing.acquire(timeout=_SECONDS_BEFORE_FORK):
            _paused.append(prefetcher)


def _resume() -> None:
    while _paused:
        _paused.pop().advancing.release()
    _forking.release()


def _resume_in_child() -> None:
    global _forking
    for prefetcher in _prefetchers:
        prefetcher.go_on_in_child(was_paused=prefetcher in _paused)
    _paused.clear()
    _forking = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)


def default_workers() -> int:
    """One for each processor that this process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MOST_WORKERS, usable or 1)


def in_parallel(
    function: Callable[[_Item], _Result], items: Sequence[_Item], workers: int | None = None
) -> list[_Result]:
    """A `map` on several threads. OpenCV and NumPy work without Python's lock."""
    count = min(workers or default_workers(), len(items))
    if count <= 1:
        return list(map(function, items))
    waiting = deque(enumerate(items))
    results: dict[int, _Result] = {}
    errors: dict[int, Exception] = {}

    def work() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:
                errors[index] = error

    threads = [_start(work, "torchcaffe-decode") for _ in range(count - 1)]
    work()
    for thread in filter(None, threads):
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def _start(work: Callable[[], None], name: str) -> threading.Thread | None:
    """None if no thread is to be had: at a limit, or in Python 3.12 once the main one has ended."""
    thread = threading.Thread(target=work, name=name, daemon=False)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
