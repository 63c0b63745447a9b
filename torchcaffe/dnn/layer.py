"""What `Net.getLayer` returns."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.shapes import Shape, count, show
from ..errors import UsageError, WeightsError
from ..formats import StoredBlob
from ..graph import Node
from .opencv import as_floats, mat_shape, raising_cv2_errors, refused


class Layer:
    """A layer's `name`, `type` and `blobs`. Reading `blobs` gives copies; assign to change them."""

    def __init__(
        self,
        name: str,
        type: str,
        tops: Sequence[str] = (),
        origin: int | None = None,
        bottoms: Sequence[str] = (),
    ) -> None:
        self.name, self.type = name, type
        self.preferableTarget = 0
        self._bottoms, self._tops, self._origin = list(bottoms), list(tops), origin
        self._top_names = list(tops)  # which setInputsNames changes
        self._stored: Mapping[int, StoredBlob] = {}
        self._assigned = False
        self._changed: set[str] = set()  # its net's layers whose blobs are new since the last run

    def __repr__(self) -> str:
        return f"<layer {self.name!r} ({self.type})>"

    @property
    def blobs(self) -> tuple[Array, ...]:
        arrays = [self._stored[index].data for index in sorted(self._stored)]
        if self.type == "InnerProduct":  # OpenCV keeps this bias as a row
            arrays[1:] = [bias.reshape(1, -1) for bias in arrays[1:]]
        return tuple(np.array(a, np.float32).reshape(mat_shape(a.shape)) for a in arrays)

    @blobs.setter
    def blobs(self, arrays: Any) -> None:
        with raising_cv2_errors():
            if not isinstance(arrays, list | tuple):
                raise UsageError(f"layer {self.name!r}: give its blobs as a list of arrays")
            copies = [as_floats(array, f"a blob of layer {self.name!r}") for array in arrays]
        self._stored, self._assigned = dict(enumerate(map(StoredBlob, copies))), True
        self._changed.add(self.name)

    def outputNameToIndex(self, outputName: str) -> int:
        """For layer 0, the position of that input or -1. OpenCV's other layers say 0."""
        if self._origin is not None:
            return 0
        return self._top_names.index(outputName) if outputName in self._top_names else -1

    finalize = refused("Layer.finalize", "call the net's getLayersShapes")
    run = refused("Layer.run", "call the net's forward with this layer's name")

    def _blobs_for(self, node: Node) -> dict[int, StoredBlob]:
        """The blobs to load. Assigned ones take the layer's shapes, and may leave out a bias."""
        blobs = dict(self._stored)
        if not (self._assigned and blobs):
            return blobs
        for index, spec in enumerate(node.param_specs):
            if index in blobs:
                given = blobs[index].data
                if not _same_layout(given.shape, spec.shape):
                    raise WeightsError(
                        f"{node.label}: blob {index} was assigned with shape {show(given.shape)}, "
                        f"but must be {show(spec.shape)}, give or take joined axes and axes of 1"
                    )
                blobs[index] = StoredBlob(given.reshape(spec.shape))
            elif spec.name == "bias" and self.type != "Scale":  # whose one blob is OpenCV's bias
                blobs[index] = StoredBlob(np.zeros(spec.shape, np.float32))
        return blobs


def _same_layout(a: Shape, b: Shape) -> bool:
    """Whether one shape only joins axes of the other. A transposed one would scramble values."""
    cuts_a, cuts_b = set(accumulate(a, mul, initial=1)), set(accumulate(b, mul, initial=1))
    return count(a) == count(b) and (cuts_a <= cuts_b or cuts_b <= cuts_a)
