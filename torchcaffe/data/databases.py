"""LMDB and LevelDB, as ordered keys and values. Reading never writes into the user's folder."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import FormatError, UsageError
from ..extras import require
from ..formats.files import FilePath, missing_file

Record = tuple[bytes, bytes]
Put = Callable[[bytes, bytes], object]

BACKENDS = ("lmdb", "leveldb")
_MARKERS = {"lmdb": "data.mdb", "leveldb": "CURRENT"}
_CHUNK_BYTES, _CHUNK_RECORDS = 2**22, 1000


class Database:
    def __init__(self, path: FilePath) -> None:
        self.name, self.folder = str(path), Path(path).absolute()

    def records(self) -> Iterator[Record]:
        """One pass, in key order."""
        raise NotImplementedError

    def keys(self) -> list[bytes]:
        raise NotImplementedError

    def values(self, keys: Sequence[bytes]) -> list[bytes]:
        raise NotImplementedError

    def _unreadable(self, reason: object) -> FormatError:
        return FormatError(f"{self.name}: cannot read this database: {reason}")


def open_database(path: FilePath, backend: str | None = None) -> Database:
    """Without `backend`, the folder's content says which it is."""
    if not Path(path).exists():
        raise missing_file(path)
    found = [name for name, marker in _MARKERS.items() if (Path(path) / marker).exists()]
    if not found:
        raise FormatError(
            f"{path}: this is not a database; give the folder that holds an LMDB's data.mdb or a "
            "LevelDB's CURRENT"
        )
    if backend is not None and backend.lower() not in found:
        raise FormatError(
            f"{path}: this database is not {backend.upper()}; set the backend to {found[0].upper()}"
        )
    return _Lmdb(path) if (backend or found[0]).lower() == "lmdb" else _LevelDb(path)


