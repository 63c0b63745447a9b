"""pycaffe's Blob, which scripts and Python layers see."""

import operator
from typing import SupportsIndex

from .arrays import Array
from .blob import Blob


class NumpyBlob:
    """`data` and `diff` are writable NumPy views of the net's own memory.

    On a GPU they view a copy on the host, which is brought up to date when they are asked for.
    """

    def __init__(self, blob: Blob) -> None:
        self._blob = blob

    @property
    def torch_blob(self) -> Blob:
        """The same blob, as a `torchcaffe.Blob`."""
        return self._blob

    @property
    def data(self) -> Array:
        return self._blob.data_memory.on_host(self._blob.shape).numpy()

    @property
    def diff(self) -> Array:
        return self._blob.diff_memory.on_host(self._blob.shape).numpy()

    @property
    def shape(self) -> list[int]:
        return list(self._blob.shape)

    @property
    def count(self) -> int:
        return self._blob.count()

    @property
    def num(self) -> int:
        return self._blob.num

    @property
    def channels(self) -> int:
        return self._blob.channels

    @property
    def height(self) -> int:
        return self._blob.height

    @property
    def width(self) -> int:
        return self._blob.width

    def reshape(self, *sizes: SupportsIndex) -> None:
        """Takes separate integers: `blob.reshape(1, 3, 224, 224)`."""
        self._blob.reshape([operator.index(size) for size in sizes])
