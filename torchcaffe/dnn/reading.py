"""`readNetFromCaffe` and `readNet`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..core.collector import paused_collection
from ..errors import FormatError, UsageError
from ..formats import (
    Definition,
    StoredWeights,
    parse_definition,
    read_definition,
    read_weights,
)
from .net import Net
from .opencv import native, raising_cv2_errors
from .outline import Outline

_DEFINITION, _WEIGHTS = ".prototxt", ".caffemodel"


@raising_cv2_errors()
@paused_collection()
def readNetFromCaffe(
    prototxt: Any = None,
    caffeModel: Any = None,
    *,
    bufferProto: Any = None,
    bufferModel: Any = None,
    allow_python: bool = False,
    fork_options: Iterable[str] = (),
) -> Net:
    """Read a definition and its weights. Each is a path, or the file's content as bytes."""
    definition = _definition(prototxt if bufferProto is None else bufferProto)
    weights = _weights(caffeModel if bufferModel is None else bufferModel)
    return Net(Outline(definition, weights, allow_python, fork_options))


def readNet(
    *args: Any, allow_python: bool = False, fork_options: Iterable[str] = (), **named: Any
) -> Any:
    """`readNet(model, config, framework)` or `readNet(framework, bufferModel, bufferConfig)`.

    The extensions or `framework` say whether the model is Caffe's. OpenCV reads any other.
    """
    sources = caffe_sources(*args, **named)
    if sources is None:
        return native("readNet")(*args, **named)
    return readNetFromCaffe(*sources, allow_python=allow_python, fork_options=fork_options)


def caffe_sources(*args: Any, **named: Any) -> tuple[Any, Any] | None:
    """The definition and the weights in those arguments of `readNet`, if they are Caffe's."""
    if "bufferModel" in named or (len(args) > 1 and _is_buffer(args[1])):
        given = dict(zip(("framework", "bufferModel", "bufferConfig"), args, strict=False)) | named
        is_caffe = str(given.get("framework")).lower() == "caffe"
        return (given.get("bufferConfig"), given["bufferModel"]) if is_caffe else None
    given = dict(zip(("model", "config", "framework"), args, strict=False)) | named
    files = given.get("model"), given.get("config")
    model, config = (Path(file or "").suffix.lower() if _is_path(file) else "" for file in files)
    if str(given.get("framework")).lower() != "caffe" and {model, config}.isdisjoint(
        (_DEFINITION, _WEIGHTS)
    ):
        return None
    return files if model == _DEFINITION or config == _WEIGHTS else files[::-1]


def _definition(source: Any) -> Definition:
    if _is_buffer(source):
        text = bytes(_content(source)).decode("utf-8-sig", "surrogateescape")
        return parse_definition(text, "bufferProto")
    if not (_is_path(source) and source):
        raise UsageError("a Caffe model needs its prototxt, as a path or as bytes")
    return read_definition(source)


def _weights(source: Any) -> StoredWeights | None:
    """The arrays are copies, so that the file may change or go before the net first runs."""
    if source is None or _is_path(source):
        return _in_memory(read_weights(source)) if source else None
    if not _is_buffer(source):
        raise UsageError(f"give the weights as a path or as bytes, not {type(source).__name__}")
    if not len(source):
        return None
    with TemporaryDirectory() as folder:
        path = Path(folder) / "bufferModel"
        path.write_bytes(_content(source))
        try:
            return replace(_in_memory(read_weights(path)), source=path.name)
        except FormatError as error:
            raise FormatError(str(error).replace(str(path), path.name)) from None


def _in_memory(weights: StoredWeights) -> StoredWeights:
    for layer in weights.layers:
        for index, blob in layer.blobs.items():
            layer.blobs[index] = replace(blob, data=np.array(blob.data), diff=None)
    return weights


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_buffer(source: Any) -> bool:
    return isinstance(source, bytes | bytearray | memoryview | np.ndarray | list | tuple)


def _content(buffer: Any) -> bytes:
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)
