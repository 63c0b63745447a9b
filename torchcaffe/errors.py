"""What torchcaffe raises and warns with."""

import difflib
import inspect
import warnings
from collections.abc import Iterable

_NOT_THE_USERS = ("torchcaffe", "caffe", "contextlib", "torch")


class CaffeError(Exception):
    """Base of every error about a user's file or call."""


class FormatError(CaffeError):
    """A file is not what it was given as, or is damaged."""


class DefinitionError(CaffeError):
    """A definition breaks one of Caffe's rules."""


class UnsupportedError(DefinitionError):
    """A definition holds a layer type or field that torchcaffe does not implement."""


class ShapeError(CaffeError):
    """Shapes do not fit together."""


class WeightsError(CaffeError):
    """Weights do not fit the net."""


class UsageError(CaffeError):
    """A call's arguments or input values are wrong."""


class ConversionError(CaffeError):
    """A model cannot be converted exactly, or the result does not match it."""


class DivergenceError(CaffeError):
    """Training has made the weights NaN or infinite."""


class CaffeWarning(UserWarning):
    """The net runs, but perhaps not as its user expects."""


def warn(message: str) -> None:
    """Issue a CaffeWarning that points at the user's call."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, CaffeWarning, stacklevel=level)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing."""
    # Every block's name ends in _param, which would make them all look alike.
    spellings = {choice.lower().removesuffix("_param"): choice for choice in choices}
    stem = word.lower().removesuffix("_param")[:100]  # difflib is quadratic
    nearest = difflib.get_close_matches(stem, spellings, n=1, cutoff=0.8)
    return f" (did you mean {spellings[nearest[0]]!r}?)" if nearest else ""


def printable(text: str) -> str:
    """Text from a user's file, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
