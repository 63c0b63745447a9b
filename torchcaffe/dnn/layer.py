"""What `Net.getLayer` returns."""

from typing import Any

from ..core.arrays import Array
from ..errors import UsageError
from ..formats import StoredBlob
from .contents import Contents, Entry
from .opencv import as_floats, raising_cv2_errors, refused


class Layer:
    """A layer's `name`, `type` and `blobs`. Reading `blobs` gives copies; assign to change them."""

    def __init__(self, entry: Entry, contents: Contents) -> None:
        self.name, self.type = entry.name, entry.type
        self._entry, self._contents = entry, contents

    def __repr__(self) -> str:
        return f"<layer {self.name!r} ({self.type})>"

    @property
    def preferableTarget(self) -> int:
        """The net's target."""
        return self._contents.target

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Its weights, as arrays. Assign to replace them."""
        return self._entry.arrays()

    @blobs.setter
    def blobs(self, arrays: Any) -> None:
        with raising_cv2_errors():
            if not isinstance(arrays, list | tuple):
                raise UsageError(f"layer {self.name!r}: give its blobs as a list of arrays")
            copies = [as_floats(array, f"a blob of layer {self.name!r}") for array in arrays]
        self._entry.stored, self._entry.assigned = dict(enumerate(map(StoredBlob, copies))), True
        self._contents.changed.add(self._entry.name)

    def outputNameToIndex(self, outputName: str) -> int:
        """For layer 0, the position of that input or -1. OpenCV's other layers say 0."""
        return self._contents.input_index(outputName) if self._entry.origin is None else 0

    finalize = refused("Layer.finalize", "call the net's getLayersShapes")
    run = refused("Layer.run", "call the net's forward with this layer's name")
