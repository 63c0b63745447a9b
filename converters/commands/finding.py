"""Tells apart the nets, solvers and weights under a folder."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchcaffe.errors import CaffeError
from torchcaffe.formats import parse_definition, read_weights
from torchcaffe.formats.files import failed_download, read_prototxt
from torchcaffe.formats.prototxt import is_solver
from torchcaffe.formats.recovery import is_caffemodel
from torchcaffe.module.selection import Selection

from ..destinations import HDF5_SUFFIXES, holds_binary

_PROTOTXT = (".prototxt", ".prototxt.txt")
_CAFFEMODEL = (".caffemodel", ".caffemodel.h5")
_TORCH = (".pt", ".safetensors", ".ckpt")
_LAYER = re.compile(r"\blayers?\s*:?\s*[{<]")


@dataclass(frozen=True, eq=False)
class FoundNet:
    path: Path
    selection: Selection | None  # None if it cannot be read
    for_training: bool = False
    fault: str | None = None  # why not


@dataclass
class Found:
    nets: list[FoundNet] = field(default_factory=list)
    weights: list[Path] = field(default_factory=list)  # Caffe's
    states: list[Path] = field(default_factory=list)  # PyTorch's
    others: dict[Path, str] = field(default_factory=dict)  # prototxt files, and what each is
    unreadable: dict[Path, str] = field(default_factory=dict)


def stem_of(path: Path) -> str:
    for suffix in (*_PROTOTXT, *_CAFFEMODEL, *HDF5_SUFFIXES, *_TORCH, ".model"):
        if path.name.lower().endswith(suffix):
            return path.name[: -len(suffix)]
    return path.name


def find(folder: Path, without: Path) -> Found:
    """Hidden files, links to folders and the subfolder `without` are passed over."""
    found = Found()
    for path in _files(folder, without.resolve(), found.unreadable):
        try:
            _sort(path, found)
        except OSError as error:
            found.unreadable[path] = error.strerror or str(error)
    return found


def _files(folder: Path, without: Path, unreadable: dict[Path, str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        unreadable[Path(error.filename)] = error.strerror or str(error)

    for parent, folders, names in os.walk(folder, onerror=note):
        visible = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in visible if Path(parent, name).resolve() != without]
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            is_dead_link = not path.exists() and path.name.lower().endswith(_PROTOTXT + _CAFFEMODEL)
            if is_dead_link or path.is_file():
                yield path


def _sort(path: Path, found: Found) -> None:
    name = path.name.lower()
    # Faster R-CNN names its prototxt files .pt.
    if name.endswith(_PROTOTXT) or (name.endswith(".pt") and not holds_binary(path)):
        text = read_prototxt(path)
        if is_solver(text):
            found.others[path] = "a solver"
        elif _LAYER.search(text) or failed_download(text[:1024]) or holds_binary(path):
            found.nets.append(_net(path, text))
        else:
            found.others[path] = "it has no layers"
    elif name.endswith(_TORCH):
        found.states.append(path)
    elif name.endswith(_CAFFEMODEL) or _holds_weights(path):
        found.weights.append(path)


def _net(path: Path, text: str) -> FoundNet:
    try:
        selection = Selection.of(parse_definition(text, str(path)))
        graph, _ = selection.resolve()
    except CaffeError as error:
        return FoundNet(path, None, fault=str(error))
    is_fed = any(blob.name not in graph.input_shapes for blob in graph.inputs)
    return FoundNet(path, selection, is_fed or any(node.layer.is_loss for node in graph.nodes))


def _holds_weights(path: Path) -> bool:
    """Early snapshots have no extension, and HDF5 is also used for data."""
    if path.suffix.lower() not in HDF5_SUFFIXES:
        return path.suffix.lower() in ("", ".model") and is_caffemodel(path)
    try:
        return any(layer.blobs for layer in read_weights(path).layers)
    except CaffeError:
        return False
