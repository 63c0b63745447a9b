"""pycaffe, on torchcaffe."""

from . import _caffe, io, proto, pycaffe  # noqa: F401
from ._caffe import *  # noqa: F403
from ._caffe import __version__  # noqa: F401
from ._mode import TEST, TRAIN
from .classifier import Classifier
from .detector import Detector
from .net_spec import NetSpec, layers, params, to_proto

__all__ = [
    "TEST",
    "TRAIN",
    "Classifier",
    "Detector",
    "NetSpec",
    "io",
    "layers",
    "params",
    "proto",
    "to_proto",
]
__all__ += _caffe.__all__
