"""Text files with an image's path and its label on each line."""

import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import FormatError, warn
from ..formats.files import FilePath, missing_file

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d{1,9}", re.ASCII)
_OFFSET_BYTES = 8
_KEEP_BYTES = "surrogateescape"  # of a path that is not UTF-8


class Entry(NamedTuple):
    path: str
    label: int


class ImageList:
    """Checks every line, and keeps none in memory: temporary files hold them and their offsets."""

    def __init__(self, path: FilePath) -> None:
        if not Path(path).exists():
            raise missing_file(path)
        self._file, self._offsets = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        for file in (self._file, self._offsets):
            weakref.finalize(self, file.close)
        self._length, offset, cautioned = 0, 0, False
        with Path(path).open(encoding="utf-8-sig", errors=_KEEP_BYTES) as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip("\ufeff").strip():  # lists get joined, each with its BOM
                    entry, label = _split(text)
                    if label != str(entry.label) or "\0" in text:
                        cautioned |= _check_label(f"{path}:{number}", entry, label, cautioned)
                    self._offsets.write(offset.to_bytes(_OFFSET_BYTES, "little"))
                    offset += self._file.write(f"{text}\n".encode(errors=_KEEP_BYTES))
                    self._length += 1
        if not self._length:
            raise FormatError(f"{path}: this list is empty; write a path and a label on each line")

    def __len__(self) -> int:
        return self._length

    def entries(self, indices: Iterable[int]) -> Iterator[Entry]:
        for index in indices:
            self._offsets.seek(index * _OFFSET_BYTES)
            self._file.seek(int.from_bytes(self._offsets.read(_OFFSET_BYTES), "little"))
            yield _split(self._file.readline().decode(errors=_KEEP_BYTES).strip())[0]


def _split(text: str) -> tuple[Entry, str]:
    """The entry, and its label as written. Caffe takes the last word's leading digits."""
    words = text.rsplit(None, 1)
    digits = _INTEGER.match(words[-1])
    return Entry(words[0], int(digits[0]) if digits else 0), "".join(words[1:])


def _check_label(place: str, entry: Entry, label: str, quiet: bool) -> bool:
    """Return whether the label deserves a warning."""
    if "\0" in entry.path or (label and not _NUMBER.fullmatch(label)):
        raise FormatError(
            f"{place}: the line ends in {label[:40]!r}; it needs an image's path, a space and an "
            "integer label, in UTF-8"
        )
    if label and float(label) == entry.label:
        return False
    if not quiet:
        fault = f"the label {label} is not a small integer" if label else "the line has no label"
        warn(f"{place}: {fault}; as in Caffe, it is read as {entry.label}")
    return True
