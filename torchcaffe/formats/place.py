"""Which field of which layer is at a place in a prototxt, for a parser's error."""

import re

from .spelling import COMMENT, STRING

_PARTS = re.compile(
    rf"{COMMENT}|{STRING}|(?P<open>[{{<])|(?P<close>[}}>])"
    rf"|\b(?P<field>[A-Za-z_]\w*)(?=\s*(?::\s*(?P<string>{STRING})?|[{{<\[]))"
)


def place(text: str, line: int, column: int) -> str:
    """As in "layer 'pool1', field 'pooling_param.pad'". Lines and columns count from 1."""
    position = sum(len(each) + 1 for each in text.split("\n")[: line - 1]) + column - 1
    blocks, field = list[str](), ""
    path, layer = list[str](), ""
    for part in _PARTS.finditer(text):
        is_past = part.start() > position
        if is_past and _layer_depth(blocks) is None:
            break
        if part["open"]:
            blocks.append(field)
        elif part["close"] and blocks:
            field = blocks.pop()
            if not is_past and _layer_depth(blocks) is None:
                layer = ""
        elif part["field"]:
            field = part["field"]
            if field == "name" and blocks[-1:] in (["layer"], ["layers"]):
                layer = (part["string"] or "").strip("\"'")
        if not is_past:
            path = [*blocks, field] if not part["open"] else list(blocks)
    if layer:
        path = path[_layer_depth(path) or 0 :]
    names = [f"layer {layer!r}" if layer else "", f"field {'.'.join(path)!r}" if any(path) else ""]
    return ", ".join(filter(None, names))


def _layer_depth(blocks: list[str]) -> int | None:
    """How many of the open blocks lead into a layer, if they do."""
    return next((i for i, name in enumerate(blocks, 1) if name in ("layer", "layers")), None)
