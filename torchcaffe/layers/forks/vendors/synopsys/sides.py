"""Padding that is given side by side, or left to TensorFlow's "SAME" rule."""

from collections.abc import Sequence

from .....errors import DefinitionError
from .....formats.schema import Message

# Left, right, top and bottom, as `F.pad` takes them.
Margins = tuple[int, ...]

_SIDES = ("pad_l", "pad_r", "pad_t", "pad_b")
_SAME = 1


def has_sides(settings: Message) -> bool:
    """The fork tests the values, so that four zeros leave Caffe's own `pad` in force."""
    return any(getattr(settings, name) for name in (*_SIDES, "pad_type"))


def take_margins(settings: Message) -> Margins | None:
    """The padding of a convolution or a pooling, which it clears; None stands for "SAME"."""
    margins, is_same = tuple(getattr(settings, name) for name in _SIDES), settings.pad_type == _SAME
    if settings.pad_type > _SAME:
        raise DefinitionError('pad_type must be 0, or 1 for TensorFlow\'s "SAME"')
    if settings.pad or settings.pad_h or settings.pad_w or (is_same and any(margins)):
        raise DefinitionError("give only one of pad, pad_h and pad_w, pad_l/r/t/b, and pad_type")
    for name in (*_SIDES, "pad_type", "pad", "pad_h", "pad_w"):
        settings.ClearField(name)
    return None if is_same else margins


def undone(margins: Sequence[int]) -> list[int]:
    """The margins that cut those off again."""
    return [-margin for margin in margins]
