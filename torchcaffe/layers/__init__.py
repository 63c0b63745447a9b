"""The layer contract, how a layer is called, and all layer types."""

from . import forks, stock  # noqa: F401
from .base import Layer, Param, Source
from .context import Context
from .registry import find_layer_type, layer_types, register_layer

__all__ = [
    "Context",
    "Layer",
    "Param",
    "Source",
    "find_layer_type",
    "layer_types",
    "register_layer",
]
