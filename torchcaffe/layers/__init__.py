"""Layer types. Importing a file registers those in it.

Pooling, Eltwise and Convolution are the examples to follow.
"""

from . import (  # noqa: F401
    activations,
    batch_norm,
    class_losses,
    convolution,
    distance_losses,
    dropout,
    eltwise,
    forks,
    inner_product,
    joining,
    lrn,
    metrics,
    mvn,
    pointwise,
    pooling,
    recurrent,
    reduction,
    scale,
    selection,
    softmax,
    sources,
    spp,
    views,
)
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
