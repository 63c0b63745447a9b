"""Text files that name other files."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import FormatError
from ..formats.files import FilePath, missing_file

KEEP_BYTES = "surrogateescape"  # as in Caffe, a path may be any bytes
_BLANK = " \t\n\r\v\f\ufeff"  # lists get joined, each with its BOM


def listed_lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with Path(path).open(encoding="utf-8", errors=KEEP_BYTES) as lines:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise FormatError(
                    f"{path}:{number}: this is not text in UTF-8; save the list in that encoding"
                )
            if text := line.strip(_BLANK):
                yield number, text


def words(line: str) -> list[str]:
    """Split as Caffe does: a no-break space, say, is part of a name."""
    return [word.decode(errors=KEEP_BYTES) for word in line.encode(errors=KEEP_BYTES).split()]


def listed_pairs(path: FilePath, meaning: str) -> Iterator[tuple[str, str]]:
    """The two words of each line. With a tab between them, they may hold spaces."""
    if not Path(path).exists():
        raise missing_file(path)
    for number, line in listed_lines(path):
        pair = words(line)
        if len(pair) > 2:
            pair = [part.strip(_BLANK) for part in line.split("\t")]
        if len(pair) != 2:
            raise FormatError(
                f"{path}:{number}: this line needs {meaning}; if they hold spaces, put a tab "
                "between them"
            )
        yield pair[0], pair[1]


def as_integer(text: object) -> int | None:
    """None for what C++ does not read whole as an int."""
    if not isinstance(text, str) or not re.fullmatch(r"\s*[+-]?\d{1,20}\s*", text, re.ASCII):
        return None
    return int(text) if -(2**31) <= int(text) < 2**31 else None
