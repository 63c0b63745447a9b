"""BlobProto messages, and files that hold one, such as mean images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.limits import MAX_AXES, MAX_MESSAGE_BYTES
from ..core.shapes import Shape, count, show
from ..errors import FormatError, UsageError
from . import schema
from .files import FilePath, failed_download, read_message, replacing
from .framing import Chunks, framed
from .schema import Message

_Result = TypeVar("_Result")

_LEGACY_AXES = ("num", "channels", "height", "width")
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
DATA_NUMBER, _VARINT = 5, 0


@dataclass(frozen=True)
class StoredBlob:
    """A blob as a file holds it. The arrays keep the file's precision and may be read-only."""

    data: Array
    diff: Array | None = None
    legacy: bool = False  # shaped by num, channels, height and width

    def fits(self, shape: Shape) -> bool:
        """Caffe's rule: a legacy shape matches the target padded with 1s on the left."""
        if self.legacy:
            shape = (1,) * (4 - len(shape)) + shape
        return self.data.shape == shape


class MiscountError(FormatError):
    """A blob's values do not fill its shape. In the view with buffers, they may be unpacked."""


def stated_shape(message: Message) -> Shape:
    """Any of the four legacy axes overrides `shape`."""
    if _is_legacy(message):
        return tuple(getattr(message, axis) for axis in _LEGACY_AXES)
    return tuple(message.shape.dim)


def _is_legacy(message: Message) -> bool:
    return any(message.HasField(axis) for axis in _LEGACY_AXES)


def decode(message: Message, floats: Array | None = None) -> StoredBlob:
    """Read a BlobProto of either weights view. `floats` is its `data`, if that was read apart."""
    shape, legacy = stated_shape(message), _is_legacy(message)
    if len(shape) > MAX_AXES:
        raise FormatError(f"a blob has {len(shape)} axes; the file is damaged")
    data, diff = _values(message, "data"), _values(message, "diff")
    if floats is not None and not message.double_data:
        data = floats
    if min(shape, default=0) < 0 or data.size != count(shape) or diff.size not in (0, data.size):
        if legacy and not data.size and (blob := _as_in_c3d(message, shape, diff)):
            return blob
        raise MiscountError(
            f"a blob of shape {show(shape)} holds {data.size} values and {diff.size} diffs; "
            "the file is damaged, or in a fork's own format"
        )
    try:
        return StoredBlob(data.reshape(shape), diff.reshape(shape) if diff.size else None, legacy)
    except ValueError as error:
        raise FormatError(f"a blob has the impossible shape {show(shape)}") from error


def _as_in_c3d(message: Message, axes: Shape, values: Array) -> StoredBlob | None:
    """C3D v1.0 has a fifth axis under the number of `data`, and its values under that of `diff`."""
    unknown: Any = UnknownFieldSet(message)
    last = [f.data for f in unknown if (f.field_number, f.wire_type) == (DATA_NUMBER, _VARINT)]
    shape = (*axes, *last)
    if len(shape) != 5 or min(shape) < 1 or values.size != count(shape):
        return None
    legacy = shape[:2] == (1, 1)  # a matrix or a bias
    return StoredBlob(values.reshape(shape[1:] if legacy else shape), legacy=legacy)


def encode(blob: StoredBlob) -> Chunks:
    """A BlobProto in pieces, which are views of the arrays where those are ready to write."""
    message = schema.bvlc().BlobProto()
    if blob.legacy:
        for axis, size in zip(_LEGACY_AXES, blob.data.shape, strict=True):
            setattr(message, axis, size)
    else:
        message.shape.SetInParent()
        message.shape.dim.extend(blob.data.shape)
    chunks: Chunks = [message.SerializeToString()]
    prefix, dtype = ("double_", "<f8") if blob.data.dtype == np.float64 else ("", "<f4")
    for field, values in (("data", blob.data), ("diff", blob.diff)):
        if values is not None and values.size:
            packed = np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data
            chunks += framed(message.DESCRIPTOR.fields_by_name[prefix + field].number, [packed])
    return chunks


def parse(
    name: str, fetch: Callable[[], bytes | memoryview], read: Callable[[Message], _Result]
) -> _Result:
    """Parse a message of the weights view, and `read` its blobs, whether packed or not.

    The bytes are fetched on demand, so that they are freed before the blobs are copied out.
    """
    try:
        return read(getattr(schema.weights(), name).FromString(fetch()))
    except MiscountError:
        return read(getattr(schema.weights(buffers=False), name).FromString(fetch()))


def from_bytes(serialized: bytes) -> StoredBlob:
    try:
        return parse("BlobProto", lambda: serialized, decode)
    except DecodeError as error:
        raise FormatError("this is not a BlobProto, or it is cut off") from error


def to_bytes(blob: StoredBlob) -> bytes:
    return b"".join(encode(blob))


def read_blob(path: FilePath) -> Array:
    """Read a BlobProto file (.binaryproto), in the shape that it states."""
    try:
        content = read_message(path)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    try:
        return from_bytes(content).data.copy()
    except FormatError as error:
        reason = failed_download(content[:1024].decode(errors="replace")) or error
        raise FormatError(f"{path}: cannot be read as a BlobProto file: {reason}") from None


def write_blob(path: FilePath, values: ArrayLike) -> None:
    """Write a BlobProto file of floats. Four axes get the legacy fields, as mean files have."""
    data = np.asarray(values, np.float32)
    chunks = encode(StoredBlob(data, legacy=data.ndim == 4))
    if sum(map(len, chunks)) > MAX_MESSAGE_BYTES:
        raise UsageError(f"{path}: a BlobProto holds at most 2 GB; save a .npy file")
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(chunks)


def _values(message: Message, field: str) -> Array:
    for name, dtype in ((f"double_{field}", "<f8"), (field, "<f4")):
        if items := getattr(message, name)[:]:
            if isinstance(items[0], bytes):
                return _from_buffer(b"".join(items), dtype)
            return np.array(items, dtype)
    if raw := getattr(message, f"raw_{field}"):
        raw_type = getattr(message, f"raw_{field}_type")
        if raw_type not in _RAW_TYPES:
            raise FormatError(f"raw_{field} has type {raw_type}, which is not floating-point")
        return _from_buffer(raw, _RAW_TYPES[raw_type])
    return np.empty(0, np.float32)


def _from_buffer(buffer: bytes, dtype: str) -> Array:
    if len(buffer) % np.dtype(dtype).itemsize:
        raise FormatError("a blob ends in the middle of a value; the file is damaged")
    return np.frombuffer(buffer, dtype)
