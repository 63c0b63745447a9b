"""What a weights file holds, whatever its format."""

from dataclasses import dataclass

from .blobs import StoredBlob
from .schema import Message


@dataclass(frozen=True)
class StoredLayer:
    name: str
    blobs: dict[int, StoredBlob]  # by index; HDF5 leaves out those that another layer owns
    shared: frozenset[int] = frozenset()  # for writing: the blobs that another layer owns
    message: Message | None = None  # for writing: the layer's definition


@dataclass(frozen=True)
class StoredWeights:
    layers: list[StoredLayer]
    name: str = ""  # the net's
    source: str = "the weights"  # for messages
    hdf5: bool = False
    old_syntax: bool = False  # V0 or V1


def decode_name(name: bytes) -> str:
    """Caffe's names are any bytes. Those that are not UTF-8 come back from `encode_name`."""
    return name.decode(errors="surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
