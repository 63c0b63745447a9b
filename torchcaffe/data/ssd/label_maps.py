"""LabelMap, the text file that gives each class its number."""

from google.protobuf import text_format

from ...errors import FormatError
from ...formats import schema
from ...formats.files import FilePath, read_text


def read_label_map(path: FilePath, refuse_repeats: bool = False) -> dict[str, int]:
    """Labels by name. Of a name's repeats, the last counts."""
    try:
        items = text_format.Parse(read_text(path), schema.text().LabelMap()).item
    except text_format.ParseError as error:
        raise FormatError(
            f"{path}:{error.GetLine() or 1}: this is not a label map, which lists "
            'item { name: "dog" label: 1 }; create_label_map makes one from a list of names'
        ) from None
    labels: dict[str, int] = {}
    for item in items:
        if refuse_repeats and item.name in labels:
            raise FormatError(f"{path}: the name {item.name!r} is there twice; remove one")
        labels[item.name] = item.label
    return labels
