"""Gaussian filtering on the permutohedral lattice (Adams, Baek and Davis, 2010).

Each point is spread over the corners of its simplex, blurred along each of the lattice's axes, and
gathered again. The blur passes only through corners of some point, so the result depends on which
those are, even at a weight of 0. Hence positions are worked out in float32, in CRF-as-RNN's order.
"""

import math
import struct
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels.modes import can_read, is_eager_on_cpu

# A corner's coordinates are the digits of one int64, so that a step is an addition. With five of
# them, two corners that are less than 6 * _BASE apart never have the same code.
_BASE = 4093
_NO_CODE = 2**63 - 1
_GROUP = 4  # the fork takes points in fours, and fills the last four with points at the origin


class Lattice(NamedTuple):
    """Row 0 of a table of the corners' values stays 0, and stands for the missing ones."""

    corners: Tensor  # (points, d + 1): their rows
    weights: Tensor  # (points, d + 1)
    neighbours: Tensor  # (d + 1, rows, 2)
    order: Tensor  # sorts the flat `corners`
    starts: Tensor  # where each row begins in that order

    @classmethod
    def of(cls, features: Tensor, dtype: torch.dtype) -> "Lattice":
        """For float32 (d, points), in standard deviations."""
        d, points = features.shape
        codes, weights = _simplices(F.pad(features, (0, -points % _GROUP)))
        ordered, order = codes.flatten().sort()
        rows = F.pad(ordered[1:] != ordered[:-1], (1, 0), value=True).cumsum(0)
        # Where the count cannot be read, there is room for the most.
        size = int(rows[-1]) if can_read(rows) else rows.shape[0]
        table = ordered.new_full((size,), _NO_CODE).scatter(0, rows - 1, ordered)
        corners = torch.empty_like(rows).scatter(0, order, rows).view_as(codes)

        everywhere = sum(_BASE**i for i in range(d))
        steps = [(d + 1) * _BASE**axis * (axis < d) - everywhere for axis in range(d + 1)]
        wanted = torch.stack([table + sign * step for step in steps for sign in (1, -1)])
        found = torch.searchsorted(table, wanted).clamp(max=size - 1)
        neighbours = (found + 1).masked_fill(table[found] != wanted, 0)
        neighbours = F.pad(neighbours, (1, 0)).view(d + 1, 2, -1).mT.contiguous()
        starts = F.pad(torch.searchsorted(ordered, table), (1, 0))
        weights = F.pad(weights[:points], (0, 0, 0, -points % _GROUP)).to(dtype)
        return cls(corners, weights, neighbours, order, starts)

    def filtered(self, values: Tensor, transposed: bool = False) -> Tensor:
        """Of (points, channels). The blurs do not commute, so the transpose turns their order."""
        points, axes = values.shape[0], self.neighbours.unbind()
        table = self._spread(values)
        for neighbours in reversed(axes) if transposed else axes:
            table = torch.add(table, _sums(table, neighbours), alpha=0.5)
        weights = self.weights[:points] / (1 + 2 ** (1 - len(axes)))
        return _sums(table, self.corners[:points], weights)

    def _spread(self, values: Tensor) -> Tensor:
        points, each = values.shape[0], self.corners.shape[1]
        if is_eager_on_cpu(values):
            sources = (self.order // each).clamp(max=points - 1)
            weights = self.weights.flatten()[self.order]
            return F.embedding_bag(
                sources, values, self.starts, mode="sum", per_sample_weights=weights
            )
        terms = (values[:, None] * self.weights[:points, :, None]).flatten(0, 1)
        table = values.new_zeros(self.starts.shape[0], values.shape[1])
        return table.index_add(0, self.corners[:points].flatten(), terms)


def _sums(table: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    if is_eager_on_cpu(table):  # one pass, which has no second derivative
        return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
    return (table[rows] if weights is None else table[rows] * weights[..., None]).sum(1)


def _simplices(features: Tensor) -> tuple[Tensor, Tensor]:
    """For each point, the codes of its corners and its weights on them."""
    d, each = features.shape[0], features.shape[0] + 1
    spread = struct.unpack("f", struct.pack("f", math.sqrt(2 / 3) * each))[0]
    total, lifted = torch.zeros_like(features[0]), []
    for axis in range(d, 0, -1):
        scaled = features[axis - 1] * (spread / math.sqrt(axis * (axis + 1)))
        lifted.append(total - axis * scaled)
        total = total + scaled
    place = torch.stack([total, *reversed(lifted)], 1)

    nearest = (place * (1 / each)).round()
    order = (place - nearest * each).argsort(dim=1, descending=True, stable=True)
    counting = torch.arange(each, device=features.device)
    rank = torch.empty_like(order).scatter(1, order, counting.expand_as(order))
    rank = rank + nearest.sum(1, keepdim=True).long()
    wrap = ((rank < 0).long() - (rank > d).long()) * each
    rank, origin = (rank + wrap).clamp(0, d), nearest * each + wrap  # clamped, for NaN

    shares = torch.zeros_like(place).scatter(1, d - rank, (place - origin) * (1 / each))
    weights = shares - torch.cat([shares[:, -1:] - 1, shares[:, :-1]], 1)
    # From each corner to the next, all coordinates grow by 1, and one falls by d + 1.
    digits = _BASE ** counting.clamp(max=d - 1) * (counting < d)
    falls = torch.zeros_like(rank).scatter(1, d - rank, digits.expand_as(rank))
    moves = counting * digits.sum() - each * (falls.cumsum(1) - falls)
    return (origin.long() * digits).sum(1, keepdim=True) + moves, weights
