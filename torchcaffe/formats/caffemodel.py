"""Binary weights. Their layers' settings, which forks number differently, are not read here."""

import io
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from ..core.limits import MAX_MESSAGE_BYTES
from ..errors import FormatError, UsageError
from . import blobs, schema
from .files import FilePath, check_message_size, failed_download, is_binary, replacing
from .framing import Chunks, Field, fields, framed
from .schema import Message
from .stored import StoredLayer, StoredWeights, decode_name, encode_name

MAX_BYTES = MAX_MESSAGE_BYTES

# Field numbers: a net's or layer's name, a net's V1 layers and its layers; a layer's blobs.
_NAME, _V1_LAYER, _LAYER, _BLOBS = 1, 2, 100, 7
_LAYER_MESSAGES = {_V1_LAYER: "V1LayerParameter", _LAYER: "LayerParameter"}
_LARGE, _FEW_FIELDS = 2**20, 16


def read(path: FilePath) -> StoredWeights:
    name, layers, old_syntax = b"", [], False
    try:
        with Path(path).open("rb") as file:
            check_message_size(size := file.seek(0, io.SEEK_END))
            for field in fields(file, 0, size):
                if field.number == _NAME and not field.is_delimited:
                    raise DecodeError("a solver state or a blob")
                if field.number == _NAME:
                    name = _content(file, field.start, field.end)
                elif field.number in _LAYER_MESSAGES and field.is_delimited:
                    layers.append(_read_layer(file, field))
                    old_syntax |= field.number == _V1_LAYER
    except DecodeError:
        raise _not_weights(path) from None
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    if not layers:
        raise _not_weights(path)
    return StoredWeights(layers, decode_name(name), str(path), old_syntax=old_syntax)


def write(path: FilePath, weights: StoredWeights) -> None:
    chunks = framed(_NAME, [encode_name(weights.name)])
    for layer in weights.layers:
        chunks += framed(_LAYER, _encode_layer(layer))
    if sum(map(len, chunks)) > MAX_BYTES:
        raise UsageError(f"{path}: a binary caffemodel holds at most 2 GB; save as HDF5 (.h5)")
    with replacing(path, keep_suffix=False) as temporary, temporary.open("wb") as file:
        file.writelines(chunks)


def _content(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_layer(file: BinaryIO, layer: Field) -> StoredLayer:
    kind = _LAYER_MESSAGES[layer.number]
    if layer.end - layer.start >= _LARGE and (found := _read_large_layer(file, layer, kind)):
        return found
    return blobs.parse(kind, partial(_content, file, layer.start, layer.end), _decode_layer)


def _read_large_layer(file: BinaryIO, layer: Field, kind: str) -> StoredLayer | None:
    """Read packed floats straight into their arrays. A layer in any other form gives None."""
    known = getattr(schema.weights(), kind).DESCRIPTOR.fields_by_name
    name, arrays = b"", []
    for part in fields(file, layer.start, layer.end):
        if part.is_delimited and part.number == known["name"].number:
            name = _content(file, part.start, part.end)
        elif part.is_delimited and part.number == known["blobs"].number:
            inner = list(islice(fields(file, part.start, part.end), _FEW_FIELDS))
            packed = [field for field in inner if field.number == blobs.DATA_NUMBER]
            if len(packed) != 1 or inner[-1].end != part.end or not packed[0].is_delimited:
                return None
            _, _, tag, start, end = packed[0]
            if (end - start) % 4:
                return None
            rest = _content(file, part.start, tag) + _content(file, end, part.end)
            file.seek(start)
            data = np.fromfile(file, "<f4", (end - start) // 4)
            try:
                arrays.append(blobs.decode(schema.weights().BlobProto.FromString(rest), data))
            except FormatError:
                return None
    return StoredLayer(decode_name(name), dict(enumerate(arrays))) if arrays else None


def _encode_layer(layer: StoredLayer) -> Chunks:
    message = schema.to_bvlc(layer.message or schema.bvlc().LayerParameter())
    if layer.message and message.ByteSize() < layer.message.ByteSize():
        # A fork's settings are lost. Unwired, the rest cannot be taken for the whole layer.
        message = type(message)(type=message.type)
    message.ClearField("blobs")
    message.ClearField("name")
    chunks = [*framed(_NAME, [encode_name(layer.name)]), message.SerializePartialToString()]
    for index in range(len(layer.blobs)):
        chunks += framed(_BLOBS, blobs.encode(layer.blobs[index]))
    return chunks


def _decode_layer(message: Message) -> StoredLayer:
    if "layer" in message.DESCRIPTOR.fields_by_name and message.HasField("layer"):
        message = message.layer  # V0
    name = decode_name(message.name)
    try:
        return StoredLayer(name, dict(enumerate(map(blobs.decode, message.blobs))))
    except FormatError as error:
        raise type(error)(f"layer {name!r}: {error}") from None


def _not_weights(path: FilePath) -> FormatError:
    with Path(path).open("rb") as file:
        start = file.read(1024).decode("utf-8-sig", errors="replace")
    if reason := failed_download(start):
        return FormatError(f"{path}: {reason}")
    if not is_binary(start):
        reason = "this is text, not weights; the prototxt comes first and the weights second"
    elif start.startswith("\x08"):  # field 1 is a solver state's iteration, but a net's name
        reason = "this looks like a solver state or a mean file; give the .caffemodel instead"
    else:
        reason = "this is neither a caffemodel nor HDF5 weights, or it is cut off; fetch it again"
    return FormatError(f"{path}: {reason}")
