"""Runs of operations that have a shorter form as a whole.

The layers of their earlier operations are left out of the net, unless something else reads them.
"""

from typing import Any

import torch

from .draft import FIXED, Blob, Call, Draft
from .pooling import axes_of
from .reordering import shuffle_channels
from .shaping import VIEWS

# Normalize adds its eps to the squares, where torch takes the larger of its own and the norm.
# The two differ only for a norm within 100 times of eps.
_LARGEST_EPS = 1e-10


def shortened(net: Draft, call: Call) -> Blob | None:
    """The result of that call, if it ends such a run."""
    if call.operator in VIEWS:
        return _channel_shuffle(net, call.args[0])
    if call.operator == "div" and len(call.args) == 2 and "Normalize" in net.fork_types:
        return _normalize(net, *call.args)
    return None


def _arguments(value: object, *operators: str) -> list[Any]:
    """Those of the call that made a blob, if it is one of these."""
    call = value.call if isinstance(value, Blob) else None
    return list(call.args) if call and call.operator in operators else []


def _channel_shuffle(net: Draft, swapped: Blob) -> Blob | None:
    """x.view(n, groups, -1, h, w).transpose(1, 2).reshape(x.shape)."""
    rank = len(swapped.shape)
    if found := _arguments(swapped, "transpose"):
        is_swap = sorted(axis % rank for axis in found[1:]) == [1, 2]
    elif found := _arguments(swapped, "permute"):
        is_swap = [axis % rank for axis in found[1]] == [0, 2, 1, *range(3, rank)]
    if not (found and is_swap and (viewed := _arguments(found[0], *VIEWS))):
        return None
    x, (batch, groups, members) = viewed[0], found[0].shape[:3]
    if x.shape != net.expected or len(x.shape) < 3 or x.shape[:2] != (batch, groups * members):
        return None
    net.assume_all_but_batch(x)
    return shuffle_channels(net, x, groups)


def _normalize(net: Draft, x: object, divisor: object) -> Blob | None:
    """x / x.norm(dim=1, keepdim=True).clamp_min(eps).expand_as(x), which F.normalize is."""
    divisor, *_ = _arguments(divisor, "expand") or [divisor]
    norm, eps = _arguments(divisor, "clamp_min") or [divisor, 0.0]
    source, order, axes, keeps_axes, *_ = _arguments(norm, "linalg_vector_norm") or [None] * 4
    if not (isinstance(x, Blob) and source is x and order == 2 and keeps_axes):
        return None
    axes, rank = axes_of(x, axes), len(x.shape)
    if not (2 <= rank <= 4 and axes in ([1], list(range(1, rank))) and x.shape == net.expected):
        return None
    if not (isinstance(eps, int | float) and 0 <= eps <= _LARGEST_EPS):
        return None
    settings = {"across_spatial": axes != [1], "channel_shared": False, "eps": eps**2}
    scales = [torch.ones(x.shape[1])]
    return net.add("Normalize", [x], None, scales, norm_param=settings, param=[FIXED])
