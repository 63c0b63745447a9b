"""The program that reads an LMDB for LmdbStore. It imports only lmdb, so that it starts at once.

Requests come pickled on stdin. Each answer replaces the last in stdout, a file that both sides map,
as a pipe is three times slower. Then stderr gets DONE and the latest commit's number; or it gets
the reason, and the program ends.
"""

import mmap
import os
import pickle
import sys
from collections.abc import Sequence
from itertools import count
from typing import Any

DONE = b"="
_REQUESTS_PER_MAP = 16


class _Reader:
    """Values stay in lmdb's map until they are sent, and arrive as bytes."""

    def __init__(self, env: Any, transaction: Any) -> None:
        self._env, self._transaction = env, transaction

    def describe(self, file_size: int) -> tuple[int, int]:
        """How many records and pages there are."""
        pages, stat = self._env.info()["last_pgno"] + 1, self._env.stat()
        if file_size < pages * stat["psize"]:
            if file_size % stat["psize"]:
                raise ValueError("it ends within a page")
            # Free pages at the end need not be there. Find out now whether others are missing.
            for _, value in self._transaction.cursor():
                bytes(value[-1:])
        return stat["entries"], pages

    def chunk(self, start: bytes | None, most_bytes: int, most: int) -> tuple[Any, bytes | None]:
        cursor = self._transaction.cursor()
        keys: list[bytes] = []
        values: list[pickle.PickleBuffer] = []
        size = 0
        for key, value in cursor if start is None or cursor.set_key(start) else ():
            keys.append(bytes(key))
            if size >= most_bytes or len(values) == most:
                break
            values.append(pickle.PickleBuffer(value))
            size += len(value)
        records = list(zip(_in_order(keys), values, strict=False))
        return records, keys[-1] if len(keys) > len(values) else None

    def keys(self) -> list[bytes]:
        return _in_order(list(map(bytes, self._transaction.cursor().iternext(values=False))))

    def values(self, keys: Sequence[bytes]) -> list[pickle.PickleBuffer | None]:
        found = map(self._transaction.get, keys)
        return [None if value is None else pickle.PickleBuffer(value) for value in found]


def _in_order(keys: list[bytes]) -> list[bytes]:
    """LMDB sorts keys from their first byte, or integer and reversed keys from their last."""
    if len(set(keys)) < len(keys) or (
        keys != sorted(keys) and keys != sorted(keys, key=lambda key: key[::-1])
    ):
        raise ValueError("its keys repeat, or are out of order")
    return keys


def _serve(folder: str, packages: str) -> None:
    sys.path.append(packages)
    import lmdb

    env = lmdb.open(folder, readonly=True, lock=False)
    answers = mmap.mmap(1, 0)
    for number in count(1):
        request, *arguments = pickle.load(sys.stdin.buffer)
        with env.begin(buffers=True) as transaction:
            answer = getattr(_Reader(env, transaction), request)(*arguments)
            try:
                answers.seek(0)
                pickle.dump(answer, answers, protocol=5)
            except ValueError:  # the longest so far, so the file must grow
                sys.stdout.buffer.seek(0)
                pickle.dump(answer, sys.stdout.buffer, protocol=5)
                sys.stdout.buffer.flush()
                answers = mmap.mmap(1, 0)
        os.write(2, DONE + b"%d\n" % env.info()["last_txnid"])
        if number % _REQUESTS_PER_MAP == 0:
            env.set_mapsize(env.info()["map_size"])  # a new map, so that pages do not pile up


if __name__ == "__main__":
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _serve(*sys.argv[1:])
