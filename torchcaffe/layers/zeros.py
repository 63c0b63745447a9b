"""Caffe's ReLU gives 0 where torch's gives -0. To mend it takes a pass, which few readers need."""

from typing import Literal

from ..kernels.onednn import Rectifier
from .base import Layer

ZeroRule = Literal["forgets", "adds", "passes", "tells"]


def is_plain_relu(layer: Layer) -> bool:
    return layer.as_rectifier() == Rectifier()


def zero_rule(layer: Layer) -> ZeroRule:
    """What the layer does with a -0 in a bottom.

    One that "adds" or "passes" may hand it on to its tops. Only one that "tells" can do more.
    """
    if is_plain_relu(layer) or layer.as_product():
        return "forgets"
    if layer.adds_two_bottoms():
        return "adds"
    return "passes" if layer.passes_zeros or layer.only_moves_values else "tells"
