"""Lets the layers' messages, whose classes are made at run time, be pickled."""

import copyreg
from collections.abc import Iterable
from typing import Any

from google.protobuf import text_format

from ..formats import schema
from ..formats.schema import Message


def make_picklable(messages: Iterable[Message]) -> None:
    for kind in set(map(type, messages)):
        copyreg.pickle(kind, _reduce)


def _reduce(message: Message) -> tuple[Any, ...]:
    # As text, since the numbers of registered blocks hold in this process only.
    return _parse, (message.DESCRIPTOR.name, text_format.MessageToString(message))


def _parse(kind: str, text: str) -> Message:
    return text_format.Parse(text, getattr(schema.text(), kind)())
