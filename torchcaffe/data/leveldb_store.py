"""Reads a LevelDB. Opening one locks and rewrites it, so each process opens a stand-in folder."""

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from ..core.extras import require
from ..errors import FormatError
from .open_file import OpenFile
from .store import CHANGED, Record, digest, first_chunk

_OPEN_FILES = 74  # open tables are mapped into memory; LevelDB allows no fewer than this
_WATCHED_TABLES = 64
_TABLES = (".sst", ".ldb")
_UNFORKED = os.getpid()


class LevelDbStore:
    """`previous` is the opening that went stale, perhaps in the process that forked this one."""

    length: int | None = None

    def __init__(self, folder: Path, previous: object = None) -> None:
        self._plyvel = require("plyvel", "leveldb")
        self.process = os.getpid()
        earlier = previous if isinstance(previous, LevelDbStore) else None
        self.held: OpenFile | None = earlier.held if earlier else _hold(folder)
        if self.held and not os.path.samestat(self.held.stat(), folder.stat()):
            raise FormatError(CHANGED)
        files = sorted(folder.iterdir(), key=lambda file: (len(file.name), file.name))
        tables = [file for file in files if file.suffix in _TABLES]
        self._watched = tables[:: len(tables) // _WATCHED_TABLES + 1]
        self._stamps = list(map(_stamp, self._watched))

        # Inside its parent's, what a killed worker leaves goes with the dataset.
        nested = earlier and earlier.process != self.process and earlier.stand_in.is_dir()
        within = earlier.stand_in if earlier and nested else None
        self.stand_in: Path = Path(tempfile.mkdtemp(prefix="torchcaffe-leveldb-", dir=within))
        self._opened: list[Any] = []
        # Unlike weakref.finalize, this runs when a DataLoader's worker ends, and only in its owner.
        Finalize(self, _discard, (self._opened, self.stand_in), exitpriority=0)
        _fill(self.stand_in, files)
        with self._reading():
            # Without the checks, a damaged part of the log is dropped in silence.
            database = self._plyvel.DB(
                str(self.stand_in), max_open_files=_OPEN_FILES, paranoid_checks=True
            )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(database))  # see _discard
        self._opened.append(database)
        with self._cursor() as cursor:
            cursor.seek_to_last()
            last = [cursor.item()] if cursor.valid() else []
        self.fingerprint = digest(self.chunk(None)[0] + last) + self._write_count()

    def is_stale(self) -> bool:
        return (
            self.process != os.getpid()
            or self._stamps != list(map(_stamp, self._watched))
            or not self.stand_in.is_dir()
        )

    def chunk(self, start: bytes | None) -> tuple[list[Record], bytes | None]:
        with self._cursor() as cursor:
            return first_chunk(_records(cursor, start))

    def keys(self) -> list[bytes]:
        with self._cursor() as cursor:
            return [key for key, _ in _records(cursor, None)]

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._reading():
            return [self._opened[0].get(key, verify_checksums=True) for key in keys]

    def _write_count(self) -> bytes:
        """How many writes the database has had: an empty batch is logged under the next number."""
        with self._reading():
            self._opened[0].write_batch().write()
        logs = self.stand_in.glob("*.log")
        return max(logs, key=lambda log: int(log.stem)).read_bytes()

    @contextmanager
    def _cursor(self) -> Iterator[Any]:
        # The plain iterator takes a damaged last block for the end.
        with (
            self._reading(),
            self._opened[0].raw_iterator(verify_checksums=True, fill_cache=False) as cursor,
        ):
            yield cursor

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._plyvel.Error as error:
            (reason,) = error.args
            raise FormatError(
                f"{os.fsdecode(reason)}; copy or make the database again, unless "
                f"{tempfile.gettempdir()} is full"
            ) from None


def _records(cursor: Any, start: bytes | None) -> Iterator[Record]:
    cursor.seek(start or b"")
    while cursor.valid():
        yield cursor.item()
        cursor.next()


def _hold(folder: Path) -> OpenFile | None:
    """While the folder is open, one that replaces it cannot get its inode."""
    return OpenFile(os.open(folder, os.O_RDONLY)) if os.name == "posix" else None


def _stamp(table: Path) -> tuple[int, ...] | None:
    with suppress(FileNotFoundError):
        status = table.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _fill(stand_in: Path, files: Sequence[Path]) -> None:
    """Links to the tables and logs, which LevelDB only reads, and copies of the small files."""
    # New tables are numbered after the logs. So the logs come after every linked table.
    numbers = count(1 + max((int(f.stem) for f in files if f.stem.isdecimal()), default=0))
    (stand_in / f"{next(numbers):06d}.log").touch()
    for file in files:
        if file.suffix in _TABLES:
            (stand_in / file.name).symlink_to(file)
        elif file.suffix == ".log" and file.stem.isdecimal():
            (stand_in / f"{next(numbers):06d}.log").symlink_to(file)
        elif file.name.startswith(("CURRENT", "MANIFEST-")):
            shutil.copyfile(file, stand_in / file.name)


def _discard(opened: list[Any], stand_in: Path) -> None:
    # A database closes with its last reference, and then waits for LevelDB's own thread. A forked
    # process does not have that thread, so there one reference stays, even at exit.
    if opened and os.getpid() == _UNFORKED:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(opened[0]))
    opened.clear()
    shutil.rmtree(stand_in, ignore_errors=True)
