"""Class names for `predict`."""

import re

from google.protobuf import text_format

from ..errors import FormatError, printable
from ..formats import schema
from ..formats.files import FilePath, read_text

Labels = dict[int, str]


class LabelMap(Labels):
    """Names whose numbers the file states."""


def read_labels(path: FilePath | None) -> Labels:
    """From SSD's label map, or from a name on each line."""
    if path is None:
        return {}
    if not (text := read_text(path).rstrip()):
        raise FormatError(f"{path}: this file is empty; write a class's name on each line")
    if not re.search(r"^\s*item\s*:?\s*\{", text, re.MULTILINE):
        lines = (line.replace("\t", " ").strip() for line in text.split("\n"))
        return dict(enumerate(map(printable, lines)))
    try:
        items = text_format.Parse(text, schema.text().LabelMap()).item
    except text_format.ParseError as error:
        raise FormatError(f"{path}: this is not a whole label map ({error})") from None
    return LabelMap({item.label: printable(item.display_name or item.name) for item in items})
