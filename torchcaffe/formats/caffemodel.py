"""Binary weights. Layer settings in these files are never read: forks number them differently."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import FormatError, UsageError
from . import blobs, schema
from .files import FilePath, failed_download, is_binary, replacing
from .framing import Chunks, delimited_fields, framed
from .schema import Message
from .stored import StoredLayer, StoredWeights

MAX_BYTES = 2**31 - 1

# Field numbers: a net's name, its V1 layers and its layers; a layer's blobs.
_NAME, _V1_LAYER, _LAYER, _BLOBS = 1, 2, 100, 7
_LAYER_MESSAGES = {_V1_LAYER: "V1LayerParameter", _LAYER: "LayerParameter"}
_WORTH_MAPPING = 2**20


def read(path: FilePath) -> StoredWeights:
    name, layers, old_syntax = b"", [], False
    try:
        with Path(path).open("rb") as file:
            for number, offset, size in list(delimited_fields(file)):
                if number == _NAME:
                    name = _content(file, offset, size).tobytes()
                elif number in _LAYER_MESSAGES:
                    content = partial(_content, file, offset, size)
                    layers.append(blobs.parse(_LAYER_MESSAGES[number], content, _decode_layer))
                    old_syntax |= number == _V1_LAYER
    except DecodeError:
        raise _not_weights(path) from None
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    if not layers:
        raise _not_weights(path)
    return StoredWeights(layers, name.decode(errors="replace"), str(path), old_syntax=old_syntax)


def write(path: FilePath, weights: StoredWeights) -> None:
    chunks = framed(_NAME, [weights.name.encode()])
    for layer in weights.layers:
        chunks += framed(_LAYER, _encode_layer(layer))
    if sum(map(len, chunks)) > MAX_BYTES:
        raise UsageError(f"{path}: a binary caffemodel holds at most 2 GB; save as HDF5 (.h5)")
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(chunks)


def _content(file: BinaryIO, offset: int, size: int) -> memoryview:
    if size >= _WORTH_MAPPING:
        return np.memmap(file, np.uint8, "r", offset, size).data
    file.seek(offset)
    return memoryview(file.read(size))


def _encode_layer(layer: StoredLayer) -> Chunks:
    message = schema.to_bvlc(layer.message or schema.bvlc().LayerParameter())
    message.ClearField("blobs")
    message.name = layer.name
    chunks: Chunks = [message.SerializePartialToString()]
    for index in range(len(layer.blobs)):
        chunks += framed(_BLOBS, blobs.encode(layer.blobs[index]))
    return chunks


def _decode_layer(message: Message) -> StoredLayer:
    if "layer" in message.DESCRIPTOR.fields_by_name and message.HasField("layer"):
        message = message.layer  # V0
    name = message.name.decode(errors="replace")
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
