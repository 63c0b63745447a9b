"""ArgMax and Accuracy. Neither has a backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.shapes import Shape, canonical_axis, count, show, with_size
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message, optional
from ..base import Layer, Tops
from ..context import Context
from ..forms import Form, with_trailing_axes
from ..plain import metrics as plain
from ..registry import stock_layer
from .labels import class_layout, read_indices, require_label_count


@stock_layer("ArgMax")
class ArgMax(Layer):
    """The `top_k` largest of each item, or along `axis`. Ties go to the highest index."""

    refused_bottoms = constant_tops = discrete_tops = (0,)

    def __init__(self, spec: Message) -> None:
        self.top_k: int = spec.argmax_param.top_k
        self.out_max_val: bool = spec.argmax_param.out_max_val
        self.axis: int | None = optional(spec.argmax_param, "axis")
        if not self.top_k:
            raise DefinitionError("top_k must be above 0")

    def reshape(self, x: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis or 0, x)
        _require_top_k(self.top_k, count(x[1:]) if self.axis is None else x[axis], x)
        if self.axis is None:
            return [(x[0], 1 + self.out_max_val, self.top_k, *[1] * (len(x) - 3))]
        return [with_size(x, axis, self.top_k)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if self.axis is not None:
            indices, values = self._largest(x, self.axis)
            return values if self.out_max_val else indices
        both = self._largest(x.reshape(x.shape[0], count(x.shape[1:])), 1)
        y = torch.stack(both[: 1 + self.out_max_val], 1)
        return y.reshape(*y.shape, *[1] * (x.dim() - 3))

    def _largest(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        flipped = x.flip(axis)  # torch prefers the lowest index
        if self.top_k == 1:
            values, indices = flipped.max(axis, keepdim=True)
        else:
            ordered = flipped.sort(dim=axis, descending=True, stable=True)
            values, indices = (part.narrow(axis, 0, self.top_k).clone() for part in ordered)
        return (x.shape[axis] - 1 - indices).to(x.dtype), values

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if self.axis is not None:
            return [plain.TopK(self.top_k, self.axis), lambda found: found[1 - self.out_max_val]]

        def joined(found: Tensor) -> Tensor:
            both = torch.stack([found[1], found[0]][: 1 + self.out_max_val], 1)
            return with_trailing_axes(both, len(bottoms[0]) - 3)

        return [lambda x: x.reshape(x.shape[0], -1), plain.TopK(self.top_k), joined]


@stock_layer("Accuracy")
class Accuracy(Layer):
    """The share of labels among the `top_k` scores; a second top has it by class."""

    bottom_count = (2, 2)
    top_count = (1, 2)
    refused_bottoms = constant_tops = (0, 1)

    def __init__(self, spec: Message) -> None:
        self.top_k: int = spec.accuracy_param.top_k
        self.axis: int = spec.accuracy_param.axis
        self.ignore_label: int | None = optional(spec.accuracy_param, "ignore_label")
        self._per_class = len(spec.top) == 2

    def reshape(self, scores: Shape, labels: Shape) -> list[Shape]:
        outer, classes, inner = class_layout(scores, self.axis)
        require_label_count(scores, labels, outer * inner)
        _require_top_k(self.top_k, classes, scores)
        return [(), (classes,)] if self._per_class else [()]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tops:
        outer, classes, inner = class_layout(scores.shape, self.axis)
        scores = scores.reshape(outer, classes, inner)
        label = read_indices(labels.reshape(outer, 1, inner), classes, self.ignore_label)
        # Master's rule: a tie counts against the true class.
        rivals = (scores >= scores.gather(1, label.safe)).sum(1, keepdim=True) - 1
        right, used = ((rivals < self.top_k) & label.used).long(), label.used.long()
        counts = [(right.sum(), used.sum())]
        if self._per_class:
            zeros, index = used.new_zeros(classes), label.safe.flatten()
            counts.append(
                (
                    zeros.scatter_add(0, index, right.flatten()),
                    zeros.scatter_add(0, index, used.flatten()),
                )
            )
        return [label.flag(hits.to(scores.dtype) / total.clamp(min=1)) for hits, total in counts]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        accuracy = plain.Accuracy(self.top_k, self.axis, self.ignore_label)
        return accuracy if self._per_class else [accuracy, lambda found: found[0]]


def _require_top_k(top_k: int, available: int, x: Shape) -> None:
    if top_k > available:
        raise ShapeError(f"top_k is {top_k}, but shape {show(x)} offers {available} values")
