"""Which truth each candidate box is to learn, for all the lists of a batch at once.

The fork pairs the free candidate and the free truth of highest overlap, over and over. The same
pairs come from rounds of bids: each truth bids its overlap for the best candidate at which it is
not outbid. A round settles at least the fork's next pair in every list, and mostly nearly all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Where nothing may be read back, there are this many rounds. They are certain to settle a list of
# as many truths, and settle a longer one unless that many crowd around the same candidates.
ROUNDS = 32
_NO_OVERLAP = 1e-6


class Matches(NamedTuple):
    """The first two are (lists, candidates)."""

    truth: Tensor  # its row, or -1
    overlap: Tensor  # the highest with any truth
    unsettled: Tensor  # whether `ROUNDS` were too few


def match(
    candidates: Tensor,
    ignored: Tensor | None,
    truths: Tensor,
    owners: Tensor,
    lists: int,
    threshold: float | None,
    may_wait: bool,
) -> Matches:
    """Pair each truth with one candidate. Others get their best truth, from `threshold` on.

    `candidates` is (4, 1 or lists, count), and `ignored` lacks the first axis. `truths` has rows of
    corners, and `owners` the list of each, or -1.
    """
    is_used, owners = owners >= 0, owners.clamp(min=0)
    usable = is_used[:, None]
    if ignored is not None:
        usable = usable & ~(ignored if len(ignored) == 1 else ignored[owners])
    overlaps = _overlaps(candidates if candidates.shape[1] == 1 else candidates[:, owners], truths)
    bids = _as_bids(overlaps, usable & (overlaps > _NO_OVERLAP))

    nothing = bids.new_zeros(lists, bids.shape[1])
    best = nothing.scatter_reduce(0, owners[:, None].expand_as(bids), bids, "amax")
    overlap = (best >> 32).int().view(torch.float32)
    won, unsettled = _auction(bids, owners, nothing, may_wait)
    if threshold is not None:
        won = won.where((won > 0) | (overlap < threshold), best)
    return Matches((len(truths) - (won & (2**32 - 1))).where(won > 0, -1), overlap, unsettled)


def _overlaps(candidates: Tensor, truths: Tensor) -> Tensor:
    """(truths, candidates). As in the fork they are float32, whatever the net's type."""
    a, b = candidates.float(), truths.float().T[:, :, None]
    width, height = (
        (torch.minimum(a[axis + 2], b[axis + 2]) - torch.maximum(a[axis], b[axis])).relu_()
        for axis in (0, 1)
    )
    shared = width.mul_(height)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return shared.div_(areas.sub_(shared))


def _as_bids(overlaps: Tensor, counts: Tensor) -> Tensor:
    """Integers that order by overlap, and then prefer the earlier truth. No bid is 0.

    The upper half holds the overlap's bits, which for positive floats are in the same order.
    """
    priority = torch.arange(len(overlaps), 0, -1, device=overlaps.device)[:, None]
    return ((overlaps.view(torch.int32).long() << 32) | priority).where(counts, 0)


def _auction(bids: Tensor, owners: Tensor, held: Tensor, may_wait: bool) -> tuple[Tensor, Tensor]:
    """The winning bid for each candidate, and whether any truth is still looking for one."""
    starts = owners * bids.shape[1]
    if not may_wait:
        for _ in range(ROUNDS):
            held, offers, places = _round(bids, owners, starts, held)
        return held, _are_outbid(held, offers, places).any()
    held, offers, places = _round(bids, owners, starts, held)
    while len(rows := _are_outbid(held, offers, places).nonzero()[:, 0]):
        held, offers[rows], places[rows] = _round(bids[rows], owners[rows], starts[rows], held)
    return held, held.new_zeros((), dtype=torch.bool)


def _round(
    bids: Tensor, owners: Tensor, starts: Tensor, held: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    offers, chosen = (bids * (bids >= held[owners])).max(1)  # the first of equals
    places = starts + chosen
    return held.flatten().scatter_reduce(0, places, offers, "amax").view_as(held), offers, places


def _are_outbid(held: Tensor, offers: Tensor, places: Tensor) -> Tensor:
    return (offers > 0) & (held.flatten()[places] > offers)
