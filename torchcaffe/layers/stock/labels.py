"""Labels and indices, which Caffe keeps as floats and never checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.shapes import Shape, canonical_axis, count, show
from ...errors import ShapeError, UsageError
from ...kernels.modes import can_read


class Indices(NamedTuple):
    safe: Tensor  # integers in range, also where ignored or wrong
    used: Tensor  # false where ignored
    wrong: Tensor | None  # whether any is out of range, where that could not be raised

    def flag(self, result: Tensor) -> Tensor:
        """The result, or NaN if an index was out of range."""
        return result if self.wrong is None else torch.where(self.wrong, torch.nan, result)


def read_indices(
    values: Tensor, limit: int, ignore: int | None = None, noun: str = "label"
) -> Indices:
    """Truncate to integers, which must be below `limit`.

    Eager code on the CPU raises for those that are not. Elsewhere that would wait for the device,
    or break the graph, so the layer's result becomes NaN instead.
    """
    whole = values.long()
    safe = whole.clamp(0, limit - 1)
    wrong = ~((values > -1) & (safe == whole))  # the first test finds NaN
    if ignore is None:
        used = torch.ones_like(wrong)
    else:
        used = whole != ignore
        wrong = wrong & used
    if not can_read(values):
        return Indices(safe, used, wrong.any())
    if wrong.any():
        way_out = "; fix the data, or set ignore_label or num_output" if noun == "label" else ""
        value = float(values[wrong].flatten()[0])
        raise UsageError(f"{noun} {value:g} is out of range: it must be 0 to {limit - 1}{way_out}")
    return Indices(safe, used, None)


def class_layout(scores: Shape, axis: int) -> tuple[int, int, int]:
    """The counts before, on and after the class axis."""
    axis = canonical_axis(axis, scores)
    return count(scores[:axis]), scores[axis], count(scores[axis + 1 :])


def require_label_count(scores: Shape, labels: Shape, expected: int) -> None:
    if count(labels) != expected:
        raise ShapeError(
            f"a bottom of shape {show(scores)} needs {expected} labels, but they have shape "
            f"{show(labels)}"
        )
