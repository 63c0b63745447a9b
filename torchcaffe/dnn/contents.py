"""What a Net shares with its Layers and Models, whose own public names are OpenCV's alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

import numpy as np

from ..core.arrays import Array
from ..core.shapes import Shape, count, show
from ..errors import WeightsError
from ..formats import StoredBlob
from ..graph import Node
from .opencv import mat_shape


@dataclass(eq=False)
class Entry:
    """One of OpenCV's numbered layers."""

    name: str
    type: str
    tops: Sequence[str] = ()
    origin: int | None = None  # its position in the file; None for layer 0
    bottoms: Sequence[str] = ()
    stored: Mapping[int, StoredBlob] = field(default_factory=dict)
    assigned: bool = False  # a script gave `stored`

    def arrays(self) -> tuple[Array, ...]:
        arrays = [self.stored[index].data for index in sorted(self.stored)]
        if self.type == "InnerProduct":  # OpenCV keeps this bias as a row
            arrays[1:] = [bias.reshape(1, -1) for bias in arrays[1:]]
        return tuple(np.array(a, np.float32).reshape(mat_shape(a.shape)) for a in arrays)

    def blobs_for(self, node: Node) -> dict[int, StoredBlob]:
        """The blobs to load. Assigned ones take the layer's shapes, and may leave out a bias."""
        blobs = dict(self.stored)
        if not (self.assigned and blobs):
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


@dataclass
class Contents:
    source: str = "the empty net"
    layers: list[Entry] = field(default_factory=lambda: [Entry("_input", "")])  # by id
    input_names: list[str] = field(default_factory=list)  # which setInputsNames changes
    declared: dict[str, Shape] = field(default_factory=dict)  # the inputs' shapes, by blob
    changed: set[str] = field(default_factory=set)  # the layers assigned to since the last run
    target: int = 0

    @property
    def inputs(self) -> Sequence[str]:
        return self.layers[0].tops

    def input_index(self, name: str) -> int:
        return self.input_names.index(name) if name in self.input_names else -1


class Holder:
    """A Net, or a Model of one."""

    _contents: Contents

    def _share_contents(self, other: Holder) -> None:
        self._contents = other._contents


def _same_layout(a: Shape, b: Shape) -> bool:
    """Whether one shape only joins axes of the other. A transposed one would scramble values."""
    cuts_a, cuts_b = set(accumulate(a, mul, initial=1)), set(accumulate(b, mul, initial=1))
    return count(a) == count(b) and (cuts_a <= cuts_b or cuts_b <= cuts_a)
