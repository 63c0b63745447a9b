"""Conversion to and from Caffe."""

from .check import Check
from .draw import draw
from .exports import to_onnx, to_pt2
from .files import convert
from .from_torch import to_caffe
from .mean import convert_mean
from .to_torch import to_source
from .upgrade import upgrade
from .weights import from_state_dict, to_state_dict

__all__ = [
    "Check",
    "convert",
    "convert_mean",
    "draw",
    "from_state_dict",
    "to_caffe",
    "to_onnx",
    "to_pt2",
    "to_source",
    "to_state_dict",
    "upgrade",
]
