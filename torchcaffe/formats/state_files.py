"""Reads PyTorch's weights: .pt, .ckpt and .safetensors files. None of them can run code here."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..core.extras import require
from ..errors import FormatError
from .files import FilePath

_TENSOR_MAKERS = ("_rebuild_tensor_v2", "_rebuild_parameter")
_DEPTH = 4  # of dicts within a checkpoint


def kind_of(path: FilePath) -> str | None:
    """By content: ".pt", ".safetensors", or None for anything else."""
    with Path(path).open("rb") as file:
        start = file.read(9)
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):  # a zip, or torch's older format
        return ".pt"
    # The length of a JSON header, as 8 bytes, then that header.
    return ".safetensors" if start[4:] == b"\0\0\0\0{" else None


def read(path: FilePath, kind: str) -> object:
    """What the file holds. Objects of other classes than tensors and containers come back blank."""
    if kind == ".safetensors":
        safetensors = require("safetensors", "safetensors")
        try:
            return require("safetensors.torch", "safetensors").load_file(str(path))
        except safetensors.SafetensorError as error:
            raise FormatError(f"{path}: this safetensors file is damaged ({error})") from None
    try:
        with Path(path).open("rb") as file:  # given a name, torch would go by its suffix
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        content = _without_objects(path)
    except Exception as error:  # a damaged pickle raises anything
        reason = str(error).split(". ")[0]
        raise FormatError(f"{path}: this is not a whole state_dict file ({reason})") from None
    if not any(isinstance(value, Tensor) for _, value in leaves(content)):
        raise FormatError(
            f"{path}: this holds more than tensors, and reading it could run code; save it again "
            "with torch.save(model.state_dict(), ...)"
        )
    return content


def leaves(content: object) -> Iterator[tuple[str, Any]]:
    """The values of nested dicts, under their keys joined by dots."""
    level, seen = [("", content)] if isinstance(content, Mapping) else [], set[int]()
    for _ in range(_DEPTH):
        mappings, level = level, []
        for prefix, mapping in mappings:
            for key, value in mapping.items():
                if not isinstance(value, Mapping):
                    yield f"{prefix}{key}", value
                elif id(value) not in seen:
                    seen.add(id(value))
                    level.append((f"{prefix}{key}.", value))


def _without_objects(path: FilePath) -> object:
    """For a checkpoint with settings of its own classes, which torch's safe reader refuses."""
    if not zipfile.is_zipfile(path):  # the older format has more ways in than `find_class`
        return None
    reader = SimpleNamespace(__name__="pickle", Unpickler=_InertUnpickler)
    try:
        with Path(path).open("rb") as file:
            return torch.load(file, "cpu", pickle_module=reader, weights_only=False)
    except Exception:
        return None


class _Blank:
    """Takes whatever a pickle does to an object, and keeps none of it."""

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore

    def __call__(self, *args: object) -> "_Blank":
        return self


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing that the file names. A pickle can assign to what it gets, so that is new."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: OrderedDict(*items)
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            make = super().find_class(module, name)
            return lambda *args: make(*args)
        return type("object", (_Blank,), {})
