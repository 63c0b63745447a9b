"""Text files that name other files."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import FormatError
from ..formats.files import FilePath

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
