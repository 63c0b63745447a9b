"""`install`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..core.extras import require
from ..core.options import listed
from . import constants
from .custom_layers import registerLayer, unregisterLayer
from .models import MODELS, Model, is_for_caffe
from .opencv import displaced, native
from .reading import readNet, readNetFromCaffe


def install(*, allow_python: bool = False, fork_options: Iterable[str] = ()) -> None:
    """Put Caffe support back on OpenCV 5's `cv2`. OpenCV 4, which has its own, is left alone.

    The options apply to every net that is then read through `cv2`.
    """
    cv2 = require("cv2", "images")
    if hasattr(cv2.dnn, "readNetFromCaffe") and not displaced:
        return
    if not displaced:
        names = ["readNet", *(model.__name__ for model in MODELS)]
        displaced.update({name: getattr(cv2.dnn, name) for name in names})
        cv2.dnn_registerLayer = _both(registerLayer, cv2.dnn_registerLayer)
        cv2.dnn_unregisterLayer = _both(unregisterLayer, cv2.dnn_unregisterLayer)
    options: dict[str, Any] = {"allow_python": allow_python, "fork_options": listed(fork_options)}
    cv2.dnn.readNetFromCaffe = partial(readNetFromCaffe, **options)
    cv2.dnn.readNet = partial(readNet, **options)
    for model in MODELS:
        chooser = _choosing(model, options)
        setattr(cv2.dnn, model.__name__, chooser)
        setattr(cv2, f"dnn_{model.__name__}", chooser)
    for name, value in {**constants.BACKENDS, **constants.TARGETS}.items():
        vars(cv2.dnn).setdefault(name, value)


def _both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    """Nets of other formats still need OpenCV's own registry."""

    def call(*args: Any, **named: Any) -> None:
        ours(*args, **named)
        theirs(*args, **named)

    return call


def _choosing(ours: type[Model], options: dict[str, Any]) -> type:
    """A class that makes ours for a Caffe model, and OpenCV's for any other.

    It derives from neither: freeing an instance of a subclass of OpenCV's corrupts the heap.
    """
    theirs = native(ours.__name__)

    class Chooser(type):
        def __call__(cls, *args: Any, **named: Any) -> Any:
            if is_for_caffe(*args, **named):
                return ours(*args, **{**options, **named})
            return theirs(*args, **named)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (ours, theirs))

    return Chooser(ours.__name__, (), {"__module__": theirs.__module__})
