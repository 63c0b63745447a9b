"""The part of `cv2.dnn` that runs Caffe models, which OpenCV 5 removed.

Every other name, such as `blobFromImage` or `NMSBoxes`, is looked up in `cv2.dnn`.
"""

from typing import Any

from ..errors import UsageError
from . import constants
from .custom_layers import registerLayer, unregisterLayer
from .layer import Layer
from .models import ClassificationModel, DetectionModel, KeypointsModel, Model, SegmentationModel
from .net import Net
from .opencv import native as _native
from .patching import install
from .reading import readNet, readNetFromCaffe

__all__ = [
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "Layer",
    "Model",
    "Net",
    "SegmentationModel",
    "install",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "unregisterLayer",
]

_CONSTANTS = {**constants.BACKENDS, **constants.TARGETS}


def __getattr__(name: str) -> Any:
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    missing = f"module {__name__!r} has no attribute {name!r}"
    if name.startswith("_"):
        raise AttributeError(missing)
    try:
        return _native(name)
    except AttributeError:
        raise AttributeError(missing) from None
    except UsageError as error:
        raise AttributeError(f"{missing}: {error}") from None


def __dir__() -> list[str]:
    return [*__all__, *_CONSTANTS]
