"""What this package needs to know of cv2, which need not be installed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import numpy as np

from ..core.arrays import Array
from ..core.extras import require
from ..core.shapes import Shape
from ..errors import CaffeError, UnsupportedError, UsageError

# OpenCV's own members of cv2.dnn, where `install` has put others in their place.
displaced: dict[str, Any] = {}


def native(name: str) -> Any:
    """OpenCV's own `cv2.dnn.<name>`."""
    return displaced.get(name) or getattr(require("cv2", "images").dnn, name)


def tick_frequency() -> float:
    cv2 = sys.modules.get("cv2")
    return cv2.getTickFrequency() if cv2 else 1e9


def mat_shape(shape: Shape) -> Shape:
    """A Mat has at least two axes, so a vector is a column."""
    return (*shape, 1, 1)[: max(len(shape), 2)]


def as_floats(values: Any, what: str) -> Array:
    """A float32 copy of an array or a UMat."""
    array = np.asarray(values.get() if type(values).__name__ == "UMat" else values)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} must be an array of numbers, not {type(values).__name__}")
    return np.array(array, np.float32, order="C")


@contextmanager
def raising_cv2_errors() -> Iterator[None]:
    """Scripts catch `cv2.error`, so make ours that as well."""
    try:
        yield
    except (CaffeError, OSError) as error:
        cv2 = sys.modules.get("cv2")
        if cv2 is None or isinstance(error, cv2.error):
            raise
        kind: Any = type(error)
        both = _also(kind, cv2.error)(*error.__reduce__()[1])  # `args` lacks a file's name
        raise both.with_traceback(error.__traceback__) from error.__cause__


def refused(name: str, way_out: str) -> Callable[..., NoReturn]:
    """A method that OpenCV has and we lack."""

    def method(*args: Any, **named: Any) -> NoReturn:
        with raising_cv2_errors():
            raise UnsupportedError(f"torchcaffe.dnn does not support {name}; {way_out}")

    method.__doc__ = f"Raises, as `{name}` is not supported; {way_out}."
    return method


@cache
def _also(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:
        return ours, *ours.__reduce__(self)[1:]  # another process cannot find this class

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, theirs), members)
