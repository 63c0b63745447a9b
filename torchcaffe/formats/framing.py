"""The tag and length in front of a protobuf field.

Protobuf holds a message two or three times over while it parses or writes it. Knowing where its
fields start lets a caffemodel's arrays be read and written without a copy.
"""

from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

Chunks = list[bytes | memoryview]

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def framed(number: int, chunks: Sequence[bytes | memoryview]) -> Chunks:
    """Those bytes, as the content of field `number`."""
    return [_varint(number << 3 | _DELIMITED) + _varint(sum(map(len, chunks))), *chunks]


class Field(NamedTuple):
    number: int
    is_delimited: bool
    tag: int  # these three are positions in the file
    start: int
    end: int


def fields(file: BinaryIO, position: int, end: int) -> Iterator[Field]:
    """The fields of the message that lies between those positions in a file."""
    while position < end:
        tag = file.seek(position)
        number, wire_type = divmod(_read_varint(file), 8)
        if not number or wire_type not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
            raise DecodeError("not a field")
        size = _FIXED_SIZES.get(wire_type) or _read_varint(file)
        start = file.tell()
        position = start + (0 if wire_type == _VARINT else size)
        if position > end:
            raise DecodeError("a field is cut off")
        yield Field(number, wire_type == _DELIMITED, tag, start, position)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError("a number is cut off")
