"""Caffe, on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    CaffeError,
    CaffeWarning,
    ConversionError,
    DefinitionError,
    FormatError,
    ShapeError,
    UnsupportedError,
    UsageError,
    WeightsError,
)

if TYPE_CHECKING:
    from . import formats
    from .blob import Blob
    from .fillers import Filler
    from .layers import Context, Layer, Param, layer_types, register_layer
    from .module import CaffeModule, load
    from .net import Net

__version__ = "0.1.0"

__all__ = [
    "Blob",
    "CaffeError",
    "CaffeModule",
    "CaffeWarning",
    "Context",
    "ConversionError",
    "DefinitionError",
    "Filler",
    "FormatError",
    "Layer",
    "Net",
    "Param",
    "ShapeError",
    "UnsupportedError",
    "UsageError",
    "WeightsError",
    "converters",
    "formats",
    "layer_types",
    "load",
    "register_layer",
]

# Imported on first use, so that `torchcaffe --help` does not wait for torch.
_SUBPACKAGES = {"converters", "formats"}
_HOMES = {
    "Blob": "blob",
    "CaffeModule": "module",
    "Context": "layers",
    "Filler": "fillers",
    "Layer": "layers",
    "Net": "net",
    "Param": "layers",
    "layer_types": "layers",
    "load": "module",
    "register_layer": "layers",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
