"""Permutations, shuffles, and picking by constant indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchcaffe.core.shapes import count

from .draft import FIXED, Batch, Blob, Draft, Inexpressible
from .rules import rule
from .shaping import cut_evenly, geometry, join, merged, reshape, take, with_channels

_COST_OF_A_MOVE = 16  # in pieces of a Slice


@rule("permute")
def permute(net: Draft, x: Blob, order: Sequence[int]) -> Blob:
    order = [axis % len(x.shape) for axis in order]
    if order == sorted(order):
        return x
    moved = [axis for axis in order if x.shape[axis] > 1 or axis == x.batch.axis]
    if "Permute" in net.fork_types and moved != sorted(moved):
        shape = [x.shape[axis] for axis in order]
        y = net.add("Permute", [x], shape, permute_param={"order": order})
        y.batch = Batch(order.index(x.batch.axis), x.batch.lead)
        return y
    net.assume_all_but_batch(x)
    staying, present = _staying(x, order), list(range(len(order)))
    for place, axis in enumerate(order):
        if axis not in staying:
            source = present.index(axis)
            present.remove(axis)
            target = present.index(order[place - 1]) + 1 if place else 0
            present.insert(target, axis)
            x = _move(net, x, source, target)
    return x


def _staying(x: Blob, order: Sequence[int]) -> list[int]:
    """Axes that are in order already, and would cost the most to move. The batch cannot be."""

    def cost(axes: Sequence[int]) -> tuple[bool, int]:
        sizes = (x.shape[axis] for axis in axes)
        return x.batch.axis in axes, sum(size + _COST_OF_A_MOVE for size in sizes if size > 1)

    runs: list[list[int]] = [[]]
    for axis in order:
        runs.append([*max((run for run in runs if run[-1:] < [axis]), key=cost), axis])
    return max(runs, key=cost)


def _move(net: Draft, x: Blob, source: int, target: int) -> Blob:
    """Cut an axis into single positions, and join those on the far side of the axes it passes."""
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(target, source)
    shape = [x.shape[axis] for axis in order]
    batch = Batch(order.index(x.batch.axis), x.batch.lead)
    passed = range(source + 1, target + 1) if source < target else range(target, source)
    if x.shape[source] > 1 and any(x.shape[axis] > 1 or axis == x.batch.axis for axis in passed):
        if source < target:
            x, along, into = merged(net, x, source, source + 1, target + 1), 1, 3
        else:
            x, along, into = merged(net, x, target, source, source + 1), 2, 1
        x = join(net, cut_evenly(net, x, along, x.shape[along]), into)
    return reshape(net, x, shape, batch)


@rule("transpose", "t")
def _transpose(net: Draft, x: Blob, first: int = 0, second: int = -1) -> Blob:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(net, x, order)


@rule("channel_shuffle", "native_channel_shuffle")
def shuffle_channels(net: Draft, x: Blob, groups: int) -> Blob:
    net.assume(x, [1])
    if groups in (1, x.shape[1]):
        return x
    if "ShuffleChannel" in net.fork_types and len(x.shape) == 4:
        return net.add("ShuffleChannel", [x], shuffle_channel_param={"group": groups})
    # With the groups one below another, a row of channels is read across them.
    stacked = join(net, cut_evenly(net, x, 1, groups), 2)
    return with_channels(net, stacked, x.shape[1])


@rule("pixel_shuffle")
def _pixel_shuffle(net: Draft, x: Blob, factor: int) -> Blob:
    return _shuffle_pixels(net, x, "Deconvolution", factor)


@rule("pixel_unshuffle")
def _pixel_unshuffle(net: Draft, x: Blob, factor: int) -> Blob:
    net.assume(x, (-2, -1))  # Caffe would drop the rows that torch refuses
    return _shuffle_pixels(net, x, "Convolution", factor)


def _shuffle_pixels(net: Draft, x: Blob, kind: str, factor: int) -> Blob:
    """Each channel of a group has a kernel with a single 1, at its place in the block."""
    if factor == 1:
        return x
    rank = len(x.shape)
    planes = merged(net, x, rank - 3, rank - 2, rank - 1)
    net.assume(planes, [1])
    channels, groups = net.expected[-3], min(net.expected[-3], x.shape[-3])
    kernels = torch.eye(factor**2).view(-1, 1, factor, factor).repeat(groups, 1, 1, 1)
    settings = {"num_output": channels, "group": groups, "bias_term": False}
    settings |= geometry(kernel_size=[factor], stride=[factor])
    shape = (planes.shape[0], *net.expected[-3:])
    y = net.add(kind, [planes], shape, [kernels], True, convolution_param=settings, param=[FIXED])
    return reshape(net, y, net.expected, x.batch)


def pick(net: Draft, x: Blob, axis: int, indices: Sequence[int]) -> Blob:
    """As `take`, for indices that were chosen for the axis's present size."""
    net.assume(x, [axis])
    return take(net, x, axis % len(x.shape), indices)


@rule("flip")
def flip(net: Draft, x: Blob, axes: Sequence[int]) -> Blob:
    for axis in axes:
        x = pick(net, x, axis, range(x.shape[axis])[::-1])
    return x


@rule("roll")
def _roll(net: Draft, x: Blob, shifts: Sequence[int], axes: Sequence[int]) -> Blob:
    if not axes:
        return reshape(net, _roll(net, merged(net, x), shifts, [0]), x.shape, x.batch)
    for shift, axis in zip(shifts, axes, strict=True):
        x = pick(net, x, axis, torch.arange(x.shape[axis]).roll(shift).tolist())
    return x


def _positions(index: Blob | Tensor, length: int) -> Tensor:
    if isinstance(index, Blob):
        raise Inexpressible("its indices depend on the input")
    return torch.arange(length)[index]


@rule("index_select")
def _index_select(net: Draft, x: Blob, axis: int, index: Tensor) -> Blob:
    return pick(net, x, axis, _positions(index, x.shape[axis]).flatten().tolist())


@rule("gather")
def _gather(net: Draft, x: Blob, axis: int, index: Tensor, *options: Any) -> Blob:
    rows = _positions(index, x.shape[axis]).movedim(axis, -1).reshape(-1, index.shape[axis])
    if not rows.eq(rows[0]).all():
        raise Inexpressible("Caffe has no Gather, and its indices differ from row to row")
    for other, size in enumerate(index.shape):
        if other != axis % len(x.shape) and size < x.shape[other]:
            x = pick(net, x, other, range(size))
    return pick(net, x, axis, rows[0].tolist())


@rule("index")
def _index(net: Draft, x: Blob, indices: Sequence[Tensor | None]) -> Blob:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    flat = torch.zeros((), dtype=torch.long)
    for axis, index in given.items():
        flat = flat * x.shape[axis] + _positions(index, x.shape[axis])
    net.assume(x, given)
    first = min(given)
    if max(given) - first >= len(given):  # indexed axes that lie apart go to the front
        x, first = permute(net, x, [*given, *(a for a in range(len(x.shape)) if a not in given)]), 0
    end = first + len(given)
    x = reshape(net, x, (*x.shape[:first], count(x.shape[first:end]), *x.shape[end:]))
    return reshape(net, pick(net, x, first, flat.flatten().tolist()), net.expected)
