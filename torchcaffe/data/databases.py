"""LMDB and LevelDB, as ordered keys and values. Reading never writes into the user's folder."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.extras import require
from ..errors import FormatError, UsageError
from ..formats.files import FilePath, missing_file
from .leveldb_store import LevelDbStore
from .lmdb_store import LmdbStore
from .store import CHANGED, CHUNK_BYTES, Record, Store

Put = Callable[[bytes, bytes], object]

BACKENDS = ("lmdb", "leveldb")
_MARKERS = {"lmdb": "data.mdb", "leveldb": "CURRENT"}
_STORES: dict[str, Callable[[Path, Store | None], Store]] = {
    "lmdb": LmdbStore,
    "leveldb": LevelDbStore,
}


class Database:
    """Gives the records that were there when it was opened, in any process, or raises."""

    def __init__(self, path: FilePath, backend: str) -> None:
        self.name, self.folder, self._backend = str(path), Path(path).absolute(), backend
        self._store: Store | None = None
        self._fingerprint: bytes | None = None
        with self._reading() as store:
            self._fingerprint = store.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_store": None}

    def records(self) -> Iterator[Record]:
        """One pass, in key order."""
        start, count = None, 0
        while True:
            with self._reading() as store:
                chunk, start = store.chunk(start)
                count += len(chunk)
                _check_count(store, count, whole=start is None)
            yield from chunk
            if start is None:
                return

    def endless_records(self) -> Iterator[Record]:
        """One pass after another."""
        while True:
            records = self.records()
            if (first := next(records, None)) is None:
                raise FormatError(f"{self.name}: this database is empty; make it again")
            yield first
            yield from records

    def keys(self) -> list[bytes]:
        with self._reading() as store:
            keys = store.keys()
            _check_count(store, len(keys), whole=True)
            return keys

    def values(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._reading() as store:
            values = store.values(keys)
            if None in values:
                raise FormatError(f"it has no key {keys[values.index(None)]!r}")
            return [value for value in values if value is not None]

    @contextmanager
    def _reading(self) -> Iterator[Store]:
        try:
            yield self._current()
            self._current()  # it may have changed meanwhile
        except (FormatError, OSError) as error:
            raise FormatError(f"{self.name}: cannot read this database: {error}") from None

    def _current(self) -> Store:
        if self._store is None or self._store.is_stale():
            store = _STORES[self._backend](self.folder, self._store)
            if self._fingerprint not in (None, store.fingerprint):
                raise FormatError(CHANGED)
            self._store = store
        return self._store


def _check_count(store: Store, count: int, whole: bool) -> None:
    """Damage can make a cursor end early, or go round."""
    if store.length is not None and (count != store.length if whole else count > store.length):
        raise FormatError(
            f"it is damaged: {count} records were found, not {store.length}; copy or make it again"
        )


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
    return Database(path, (backend or found[0]).lower())


@contextmanager
def new_database(path: FilePath, backend: str) -> Iterator[Put]:
    """Give a function that stores a key and its value. The folder appears only on success."""
    target = Path(path)
    if target.exists() or target.is_symlink():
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
        if pending_bytes >= CHUNK_BYTES:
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
