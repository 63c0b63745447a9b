"""Datum, the message in a database's values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..core.arrays import Array
from ..core.shapes import count, show
from ..errors import FormatError, ShapeError
from ..formats import schema
from ..formats.schema import Message
from .databases import Database
from .images import decode_image
from .store import Record


def read_record(database: Database, record: Record, color: bool | None = None) -> tuple[Array, int]:
    """A record's pixels and label."""
    with named(record_name(database, record)):
        datum = parse_datum(record[1])
        return datum_pixels(datum, color), datum.label


@contextmanager
def named(name: str) -> Iterator[None]:
    """Say which record or image an error about its content comes from."""
    try:
        yield
    except (FormatError, ShapeError) as error:
        raise type(error)(f"{name}: {error}") from None


def record_name(database: Database, record: Record) -> str:
    return f"{database.name}: record {record[0].decode(errors='backslashreplace')!r}"


def pixel_datum(pixels: Array, label: int | None = None) -> bytes:
    """Bytes are stored as they are, and anything else as floats."""
    channels, height, width = pixels.shape
    datum = _datum()(channels=channels, height=height, width=width, label=label)
    if pixels.dtype == np.uint8:
        datum.data, datum.encoded = pixels.tobytes(), False
    else:
        datum.float_data.extend(pixels.ravel().tolist())
    return datum.SerializeToString()


def encoded_datum(content: bytes, label: int) -> bytes:
    return _datum()(data=content, label=label, encoded=True).SerializeToString()


def parse_datum(value: bytes) -> Message:
    try:
        return _datum().FromString(value)
    except DecodeError:
        raise FormatError("this is not a Datum; make the database again") from None


def datum_pixels(datum: Message, color: bool | None) -> Array:
    """`color` applies to encoded records only, as in Caffe."""
    content = datum.data
    if datum.encoded:
        return decode_image(content, color)
    shape = (datum.channels, datum.height, datum.width)
    values = np.frombuffer(content, np.uint8) if content else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != count(shape):
        raise FormatError(
            f"it states the shape {show(shape)}, and holds {values.size} values; it is damaged, "
            "or not a Datum. SSD's records need an AnnotatedData layer"
        )
    return values.reshape(shape)


@cache
def _datum() -> Any:
    return schema.bvlc().Datum
