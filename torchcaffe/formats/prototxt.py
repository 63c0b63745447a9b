"""Net definitions in protobuf's text format."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from google.protobuf import text_format

from ..errors import DefinitionError, FormatError, UnsupportedError
from . import schema
from .files import FilePath, failed_download, is_binary, replacing
from .scan import UnknownField, scan
from .schema import Message
from .upgrade import upgrade_net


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

    @cached_property
    def _layer_lines(self) -> list[int]:
        return scan(self.text, self.message.DESCRIPTOR).layer_lines


def read_definition(path: FilePath) -> Definition:
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    return parse_definition(text, str(path))


def parse_definition(text: str, source: str = "<prototxt>") -> Definition:
    """Parse a net. Unknown fields are listed in the result, and refused when a net is built."""
    if reason := failed_download(text[:1024]):
        raise FormatError(f"{source}: {reason}")
    if is_binary(text[:1024]):
        raise FormatError(
            f"{source}: this is a binary file, not a prototxt in UTF-8; "
            "the prototxt comes first and the weights second"
        )
    try:
        message, unknown = _parse(text)
    except text_format.ParseError as error:
        # The parser's message repeats the position and the whole line.
        reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
        raise FormatError(f"{source}:{error.GetLine() or 1}: {reason}") from None
    if not (message.layer or message.layers or message.input):
        solver_fields = schema.bvlc().SolverParameter.DESCRIPTOR.fields_by_name
        if any(field.path[0] in solver_fields for field in unknown):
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
        if definition.unknown:
            lines = [f"{definition.source}:{f.line}: {f.text}" for f in definition.unknown]
            raise UnsupportedError("writing would lose these fields:\n  " + "\n  ".join(lines))
        definition = definition.message
    with replacing(path) as temporary:
        temporary.write_text(text_format.MessageToString(definition), encoding="utf-8")


def _parse(text: str) -> tuple[Message, list[UnknownField]]:
    net = schema.text().NetParameter
    try:
        return text_format.Parse(text, net()), []
    except text_format.ParseError:
        found = scan(text, net.DESCRIPTOR)
        if not found.unknown:
            raise
    return text_format.Parse(found.known_text, net()), found.unknown
