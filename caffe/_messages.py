"""Arrays to BlobProto and Datum messages, and back."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from torchcaffe.core.arrays import Array
from torchcaffe.formats import blobs
from torchcaffe.formats.schema import Message

from ._fields import assign_proto
from .proto import caffe_pb2


def blobproto_to_array(blob: Message, return_diff: bool = False) -> Array:
    """The data or the diff, as float64. Any of the four legacy axes overrides `shape`."""
    field = "diff" if return_diff else "data"
    values = np.array(getattr(blob, field)[:], np.float64)
    return _shaped(values, blobs.stated_shape(blob), f"the BlobProto's {field}")


def array_to_blobproto(arr: Array, diff: Array | None = None) -> Message:
    stored = blobs.StoredBlob(
        np.asarray(arr, np.float32), None if diff is None else np.asarray(diff, np.float32)
    )
    # Parsing a whole buffer is far quicker than appending its values.
    return caffe_pb2.BlobProto.FromString(blobs.to_bytes(stored))


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[Array]:
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(str).blobs))


def array_to_datum(arr: Array, label: int | None = None) -> Message:
    """Store a (C, H, W) array: uint8 as bytes, any other type as floats."""
    if arr.ndim != 3:
        raise ValueError(f"a Datum holds (channels, height, width), not shape {arr.shape}")
    channels, height, width = arr.shape
    datum = caffe_pb2.Datum(channels=channels, height=height, width=width)
    if label is not None:
        assign_proto(datum, "label", label)
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(np.asarray(arr, np.float64).ravel().tolist())
    return datum


def datum_to_array(datum: Message) -> Array:
    """The values as (C, H, W): uint8 if they are bytes, otherwise float64."""
    shape = datum.channels, datum.height, datum.width
    if not datum.data:
        return _shaped(np.array(datum.float_data[:], np.float64), shape, "the Datum's float_data")
    what = "the Datum's data (an encoded image; decode it)" if datum.encoded else "the Datum's data"
    return _shaped(np.frombuffer(datum.data, np.uint8).copy(), shape, what)


def _shaped(values: Array, shape: Sequence[int], what: str) -> Array:
    if values.size != math.prod(shape):
        raise ValueError(f"{what} has {values.size} values, but the shape is {tuple(shape)}")
    return values.reshape(tuple(shape))
