"""Reading a file by offset."""

import os
import threading
import weakref


class OpenFile:
    """Owns a descriptor. Reads use no position, which forked processes would share."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._seeking = descriptor, threading.Lock()
        weakref.finalize(self, os.close, descriptor).atexit = False

    def stat(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._descriptor, size, offset)
        with self._seeking:  # Windows, which does not fork
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.read(self._descriptor, size)
