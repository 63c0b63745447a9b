"""What is checked of a prototxt before it is parsed: that it is one, whole, and within limits."""

import re

from ..core.limits import MAX_LAYERS, MAX_NESTING, MAX_TEXT_BYTES
from ..errors import FormatError
from .files import PLACEHOLDER, failed_download, is_binary
from .spelling import COMMENT, STRING, line_at, respelled, with_newlines

# Comments and strings are matched only so that the brackets inside them do not count.
_BRACKET = re.compile(rf"{COMMENT}|{STRING}|({PLACEHOLDER})|([{{<])|([}}>])")


def screen(text: str, source: str, instead: str) -> str:
    """Return the text to parse. `instead` is the way out for a binary file."""
    if reason := failed_download(text[:1024]):
        raise FormatError(f"{source}: {reason}")
    if is_binary(text[:1024]):
        raise FormatError(f"{source}: this is a binary file, not a prototxt in UTF-8; {instead}")
    if len(text) > MAX_TEXT_BYTES:
        raise FormatError(
            f"{source}: this is past the limit of {MAX_TEXT_BYTES >> 20} MB for a prototxt; keep "
            "weights in a caffemodel"
        )
    text, opened, blocks = with_newlines(text), list[int](), 0
    for match in _BRACKET.finditer(text):
        if match[1]:
            raise FormatError(
                f"{source}:{line_at(text, match.start())}: this is a template; fill in {match[1]} "
                "and the like, or run the script that came with it"
            )
        if match[2]:
            blocks += not opened
            opened.append(match.start())
        elif match[3] and opened:
            opened.pop()
        if len(opened) > MAX_NESTING:
            raise FormatError(
                f"{source}:{line_at(text, match.start())}: brackets are nested past the limit of "
                f"{MAX_NESTING}; look for a missing '}}'"
            )
        if blocks > MAX_LAYERS:
            raise FormatError(f"{source}: this is past the limit of {MAX_LAYERS} layers; split it")
    if opened:
        raise FormatError(
            f"{source}:{line_at(text, opened[0])}: a bracket is never closed; add the missing "
            "'}', or if the file is cut off, fetch it again"
        )
    return respelled(text, source)
