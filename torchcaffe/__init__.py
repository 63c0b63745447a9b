"""Caffe, on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.allocator import tune_allocator
from .errors import (
    CaffeError,
    CaffeWarning,
    ConversionError,
    DefinitionError,
    DivergenceError,
    FormatError,
    ShapeError,
    UnsupportedError,
    UsageError,
    WeightsError,
)

if TYPE_CHECKING:
    from . import data, dnn, formats, solvers
    from .converters.to_torch import to_torch
    from .core.blob import Blob
    from .core.fillers import Filler
    from .layers import Context, Layer, Param, layer_types, register_layer
    from .module import CaffeModule, load
    from .module.pickling import restore
    from .net import Net
    from .preprocessing import transform
    from .runtime import optimize
    from .solvers import Solver

__version__ = "0.1.0"

__all__ = [
    "Blob",
    "CaffeError",
    "CaffeModule",
    "CaffeWarning",
    "Context",
    "ConversionError",
    "DefinitionError",
    "DivergenceError",
    "Filler",
    "FormatError",
    "Layer",
    "Net",
    "Param",
    "ShapeError",
    "Solver",
    "UnsupportedError",
    "UsageError",
    "WeightsError",
    "converters",
    "data",
    "dnn",
    "formats",
    "layer_types",
    "load",
    "optimize",
    "register_layer",
    "restore",
    "solvers",
    "to_torch",
    "transform",
    "tune_allocator",
]

# Imported on first use, so that `torchcaffe --help` does not wait for torch.
_SUBPACKAGES = {"converters", "data", "dnn", "formats", "solvers"}
_HOMES = {
    "Blob": "core.blob",
    "CaffeModule": "module",
    "Context": "layers",
    "Filler": "core.fillers",
    "Layer": "layers",
    "Net": "net",
    "Param": "layers",
    "Solver": "solvers",
    "layer_types": "layers",
    "load": "module",
    "optimize": "runtime",
    "register_layer": "layers",
    "restore": "module.pickling",
    "to_torch": "converters.to_torch",
    "transform": "preprocessing",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
