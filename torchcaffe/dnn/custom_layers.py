"""Layers written in Python for `cv2.dnn_registerLayer`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import layers
from ..core.shapes import Shape, show
from ..errors import ShapeError, UsageError
from ..layers.helpers import differ_only_in_ones
from .opencv import as_floats, mat_shape, raising_cv2_errors

_classes: dict[str, list[Any]] = {}


@raising_cv2_errors()
def registerLayer(type: str, cls: Any) -> None:
    """Have `cls(params, blobs)` compute layers of that type, in place of any built-in ones.

    It needs `getMemoryShapes(shapes)` and `forward(arrays)`. Nets look it up when they first run.
    """
    if not (isinstance(type, str) and callable(cls)):
        raise UsageError("registerLayer takes a layer type's name and a class")
    _classes.setdefault(type, []).append(cls)


def unregisterLayer(type: str) -> None:
    """Undo the latest `registerLayer` for that type."""
    if _classes.get(type):
        _classes[type].pop()


def registered_class(type: str) -> Any:
    return _classes[type][-1] if _classes.get(type) else None


class CustomLayer(layers.Layer):
    """Runs a user's object on NumPy arrays."""

    type = "Custom"
    is_opaque = True
    bottom_count = (0, layers.base.MANY)
    top_count = (1, layers.base.MANY)

    def __init__(self, instance: Any, top_count: int) -> None:
        self._instance, self._top_count = instance, top_count
        self._bottoms: list[Shape] | None = None
        self._tops: list[Shape] = []

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        # Such objects keep what getMemoryShapes works out, so it must have seen the latest shapes.
        shapes = [mat_shape(tuple(shape)) for shape in bottoms]
        if shapes != self._bottoms:
            self._bottoms = None
            tops = self._enough(self._instance.getMemoryShapes(shapes), "getMemoryShapes")
            self._bottoms, self._tops = shapes, [tuple(map(int, shape)) for shape in tops]
        return self._tops

    def forward(self, ctx: layers.Context, *bottoms: Tensor) -> list[Tensor]:
        shapes = self.reshape(*ctx.shapes)
        arrays = [x.numpy(force=True).reshape(mat_shape(x.shape)).copy() for x in bottoms]
        results = self._enough(self._instance.forward(tuple(arrays)), "forward")
        tops = []
        for result, shape in zip(results, shapes, strict=True):
            array = as_floats(result, "each result of its forward")
            if not differ_only_in_ones(array.shape, shape):
                raise ShapeError(
                    f"its getMemoryShapes gave {show(shape)}, but its forward {show(array.shape)}"
                )
            top = torch.from_numpy(array.reshape(shape))
            tops.append(top.to(bottoms[0].device) if bottoms else top)
        return tops

    def _enough(self, results: Any, method: str) -> Sequence[Any]:
        is_list = isinstance(results, list | tuple)
        if not is_list or len(results) < self._top_count or any(type(r) is int for r in results):
            raise UsageError(f"its {method} must return a list with an item for each top")
        return results[: self._top_count]
