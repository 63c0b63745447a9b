"""Reshape in place, which the forks of an older Caffe allow. ECO's files have it."""

from ..registry import fork_layer
from ..stock.views import Reshape


@fork_layer("Reshape", lambda spec: len(spec.top) == 1 and spec.top == spec.bottom)
class InPlaceReshape(Reshape):
    """From here on, the blob's name means the new shape. No value changes."""

    allows_in_place = True
