"""Nets and solvers in protobuf's text format."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from google.protobuf import text_format

from ..errors import DefinitionError, FormatError, UnsupportedError
from . import schema
from .files import FilePath, read_prototxt, replacing
from .fork_fields import may_have_default_only
from .place import place
from .scan import Scan, UnknownField, scan
from .schema import Message
from .screening import screen
from .upgrade import upgrade_net, upgrade_solver


@dataclass(frozen=True)
class Definition:
    """A prototxt, parsed and upgraded to today's syntax."""

    message: Message  # a NetParameter
    source: str  # the file's name, for messages
    text: str
    origins: list[int | None]  # each layer's position in the file; None for top-level inputs
    unknown: list[UnknownField]  # what `message` had to leave out

    def line(self, origin: int | None) -> int:
        """Where the layer at that position in the file starts; 0 for one that is not in it."""
        return 0 if origin is None else self._layer_lines[origin]

    def __deepcopy__(self, memo: dict[int, object]) -> "Definition":
        message = type(self.message)()
        message.CopyFrom(self.message)
        return replace(self, message=message)

    def __reduce__(self) -> tuple[Any, ...]:
        # As text, since the numbers of registered blocks hold in this process only.
        fields = (self.source, self.text, self.origins, self.unknown)
        return _unpickle, (text_format.MessageToString(self.message), *fields)

    @cached_property
    def _layer_lines(self) -> list[int]:
        return scan(self.text, self.message.DESCRIPTOR).layer_lines


def read_definition(path: FilePath) -> Definition:
    """A net's prototxt of any age, in today's form."""
    return parse_definition(read_prototxt(path), str(path))


def parse_definition(text: str, source: str = "<prototxt>") -> Definition:
    """Parse a net. Unknown fields are listed in the result, and refused when a net is built."""
    text = screen(text, source, "the prototxt comes first and the weights second")
    message, unknown = _parse(text, source, schema.text().NetParameter)
    if not (message.layer or message.layers or message.input):
        if is_solver(text):
            raise FormatError(f"{source}: this is a solver; give the net's prototxt that it names")
        raise FormatError(f"{source}: this file defines no layers; give a net's prototxt")
    try:
        origins = upgrade_net(message)
    except DefinitionError as error:
        raise DefinitionError(f"{source}: {error}") from None
    return Definition(message, source, text, origins, unknown)


def write_definition(path: FilePath, definition: Definition | Message) -> None:
    """Write a Definition, or any of Caffe's messages, as a prototxt."""
    if isinstance(definition, Definition):
        _refuse_unknown(definition.source, definition.unknown, "these fields would be lost")
        definition = definition.message
    with replacing(path) as temporary:
        temporary.write_text(text_format.MessageToString(definition), encoding="utf-8")


def is_solver(text: str) -> bool:
    try:
        message, _ = _parse(screen(text, "", ""), "", schema.text().SolverParameter)
    except FormatError:
        return False
    shared_with_nets = ("debug_info", "engine")
    return any(field.name not in shared_with_nets for field, _ in message.ListFields())


def parse_solver(text: str, source: str) -> Message:
    """A SolverParameter in today's syntax."""
    text = screen(text, source, "give the solver's prototxt")
    message, unknown = _parse(text, source, schema.text().SolverParameter)
    _refuse_unknown(source, unknown, "this solver cannot run; remove what is not supported")
    try:
        upgrade_solver(message)
    except DefinitionError as error:
        raise DefinitionError(f"{source}: {error}") from None
    return message


def _refuse_unknown(source: str, unknown: list[UnknownField], heading: str) -> None:
    if unknown:
        lines = [f"{source}:{field.line}: {field.text}" for field in unknown]
        raise UnsupportedError("\n  ".join([f"{heading}:", *lines]))


def _parse(text: str, source: str, kind: Any) -> tuple[Message, list[UnknownField]]:
    try:
        try:
            message = text_format.Parse(text, kind())
        except text_format.ParseError:
            found = scan(text, kind.DESCRIPTOR)
            if not (found.unknown or found.respelled):
                raise
        else:
            found = scan(text, kind.DESCRIPTOR) if may_have_default_only(text) else Scan()
            if not found.unknown:
                return message, []
        text = found.known_text
        return text_format.Parse(text, kind()), found.unknown
    except text_format.ParseError as error:
        # The parser's message repeats the position and the whole line.
        reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
        line, column = error.GetLine() or 1, error.GetColumn() or 1
        where = f" (in {found_at})" if (found_at := place(text, line, column)) else ""
        raise FormatError(f"{source}:{line}: {reason}{where}") from None


def _unpickle(upgraded: str, *fields: Any) -> Definition:
    return Definition(text_format.Parse(upgraded, schema.text().NetParameter()), *fields)
