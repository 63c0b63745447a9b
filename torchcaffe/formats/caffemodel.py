"""Binary weights. Layer settings in these files are never read: forks number them differently."""

from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import FormatError, UsageError
from . import blobs, schema
from .files import FilePath, failed_download, is_binary, replacing
from .schema import Message
from .stored import StoredLayer, StoredWeights

MAX_BYTES = 2**31 - 1


def read(path: FilePath) -> StoredWeights:
    try:
        return _read(path, schema.weights())
    except blobs.MiscountError:
        return _read(path, schema.weights(buffers=False))


def write(path: FilePath, weights: StoredWeights) -> None:
    arrays = [
        array
        for layer in weights.layers
        for blob in layer.blobs.values()
        for array in (blob.data, blob.diff)
        if array is not None
    ]
    _check_size(path, sum(array.nbytes for array in arrays))
    net = schema.weights().NetParameter
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(net(name=weights.name.encode()).SerializeToString())
        # Messages that follow each other merge, so only one layer is in memory at a time.
        for layer in weights.layers:
            part = net()
            _encode_layer(layer, part.layer.add())
            file.write(part.SerializeToString())
        _check_size(path, file.tell())


def _check_size(path: FilePath, size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{path}: a binary caffemodel holds at most 2 GB; save as HDF5 (.h5)")


def _encode_layer(layer: StoredLayer, message: Message) -> None:
    if layer.message is not None:
        definition = schema.to_bvlc(layer.message)
        definition.ClearField("blobs")
        # The weights view carries the fields that it does not know through unchanged.
        message.MergeFromString(definition.SerializeToString())
    message.name = layer.name.encode()
    for index in range(len(layer.blobs)):
        blobs.encode(layer.blobs[index], message.blobs.add())


def _read(path: FilePath, view: schema.View) -> StoredWeights:
    try:
        net = view.NetParameter.FromString(np.memmap(path, np.uint8, "r").data)
    except (DecodeError, ValueError):  # an empty file cannot be mapped
        raise _not_weights(path) from None
    old = [layer.layer if layer.HasField("layer") else layer for layer in net.layers]
    layers = [_decode_layer(path, layer) for layer in (*old, *net.layer)]
    if not layers:
        raise _not_weights(path)
    return StoredWeights(layers, net.name.decode(errors="replace"), str(path))


def _decode_layer(path: FilePath, message: Message) -> StoredLayer:
    name = message.name.decode(errors="replace")
    try:
        return StoredLayer(name, dict(enumerate(map(blobs.decode, message.blobs))))
    except FormatError as error:
        raise type(error)(f"{path}: layer {name!r}: {error}") from None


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
