"""Graphviz's dot language."""

from ..errors import printable

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def dot_string(*lines: str) -> str:
    """A string in which nothing from a user's file is syntax, an escape or an entity."""
    return '"' + "\\n".join(printable(line).translate(_ESCAPES) for line in lines) + '"'
