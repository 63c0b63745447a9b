"""Reads the B-tree in an LMDB's data.mdb.

liblmdb trusts the file, so damage kills the process, and its binding opens a database only once in
a process. Plain reads of one descriptor have neither fault, and memory does not grow with them.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import FormatError
from .open_file import OpenFile
from .store import Record, digest, first_chunk

_MAGIC = 0xBEEFC0DE
_HEADER_BYTES = {1: 16, 3: 24}  # of a page, by the format's version: LMDB 0.9 and 1.0
_META = struct.Struct("=II16xI48xHH24xQQQQ")
_NODE = struct.Struct("=IHH")  # a value's size, flags, the key's size
_NUMBER = struct.Struct("=Q")
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4  # kinds of page
_BIG = 1  # a node whose value is in overflow pages
_BACKWARD_KEYS = 0x02 | 0x08  # reversed and integer keys, which compare from their last byte
_DEEPEST = 32
_CUT_OFF = "data.mdb is cut off; copy or make the database again"


class _Meta(NamedTuple):
    """Each of the first two pages describes a commit."""

    magic: int
    version: int
    page_size: int
    flags: int
    depth: int
    entries: int
    root: int
    last_page: int
    transaction: int


class LmdbStore:
    """Like Caffe, it keeps to the file and the commit that it opened."""

    def __init__(self, folder: Path, previous: object = None) -> None:
        self._file = OpenFile(
            os.open(folder / "data.mdb", os.O_RDONLY | getattr(os, "O_BINARY", 0))
        )
        self._stamp = self._file.stat().st_mtime_ns
        self._header, self._meta_offset, self._meta = self._latest_commit()
        # LMDB 1.0 counts a node's place from the header's end, and pads keys to an even size.
        self._base, self._padding = (0, 0) if self._meta.version == 1 else (self._header, 1)
        self._size = self._file.stat().st_size
        if self._size < (self._meta.last_page + 1) * self._meta.page_size:
            # Free pages at the end need not be there. Find out now whether others are missing.
            for _, page, node in self._leaves():
                self._locate(page, node)
        self.fingerprint = self._fingerprint()

    def is_stale(self) -> bool:
        # A writer reuses a commit's pages only after it has overwritten that commit's meta page.
        if self._read_meta(self._meta_offset) != self._meta:
            return True
        stamp = self._file.stat().st_mtime_ns
        if stamp != self._stamp and self._fingerprint() != self.fingerprint:
            return True
        self._stamp = stamp
        return False

    def chunk(self, start: bytes | None) -> tuple[list[Record], bytes | None]:
        leaves = self._leaves(start)
        return first_chunk((key, self._value(page, node)) for key, page, node in leaves)

    def keys(self) -> list[bytes]:
        return [key for key, _, _ in self._leaves()]

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for key in keys:
            found = next(self._leaves(key), None)
            values.append(self._value(*found[1:]) if found and found[0] == key else None)
        return values

    def _fingerprint(self) -> bytes:
        return _META.pack(*self._meta) + digest(self.chunk(None)[0])

    def _latest_commit(self) -> tuple[int, int, _Meta]:
        for version, header in _HEADER_BYTES.items():
            first = self._read_meta(header)
            if first[:2] == (_MAGIC, version) and 512 <= first.page_size <= 2**16:
                second = self._read_meta(first.page_size + header)
                latest = max(first, second, key=lambda meta: meta.transaction)
                if second[:3] != first[:3] or latest.depth > _DEEPEST:
                    raise _damaged(1)
                return header, header + first.page_size * (latest is second), latest
        raise FormatError("data.mdb is damaged, or not a 64-bit LMDB; copy or make it again")

    def _read_meta(self, offset: int) -> _Meta:
        return _Meta(*_META.unpack(self._file.read(offset, _META.size).ljust(_META.size, b"\0")))

    def _leaves(self, start: bytes | None = None) -> Iterator[tuple[bytes, bytes, int]]:
        """Each key from `start` on, with its page and its node's place in that."""
        if not (self._meta.depth or self._meta.entries):
            return
        before = None
        for number, page, nodes in self._leaf_pages(self._meta.root, self._meta.depth, start):
            for node in nodes:
                order = self._order(key := _key(page, node))
                if before is not None and order <= before:
                    raise _damaged(number)
                before = order
                yield key, page, node

    def _leaf_pages(
        self, number: int, depth: int, start: bytes | None
    ) -> Iterator[tuple[int, bytes, Sequence[int]]]:
        page = self._pages(number, _BRANCH if depth > 1 else _LEAF, self._meta.page_size)
        nodes, first = self._nodes(number, page), 0

        def order(node: int) -> bytes:
            return self._order(_key(page, node))

        if depth <= 1:
            first = 0 if start is None else bisect_left(nodes, self._order(start), key=order)
            yield number, page, nodes[first:]
            return
        if start is not None:  # a branch's first key does not count
            first = bisect_right(nodes, self._order(start), 1, key=order) - 1
        for node in nodes[first:]:
            low, high, _ = _NODE.unpack_from(page, node)
            yield from self._leaf_pages(low | high << 32, depth - 1, start)
            start = None

    def _order(self, key: bytes) -> bytes:
        return key[::-1] if self._meta.flags & _BACKWARD_KEYS else key

    def _nodes(self, number: int, page: bytes) -> Sequence[int]:
        end, lowest = (self._base + n for n in struct.unpack_from("=HH", page, self._header - 4))
        if not self._header < end <= lowest <= len(page) or end % 2:
            raise _damaged(number)
        nodes = memoryview(page)[self._header : end].cast("H").tolist()
        nodes = [self._base + node for node in nodes] if self._base else nodes
        if min(nodes) != lowest or max(nodes) > len(page) - _NODE.size:
            raise _damaged(number)
        return nodes

    def _value(self, page: bytes, node: int) -> bytes:
        start, size, overflow = self._locate(page, node)
        if overflow is None:
            return page[start : start + size]
        return self._pages(overflow, _OVERFLOW, self._header + size)[self._header :]

    def _locate(self, page: bytes, node: int) -> tuple[int, int, int | None]:
        """Where a value starts in its leaf, its size, and the page that holds it if it is big."""
        size, flags, key_size = _NODE.unpack_from(page, node)
        if flags & ~_BIG:
            raise FormatError(
                "it holds named databases or repeated keys, or is damaged; store one Datum under "
                "each key of the main database"
            )
        start = node + _NODE.size + key_size + (key_size & self._padding)
        if start + (_NUMBER.size if flags else size) > len(page):
            raise _damaged(_NUMBER.unpack_from(page)[0])
        if not flags:
            return start, size, None
        (overflow,) = _NUMBER.unpack_from(page, start)
        self._check_extent(overflow, self._header + size)
        return start, size, overflow

    def _pages(self, number: int, kind: int, size: int) -> bytes:
        """A page starts with its own number, and says its kind."""
        self._check_extent(number, size)
        content = self._file.read(number * self._meta.page_size, size)
        if len(content) < size:
            raise FormatError(_CUT_OFF)
        (flags,) = struct.unpack_from("=H", content, self._header - 6)
        if (*_NUMBER.unpack_from(content), flags & 0x2F) != (number, kind):
            raise _damaged(number)
        return content

    def _check_extent(self, number: int, size: int) -> None:
        if number * self._meta.page_size + size > self._size:
            raise FormatError(_CUT_OFF)


def _key(page: bytes, node: int) -> bytes:
    start = node + _NODE.size
    return page[start : start + _NODE.unpack_from(page, node)[2]]


def _damaged(page: int) -> FormatError:
    return FormatError(f"page {page} of data.mdb is damaged; copy or make the database again")
