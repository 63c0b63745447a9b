"""What is checked of a prototxt before it is parsed: that it is one, whole, and within limits."""

import re

from ..errors import FormatError
from ..limits import MAX_LAYERS, MAX_NESTING, MAX_TEXT_BYTES
from .files import failed_download, is_binary

# Comments and strings are matched only so that the brackets inside them do not count.
_BRACKET = re.compile(r"""#.*|"(?:[^"\\\n]+|\\.)*"?|'(?:[^'\\\n]+|\\.)*'?|([{<])|([}>])""")


def screen(text: str, source: str, instead: str) -> None:
    """`instead` is the way out for a binary file."""
    if reason := failed_download(text[:1024]):
        raise FormatError(f"{source}: {reason}")
    if is_binary(text[:1024]):
        raise FormatError(f"{source}: this is a binary file, not a prototxt in UTF-8; {instead}")
    if len(text) > MAX_TEXT_BYTES:
        raise FormatError(
            f"{source}: this is past the limit of {MAX_TEXT_BYTES >> 20} MB for a prototxt; keep "
            "weights in a caffemodel"
        )
    opened, blocks = list[int](), 0
    for match in _BRACKET.finditer(text):
        if match[1]:
            blocks += not opened
            opened.append(match.start())
        elif match[2] and opened:
            opened.pop()
        if len(opened) > MAX_NESTING:
            raise FormatError(
                f"{source}:{_line(text, match.start())}: brackets are nested past the limit of "
                f"{MAX_NESTING}; look for a missing '}}'"
            )
        if blocks > MAX_LAYERS:
            raise FormatError(f"{source}: this is past the limit of {MAX_LAYERS} layers; split it")
    if opened:
        raise FormatError(
            f"{source}:{_line(text, opened[0])}: a bracket is never closed; add the missing '}}', "
            "or if the file is cut off, fetch it again"
        )


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
