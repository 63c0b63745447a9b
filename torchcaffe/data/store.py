"""What the readers of LMDB and LevelDB have in common."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Protocol

Record = tuple[bytes, bytes]

CHUNK_BYTES, CHUNK_RECORDS = 2**22, 1000
CHANGED = (
    "it was changed or replaced while it was being read; write under another name, or make the "
    "net or dataset again"
)


class Store(Protocol):
    """One opening of a database. Its FormatErrors leave the database's name out."""

    fingerprint: bytes  # the same in another opening of the same records
    length: int | None  # how many records it says that it has

    def is_stale(self) -> bool:
        """Whether the database must be opened again before more is read."""

    def chunk(self, start: bytes | None) -> tuple[list[Record], bytes | None]:
        """Some records from key `start` on, or from the first, and the key after them."""

    def keys(self) -> list[bytes]: ...

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]: ...


def first_chunk(records: Iterable[Record]) -> tuple[list[Record], bytes | None]:
    chunk: list[Record] = []
    size = 0
    for key, value in records:
        if size >= CHUNK_BYTES or len(chunk) == CHUNK_RECORDS:
            return chunk, key
        chunk.append((key, value))
        size += len(value)
    return chunk, None


def digest(records: Iterable[Record]) -> bytes:
    return hashlib.sha256(b"".join(chain.from_iterable(records))).digest()
