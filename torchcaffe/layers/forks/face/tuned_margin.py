"""AM-Softmax's margin that tunes itself. Its fork has it for the GPU only."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape, count, show
from ....errors import ShapeError
from ....formats.schema import Message, optional
from ...base import Param, Tops
from ...context import Context
from ...registry import fork_layer
from ..choices import StoredBlobs, fork_clue
from .margins import Margin

_FIRST_SHIFTS = 20


def _mean_shift(values: Tensor, centre: Tensor, shifts: int) -> Tensor:
    """Moves to the mean of the values within 0.1, until that is a move of less than 0.001."""
    is_done = torch.zeros_like(centre, dtype=torch.bool)
    for _ in range(shifts):
        start = centre.where(((values - centre).abs() < 0.1).any(), values.mean())
        near = (values - start).abs() < 0.1
        moved = (values.where(near, 0).sum() / near.sum()).where(near.any(), start)
        centre, is_done = centre.where(is_done, moved), is_done | ((moved - start).abs() < 1e-3)
    return centre


@fork_layer("GlobalLSEMargin")
class GlobalLSEMargin(Margin):
    """AM-Softmax's. Subtracts the label's usual lead over the others' log-sum-exp, then scales.

    The scale is learned, or a third bottom has one for each item. A second top has the scale, the
    means of the labels' scores, of the log-sum-exps and of the best rivals, and the margin.
    """

    bottom_count = (2, 3)
    top_count = (1, 2)
    overwrites_param_diffs = True

    def __init__(self, spec: Message) -> None:
        settings = spec.scale_param
        has_filler, most = settings.HasField("filler"), optional(settings, "max_value")
        self._filler = Filler.from_message(settings.filler) if has_filler else Filler(value=30)
        self._limits = settings.min_value, math.inf if most is None else most
        self._bottom_count, self._top_count = len(spec.bottom), len(spec.top)

    def setup(self, *bottoms: Shape) -> list[Param]:
        return [Param("scale", (1,), self._filler), Param("margin", (1,), learned=False)]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, 2), (1,), (1,)][: self._bottom_count]

    def reshape(self, scores: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        tops = [*super().reshape(scores, labels), (5,)][: self._top_count]
        if others and count(others[0]) != scores[0]:
            raise ShapeError(f"it needs {scores[0]} scales, but they have shape {show(others[0])}")
        return tops

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor, *others: Tensor) -> Tops:
        *norms, learned, margin = others
        learned = learned.clamp(*self._limits)
        scale = norms[0].reshape(-1, 1) if norms else learned
        rows, is_own = self._own(scores, labels)
        own, rivals = self._picked(rows, is_own), rows.masked_fill(is_own, -math.inf)
        soft_best = (rivals * scale).logsumexp(1, keepdim=True) / scale
        leads = own - soft_best
        first = _mean_shift(leads, leads.mean(), _FIRST_SHIFTS)
        new = first.where(margin == 0, 0.9 * margin + 0.1 * _mean_shift(leads, margin, 1))
        margin = margin.where(new.isnan(), new)
        ctx.new_state = learned.clone(), margin
        rows = torch.where(is_own, rows - margin.clamp(min=0), rows)
        ctx.save(rows, scale.clone())
        means = [x.mean() for x in (scale, own, soft_best, rivals.amax(1).clamp(min=-1), margin)]
        return [(rows * scale).reshape(scores.shape), torch.stack(means)][: self._top_count]

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        for kept, new in zip(params, state, strict=True):
            kept.data.copy_(new)
        return ()

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> list[Tensor | None]:
        rows, scale = ctx.saved
        g = g.flatten(1)
        dx, by_item = (g * scale).reshape(ctx.shapes[0]), (g * rows).sum(1)
        if self._bottom_count == 3:
            return [dx, None, by_item.reshape(ctx.shapes[2]), g.new_zeros(1)]
        return [dx, None, by_item.sum().reshape(1)]


@fork_clue("GlobalLSEMargin")
def _spare_the_scale_from_decay(net: Message, stored: StoredBlobs) -> None:
    for layer in net.layer:
        if layer.type == "GlobalLSEMargin" and not layer.param:
            layer.param.add(lr_mult=float(len(layer.bottom) == 2), decay_mult=0)
