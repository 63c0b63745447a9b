"""Greedy non-maximum suppression, a block of boxes at a time."""

import torch
from torch import Tensor

__all__ = ["suppress"]

# Memory grows with this times the number of boxes kept, never with the square of their number.
_BLOCK = 256
# Up to this limit, taking the best boxes of all groups first ends the work soonest.
_FEW = 4 * _BLOCK


def suppress(
    boxes: Tensor,
    threshold: float,
    *,
    offset: float = 0.0,
    inclusive: bool = False,
    eta: float = 1.0,
    limit: int | None = None,
    groups: Tensor | None = None,
    must_touch: bool = False,
) -> Tensor:
    """The indices, ascending, of the first `limit` boxes that no earlier kept box suppresses.

    `boxes` holds (xmin, ymin, xmax, ymax) rows, best first. A box is suppressed by an overlap
    (intersection over union) above `threshold`, or with `inclusive` also by one equal to it.
    `offset` is added to every side; with `must_touch`, it does not bridge a gap between boxes.
    Each kept box multiplies the threshold by `eta`, for as long as that exceeds 0.5. With
    `groups`, a label for each box, every group is treated by itself.
    """
    boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
    limit = len(boxes) if limit is None else limit
    thresholds = _thresholds(threshold, eta, boxes, limit)
    columns = _with_areas(boxes, offset)
    order = torch.arange(len(boxes), device=boxes.device)
    kept, finished = order[:0], []
    in_turn = groups if limit > _FEW else None
    for block in (order if in_turn is None else in_turn.argsort(stable=True)).split(_BLOCK):
        if in_turn is not None:  # the boxes of a finished group are no one's rivals
            is_open = in_turn[kept] == in_turn[block[:1]]
            finished.append(kept[~is_open])
            kept = kept[is_open]
        elif len(kept) >= limit:
            break
        rivals = torch.cat([kept, block])
        overlaps = _overlaps(columns[:, block], columns[:, rivals], offset, must_touch)
        competes = block[:, None] > rivals
        if groups is not None:
            competes &= groups[block, None] == groups[rivals]
        kept = rivals[_settle(overlaps, competes, thresholds, inclusive)]
    return (torch.cat([*finished, kept]).sort().values if finished else kept)[:limit]


def _thresholds(first: float, eta: float, like: Tensor, most: int) -> Tensor:
    """The threshold once 0, 1, 2, ... boxes are kept. The last one holds from then on."""
    thresholds = [torch.tensor(first, dtype=like.dtype, device="cpu")]
    while eta < 1 and thresholds[-1] > 0.5 and len(thresholds) < most:
        thresholds.append(thresholds[-1] * eta)
    return torch.stack(thresholds).to(like.device)


def _with_areas(boxes: Tensor, offset: float) -> Tensor:
    xmin, ymin, xmax, ymax = boxes.unbind(1)
    # An empty or inverted box meets no other. Any positive area makes its overlaps 0, not 0/0.
    areas = (xmax - xmin + offset) * (ymax - ymin + offset)
    return torch.stack([xmin, ymin, xmax, ymax, areas.clamp(min=torch.finfo(boxes.dtype).tiny)])


def _overlaps(rows: Tensor, columns: Tensor, offset: float, must_touch: bool) -> Tensor:
    a, b = rows[:, :, None], columns[:, None, :]
    sides = torch.minimum(a[2:4], b[2:4]).sub_(torch.maximum(a[:2], b[:2]))
    if must_touch:
        sides.masked_fill_(sides < 0, -offset)
    width, height = (sides.add_(offset) if offset else sides).clamp_(min=0)
    shared = width.mul_(height)
    return shared.div_((a[4] + b[4]).sub_(shared))


def _settle(overlaps: Tensor, competes: Tensor, thresholds: Tensor, inclusive: bool) -> Tensor:
    """Which columns are kept. The last ones are the rows' own boxes; the others are kept already.

    A box's fate depends only on those before it, so judging all of them over and over reaches the
    greedy answer: each round settles one more link of every chain of overlaps.
    """
    exceeds = torch.ge if inclusive else torch.gt
    settled = overlaps.shape[1] - overlaps.shape[0]
    keep = overlaps.new_ones(overlaps.shape[1])
    beaten_by = (exceeds(overlaps, thresholds[0]) & competes).to(keep.dtype)
    while True:
        if len(thresholds) > 1:
            kept_before = (competes & keep.bool()).sum(1).clamp_(max=len(thresholds) - 1)
            beaten_by = (exceeds(overlaps, thresholds[kept_before, None]) & competes).to(keep.dtype)
        verdict = (beaten_by @ keep == 0).to(keep.dtype)
        if torch.equal(verdict, keep[settled:]):
            return keep.bool()
        keep[settled:] = verdict
