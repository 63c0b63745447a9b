"""The forms in which a caller may give a net: a path, text, a Definition, or a caffemodel."""

import os
import re
from typing import TypeGuard

from ..formats import Definition, parse_definition, read_definition
from ..formats.files import FilePath
from ..formats.recovery import is_caffemodel, recover_definition
from ..layers import layer_types

DefinitionLike = FilePath | Definition

_TEXT = re.compile(r"\S\s*[\r\n]\s*\S|\b(layers?|input_shape)\s*:?\s*[{<]")


def is_path(given: object) -> TypeGuard[FilePath]:
    """A string with several lines or with a layer is a prototxt, unless a file has that name."""
    if isinstance(given, str):
        return not _TEXT.search(given) or os.path.exists(given)  # noqa: PTH110 (it may be too long)
    return isinstance(given, os.PathLike)


def definition_of(prototxt: DefinitionLike) -> Definition:
    if isinstance(prototxt, Definition):
        return prototxt
    if isinstance(prototxt, str) and not is_path(prototxt):
        return parse_definition(prototxt.removeprefix("\ufeff"))
    return read_definition(prototxt)


def is_whole_model(given: object) -> TypeGuard[FilePath]:
    """Whether it names a caffemodel, which holds a net as well as its weights."""
    return is_path(given) and is_caffemodel(given)


def definition_in(caffemodel: FilePath) -> Definition:
    stock = [name for name, kind in layer_types().items() if kind.comes_from == "stock"]
    return recover_definition(caffemodel, stock)
