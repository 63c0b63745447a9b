"""Text files with an image's path and its label on each line."""

import os
import re
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import FormatError, warn
from ..formats.files import FilePath, missing_file
from .lists import KEEP_BYTES, listed_lines
from .open_file import OpenFile

# Caffe takes a label's leading digits, so only zeros may follow them, as in 3.0 or 3.00e+00.
_INTEGER = re.compile(rb"([+-]?0*\d{1,10})(\.0*)?([eE][+-]?0+)?")
_PLACE = struct.Struct("=QIi")  # of a path: its offset and size, and its label


class Entry(NamedTuple):
    path: str
    label: int


class ImageList:
    """Checks every line, and keeps none in memory: temporary files hold the paths and labels."""

    def __init__(self, path: FilePath) -> None:
        if not Path(path).exists():
            raise missing_file(path)
        self._length, offset = 0, 0
        first_lines: dict[bool, int] = {}  # with a label, and without
        with tempfile.TemporaryFile() as paths, tempfile.TemporaryFile() as places:
            for number, line in listed_lines(path):
                name, *last = line.encode(errors=KEEP_BYTES).rsplit(None, 1)
                label = _label(last[0], f"{path}:{number}") if last else 0
                first_lines.setdefault(bool(last), number)
                if len(first_lines) > 1:
                    raise FormatError(
                        f"{path}:{first_lines[False]}: this line has no label, but line "
                        f"{first_lines[True]} has one; give every image a label"
                    )
                places.write(_PLACE.pack(offset, len(name), label))
                offset += paths.write(name)
                self._length += 1
            self._paths, self._places = (OpenFile(os.dup(f.fileno())) for f in (paths, places))
        if not self._length:
            raise FormatError(f"{path}: this list is empty; write a path and a label on each line")
        if False in first_lines:
            warn(f"{path}: this list has no labels; each image gets 0")

    def __len__(self) -> int:
        return self._length

    def entries(self, indices: Iterable[int]) -> Iterator[Entry]:
        for index in indices:
            offset, size, label = _PLACE.unpack(self._places.read(index * _PLACE.size, _PLACE.size))
            yield Entry(self._paths.read(offset, size).decode(errors=KEEP_BYTES), label)


def _label(word: bytes, place: str) -> int:
    found = _INTEGER.fullmatch(word) if len(word) < 100 else None
    if not found or not -(2**31) <= int(found[1]) < 2**31:
        raise FormatError(
            f"{place}: the line ends in {word[:40].decode(errors='replace')!r}; it needs an "
            "image's path, a space and a 32-bit integer in plain digits. Give labels of another "
            "kind through HDF5Data"
        )
    return int(found[1])
