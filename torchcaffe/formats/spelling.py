"""Where Caffe's parser of prototxt and protobuf's Python one read a text differently."""

import re

from ..errors import FormatError

COMMENT = r"#.*"
STRING = r""""(?:[^"\\\n]+|\\.)*"?|'(?:[^'\\\n]+|\\.)*'?"""

_STRAY_BYTE = re.compile("[\ud800-\udfff]")  # as surrogateescape keeps what is not UTF-8
_PARTS = re.compile(rf"(?P<comment>{COMMENT})|{STRING}|-(?P<gap>(?:\s|{COMMENT})+)")


def with_newlines(text: str) -> str:
    """In Caffe a lone CR ends no line, and so no comment. A file that has only those is a Mac's."""
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def respelled(text: str, source: str) -> str:
    """On the same lines: signs next to their numbers, and no bytes that are not UTF-8."""
    if not (_STRAY_BYTE.search(text) or re.search(r"-[\s#]", text)):
        return text

    def respell(part: re.Match[str]) -> str:
        if part["gap"] or part["comment"]:
            return _STRAY_BYTE.sub("?", part["gap"] + "-" if part["gap"] else part[0])
        if _STRAY_BYTE.search(part[0]):
            raise FormatError(
                f"{source}:{line_at(text, part.start())}: this name or path is not in UTF-8; save "
                "the file in that encoding"
            )
        return part[0]

    return _PARTS.sub(respell, text)


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
