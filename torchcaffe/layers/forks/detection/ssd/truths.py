"""The rows that AnnotatedData gives: image, class, instance, four corners, difficult."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from .....core.shapes import Shape, count, show
from .....errors import ShapeError, UsageError


class Truths(NamedTuple):
    """The rows by column, with one of image -1 after them, so that there is always one."""

    images: Tensor
    labels: Tensor
    boxes: Tensor
    difficult: Tensor

    @classmethod
    def of(cls, blob: Tensor, merge_objects: bool) -> "Truths":
        """RefineDet's layers of two classes merge the objects: each class above 1 is 1."""
        rows = pad(blob.detach().reshape(-1, 8), (0, 0, 0, 1), value=-1)
        labels = rows[:, 1].long()
        labels = labels.clamp(max=1) if merge_objects else labels
        return cls(rows[:, 0].long(), labels, rows[:, 3:7], rows[:, 7] != 0)


def check_rows(shape: Shape, width: int, noun: str) -> None:
    """A list of boxes has its rows on the last axis but one."""
    if len(shape) < 2 or shape[-1] != width or count(shape[:-2]) != 1:
        raise ShapeError(f"the {noun} must have shape (1, 1, boxes, {width}), not {show(shape)}")


def background_error(noun: str, background: int) -> UsageError:
    """For a box of the class that stands for no object."""
    return UsageError(
        f"a {noun} has class {background}, which is the background; number the objects' classes "
        "without it, or change background_label_id"
    )


def signed(label: int) -> int:
    """The fork reads its unsigned `background_label_id` into an int, so 4294967295 is none."""
    return label if label < 2**31 else label - 2**32
