"""Caffe's files, to messages and arrays and back."""

from .blobs import StoredBlob, read_blob, write_blob
from .prototxt import Definition, parse_definition, read_definition, write_definition
from .weights import StoredLayer, StoredWeights, read_weights, write_weights

__all__ = [
    "Definition",
    "StoredBlob",
    "StoredLayer",
    "StoredWeights",
    "parse_definition",
    "read_blob",
    "read_definition",
    "read_weights",
    "write_blob",
    "write_definition",
    "write_weights",
]