class _Lmdb(Database):
    """Opened for one chunk at a time, so that the pages it maps do not pile up in memory."""

    _one_at_a_time = threading.Lock()  # lmdb lets a process open a database only once

    def records(self) -> Iterator[Record]:
        start: bytes | None = b""
        while start is not None:
            chunk, start = self._chunk(start)
            yield from chunk

    def keys(self) -> list[bytes]:
        with self._transaction() as transaction:
            return list(transaction.cursor().iternext(values=False))

    def values(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._transaction() as transaction:
            return [transaction.get(key) for key in keys]

    def _chunk(self, start: bytes) -> tuple[list[Record], bytes | None]:
        """Some records from key `start` on, and the key after them."""
        chunk: list[Record] = []
        size = 0
        with self._transaction() as transaction:
            cursor = transaction.cursor()
            for key, value in cursor if cursor.set_range(start) else ():
                if size >= _CHUNK_BYTES or len(chunk) == _CHUNK_RECORDS:
                    return chunk, key
                chunk.append((key, value))
                size += len(value)
        return chunk, None

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        lmdb = require("lmdb", "lmdb")
        try:
            with self._one_at_a_time, lmdb.open(str(self.folder), readonly=True, lock=False) as env:
                # Reading past the end of the file would kill the process.
                needed = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
                if (self.folder / "data.mdb").stat().st_size < needed:
                    raise self._unreadable("data.mdb is cut off; copy or make it again")
                with env.begin() as transaction:
                    yield transaction
        except lmdb.Error as error:
            hint = " Close it there first." if "already open" in str(error) else ""
            raise self._unreadable(f"{error}{hint}") from None


if hasattr(os, "register_at_fork"):  # a DataLoader's worker must not inherit an open database
    os.register_at_fork(
        before=_Lmdb._one_at_a_time.acquire,
        after_in_parent=_Lmdb._one_at_a_time.release,
        after_in_child=_Lmdb._one_at_a_time.release,
    )


class _LevelDb(Database):
    """Opening a LevelDB locks and rewrites it, so each process opens a stand-in folder."""

    def __init__(self, path: FilePath) -> None:
        super().__init__(path)
        self._opened: dict[int, Any] = {}  # by process
        self._scratch = tempfile.TemporaryDirectory(
            prefix="torchcaffe-leveldb-", ignore_cleanup_errors=True
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _LevelDb, (self.folder,)

    def records(self) -> Iterator[Record]:
        with self._database() as database:
            # The plain iterator takes a damaged last block for the end.
            cursor = database.raw_iterator(verify_checksums=True, fill_cache=False)
            cursor.seek_to_first()
            while cursor.valid():
                yield cursor.item()
                cursor.next()

    def keys(self) -> list[bytes]:
        return [key for key, _ in self.records()]

    def values(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._database() as database:
            return [database.get(key, verify_checksums=True) for key in keys]

    @contextmanager
    def _database(self) -> Iterator[Any]:
        plyvel = require("plyvel", "leveldb")
        try:
            if os.getpid() not in self._opened:
                # Open tables are mapped into memory; LevelDB allows no fewer than this.
                self._opened[os.getpid()] = plyvel.DB(self._stand_in(), max_open_files=74)
            yield self._opened[os.getpid()]
        except plyvel.Error as error:
            raise self._unreadable(error) from None

    def _stand_in(self) -> str:
        """Links to the tables, which LevelDB never changes, and copies of the small files."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        files = sorted(self.folder.iterdir(), key=lambda file: (len(file.name), file.name))
        # New tables are numbered after the logs. So the logs come after every linked table.
        numbers = count(1 + max((int(f.stem) for f in files if f.stem.isdecimal()), default=0))
        (folder / f"{next(numbers):06d}.log").touch()
        for file in files:
            if file.suffix in (".sst", ".ldb"):
                (folder / file.name).symlink_to(file)
            elif file.suffix == ".log" and file.stem.isdecimal():
                shutil.copyfile(file, folder / f"{next(numbers):06d}.log")
            elif file.name.startswith(("CURRENT", "MANIFEST-")):
                shutil.copyfile(file, folder / file.name)
        return str(folder)


@contextmanager
def new_database(path: FilePath, backend: str) -> Iterator[Put]:
    """Give a function that stores a key and its value. The folder appears only on success."""
    target = Path(path)
    if target.exists():
        raise UsageError(f"{path}: this already exists; remove it, or choose another name")
    if not target.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    with tempfile.TemporaryDirectory(prefix=".", suffix=".tmp", dir=target.parent) as scratch:
        folder = Path(scratch) / "database"
        with (_new_lmdb if backend == "lmdb" else _new_leveldb)(folder, str(path)) as put:
            yield put
        folder.rename(target)


@contextmanager
def _new_lmdb(folder: Path, name: str) -> Iterator[Put]:
    lmdb = require("lmdb", "lmdb")
    pending: list[Record] = []
    pending_bytes = 0

    def commit() -> None:
        nonlocal pending_bytes
        while pending:
            try:
                with env.begin(write=True) as transaction:
                    transaction.cursor().putmulti(pending)
                pending.clear()
            except lmdb.MapFullError:
                env.set_mapsize(2 * env.info()["map_size"])
        pending_bytes = 0

    def put(key: bytes, value: bytes) -> None:
        nonlocal pending_bytes
        if len(key) > env.max_key_size():
            raise UsageError(f"{name}: the key {key!r} is too long for LMDB; shorten the path")
        pending.append((key, value))
        pending_bytes += len(value)
        if pending_bytes >= _CHUNK_BYTES:
            commit()

    try:
        with lmdb.open(str(folder), sync=False) as env:
            yield put
            commit()
            env.sync(True)
    except lmdb.Error as error:
        raise OSError(f"cannot write {name}: {error}") from None


@contextmanager
def _new_leveldb(folder: Path, name: str) -> Iterator[Put]:
    plyvel = require("plyvel", "leveldb")
    try:
        # Uncompressed, since not every Caffe is built with Snappy.
        with plyvel.DB(str(folder), create_if_missing=True, compression=None) as database:
            yield database.put
    except plyvel.Error as error:
        raise OSError(f"cannot write {name}: {error}") from None
