"""Person search's OIM loss: tables of features, which training fills and no gradient moves.

The fork fills them in backward. Here a forward in TRAIN does, if their lr_mult is not 0.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Diffs, Layer, Param, Tops
from ...context import Context
from ...registry import fork_layer
from ...stock.labels import require_label_count


class _Table(Layer):
    bottom_count = (2, 2)
    allows_in_place = False
    unforced_bottoms = (1,)
    size: int

    def setup(self, x: Shape, labels: Shape) -> list[Param]:
        self.features = count(x[1:])
        return [Param("table", (self.size, self.features))]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, count(stored.get(0, ())) // self.size), (1,)]

    def reshape(self, x: Shape, labels: Shape) -> list[Shape]:
        if len(x) < 2 or count(x[1:]) != self.features:
            raise ShapeError(f"the bottom must be (N, {self.features}), but has shape {show(x)}")
        require_label_count(x, labels, x[0])
        return [(x[0], self.size)]

    def _scores(self, ctx: Context, x: Tensor, table: Tensor) -> Tensor:
        if any(ctx.needs):
            ctx.save(table.clone(), constant=True)
        return x.flatten(1) @ table.T

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        for kept, new in zip(params, state, strict=False):
            kept.data.copy_(new)
        return state[len(params) :]

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Diffs:
        dx = (g @ ctx.saved[0]).reshape(ctx.shapes[0]) if ctx.needs[0] else None
        return [dx, None, *map(g.new_zeros, ctx.shapes[2:])]  # weight decay still applies

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * count(tops[0]) * self.features


@fork_layer("LabeledMatching", block="labeled_matching_param")
class LabeledMatching(_Table):
    """Person search's. Products with each identity's moving mean; and labels, -1 for strangers."""

    top_count = (2, 2)
    constant_tops = (1,)

    def __init__(self, spec: Message) -> None:
        self.size = spec.labeled_matching_param.num_classes
        self.momentum: float = spec.labeled_matching_param.momentum
        if self.size < 1:
            raise DefinitionError("num_classes must be above 0")

    def setup(self, x: Shape, labels: Shape) -> list[Param]:
        return [*super().setup(x, labels), Param("ages", (self.size,))]

    def reshape(self, x: Shape, labels: Shape) -> list[Shape]:
        return [*super().reshape(x, labels), labels]

    def forward(self, ctx: Context, x: Tensor, labels: Tensor, table: Tensor, ages: Tensor) -> Tops:
        whole = labels.flatten().long()
        is_known = (whole >= 0) & (whole < self.size)
        if ctx.training and ctx.needs[2]:
            rows, counts = whole.clamp(0, self.size - 1), is_known.to(x.dtype)
            # Items go in one by one, so each fades once for every later one of its identity.
            later = (whole[:, None] == whole).triu(1).sum(1).to(x.dtype)
            shares = (1 - self.momentum) * self.momentum**later
            added = (x.flatten(1) * shares[:, None]).where(is_known[:, None], 0)
            seen = torch.zeros_like(ages).index_add(0, rows, counts)
            faded = table * (self.momentum**seen)[:, None]
            ctx.new_state = faded.index_add(0, rows, added), (ages + 1).masked_fill(seen > 0, 0)
        return self._scores(ctx, x, table), labels.where(is_known.reshape(labels.shape), -1)


@fork_layer("UnlabeledMatching", block="unlabeled_matching_param")
class UnlabeledMatching(_Table):
    """Person search's. Products with a circular queue of the items whose label was -1."""

    carries_state = True  # the queue's end

    def __init__(self, spec: Message) -> None:
        self.size = spec.unlabeled_matching_param.queue_size
        if self.size < 1:
            raise DefinitionError("queue_size must be above 0")

    def forward(self, ctx: Context, x: Tensor, labels: Tensor, table: Tensor) -> Tensor:
        if ctx.training and ctx.needs[2]:
            is_new = labels.flatten().long() == -1
            total, ranks = is_new.sum(), is_new.cumsum(0) - 1
            end = ctx.state[0].to(x.device) if ctx.state else torch.zeros_like(total)
            stays = is_new & (ranks >= total - self.size)
            places = ((end + ranks) % self.size).where(
                stays, self.size
            )  # the rest go to a spare row
            queue = torch.cat([table, table[:1]]).index_copy(0, places, x.flatten(1))
            ctx.new_state = queue[:-1], (end + total) % self.size
        return self._scores(ctx, x, table)
