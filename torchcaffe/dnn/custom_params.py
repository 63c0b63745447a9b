"""The `params` that a custom layer is made with: the fields of all its blocks, in one dict."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from ..errors import FormatError
from ..formats import Definition
from ..formats.schema import Message


def layer_params(definition: Definition, origin: int | None) -> dict[str, Any]:
    """As in OpenCV, known fields have their types, and unknown ones their last value as text."""
    params: dict[str, Any] = {}
    message = definition.message.layer[definition.origins.index(origin)]
    for field, block in message.ListFields():
        if field.name.endswith("_param"):
            params.update(_known_fields(block))
    unknown = [field.path for field in definition.unknown if field.layer == origin]
    try:
        for path, text in _written_fields(definition.text, origin) if unknown else ():
            if any(path[: len(start)] == start for start in unknown):
                params[path[-1]] = text
    except text_format.ParseError as error:
        raise FormatError(f"{definition.source}:{error.GetLine()}: a string is malformed") from None
    return params


def _known_fields(block: Message) -> Iterator[tuple[str, Any]]:
    for field, value in block.ListFields():
        single = isinstance(value, str | bytes) or not hasattr(value, "__len__")
        values = [value] if single else list(value)
        if field.message_type:
            yield from _known_fields(values[0])
            continue
        if field.enum_type:
            values = [field.enum_type.values_by_number[number].name for number in values]
        values = [int(value) if isinstance(value, bool) else value for value in values]
        yield field.name, values[0] if len(values) == 1 else tuple(values)


def _written_fields(text: str, origin: int | None) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each value in the file's layer at that position, with its path from the layer."""
    tokens = text_format.Tokenizer(text.split("\n"))
    path: list[str] = []
    position, name, in_value, in_list = -1, "", False, False
    while not tokens.AtEnd():
        token: Any = tokens.token
        if token[0] in "'\"":
            token, is_value = tokens.ConsumeString(), True
        else:
            is_value = token not in "{}<>[]:,;" and (in_value or in_list)
            tokens.NextToken()
        if is_value:
            if position == origin and path[:1] in (["layer"], ["layers"]):
                yield (*path[1:], name), token
        elif token in "{<":
            position += not path and name in ("layer", "layers")
            path.append(name)
        elif token in "}>":
            name = path.pop()
        elif token not in "[]:,;":
            name = token
        in_value = not is_value and token == ":"
        if not is_value and token != ",":
            in_list = token == "["
