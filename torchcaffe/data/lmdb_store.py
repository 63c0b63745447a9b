"""Reads an LMDB through a child process.

liblmdb trusts the file, so damage kills the process that reads it. And lmdb opens a database only
once in a process, which must be left to the user's script.
"""

import mmap
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, Any

from ..core.extras import require
from ..errors import FormatError
from . import lmdb_reader
from .open_file import OpenFile
from .store import CHANGED, CHUNK_BYTES, CHUNK_RECORDS, Record, digest

_Request = tuple[object, ...]


class LmdbStore:
    """Like Caffe, it keeps to the file that it opened. `previous` is the one that went stale."""

    def __init__(self, folder: Path, previous: object = None) -> None:
        packages = Path(require("lmdb", "lmdb").__file__).parents[1]
        # While the file is open, one that replaces it cannot get its inode.
        self.file: OpenFile = OpenFile(os.open(folder / "data.mdb", os.O_RDONLY))
        status = self.file.stat()
        if isinstance(previous, LmdbStore) and not os.path.samestat(previous.file.stat(), status):
            raise FormatError(CHANGED)
        self._stamp, self._process = status.st_mtime_ns, os.getpid()
        self._commit: int | None = None
        self._pending: _Request | None = None
        self._asking, self._answers = threading.Lock(), _scratch_file()
        self._answers.truncate(1)  # an empty file cannot be mapped
        self._map = mmap.mmap(self._answers.fileno(), 0)
        command = [sys.executable, "-I", "-S", lmdb_reader.__file__, str(folder), str(packages)]
        # In a session of its own, the terminal's Ctrl-C does not reach it.
        self._reader: Any = Popen(
            command, stdin=PIPE, stdout=self._answers, stderr=PIPE, start_new_session=True
        )
        self._stop = weakref.finalize(self, _stop, self._reader, self._answers)
        self.length, pages = self._ask(("describe", status.st_size))
        first, _ = self._ask(_chunk_from(None))
        self.fingerprint = digest(first) + b"%a" % [self.length, pages, self._commit]

    def is_stale(self) -> bool:
        return (
            self._process != os.getpid()
            or self._reader.poll() is not None
            or self._stamp != self.file.stat().st_mtime_ns
        )

    def chunk(self, start: bytes | None) -> tuple[list[Record], bytes | None]:
        records, following = self._ask(_chunk_from(start), read_ahead=True)
        return records, following

    def keys(self) -> list[bytes]:
        return list(self._ask(("keys",)))

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return list(self._ask(("values", keys)))

    def _ask(self, request: _Request, read_ahead: bool = False) -> Any:
        with self._asking:
            if not self._stop.alive:
                raise FormatError("another thread's read of it has just failed")
            try:
                if self._pending != request:
                    if self._pending:
                        self._receive()
                    self._send(request)
                answer = self._receive()
                if read_ahead:
                    self._send(_chunk_from(answer[1]))
            except BaseException:  # after Ctrl-C, say, this answer must not pass for the next
                self._stop()
                raise
            return answer

    def _send(self, request: _Request) -> None:
        self._pending = request
        with suppress(BrokenPipeError):  # _receive tells why
            pickle.dump(request, self._reader.stdin)
            self._reader.stdin.flush()

    def _receive(self) -> Any:
        last = b""
        # Past the buffer, whose lock a fork by another thread would leave held.
        while not (line := self._reader.stderr.raw.readline()).startswith(lmdb_reader.DONE):
            if not line:
                reason = os.fsdecode(last).strip() or f"lmdb ended with code {self._reader.wait()}"
                raise FormatError(
                    f"data.mdb may be damaged or cut off ({reason}); copy or make it again"
                )
            last = line
        commit = int(line.removeprefix(lmdb_reader.DONE))
        if self._commit not in (None, commit):
            raise FormatError(CHANGED)
        self._commit, self._pending = commit, None
        if len(self._map) < self._map.size():
            self._map = mmap.mmap(self._answers.fileno(), 0)
        return pickle.loads(self._map)


def _chunk_from(start: bytes | None) -> _Request:
    return "chunk", start, CHUNK_BYTES, CHUNK_RECORDS


def _scratch_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # in memory, so that a full or slow disk does not matter
        return os.fdopen(os.memfd_create("torchcaffe-lmdb"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _stop(reader: "Popen[bytes]", answers: IO[bytes]) -> None:
    """In a forked process, Popen finds that the reader is not its child, and leaves it be."""
    with suppress(BrokenPipeError), answers, reader:
        reader.kill()
