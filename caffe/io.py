"""Images, messages and preprocessing."""

from typing import Any

from torchcaffe.core.extras import require

from ._images import load_image, oversample, resize_image
from ._messages import (
    array_to_blobproto,
    array_to_datum,
    arraylist_to_blobprotovector_str,
    blobproto_to_array,
    blobprotovector_str_to_arraylist,
    datum_to_array,
)
from ._transformer import Transformer
from .proto import caffe_pb2

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",
    "datum_to_array",
    "load_image",
    "oversample",
    "resize",
    "resize_image",
]


def resize(*arguments: Any, **options: Any) -> Any:
    """scikit-image's own `resize`, which scripts reach through this module."""
    return require("skimage.transform", "pycaffe").resize(*arguments, **options)
