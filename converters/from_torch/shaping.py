"""Reshaping, cutting, joining and repeating."""

import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from torchcaffe.core.shapes import Shape, count, with_size
from torchcaffe.formats import schema

from .draft import FIXED, Batch, Blob, Draft, Inexpressible
from .rules import rule


def reshape(net: Draft, x: Blob, shape: Sequence[int], batch: Batch | None = None) -> Blob:
    """The batch's axis is copied or inferred, so that it stays free wherever it can."""
    shape = tuple(shape)
    if batch is None:
        batch = x.batch if x.shape == shape else _batch_in(shape, x, net.batch_size)

    def is_done(x: Blob) -> bool:
        return (x.shape, x.batch.axis) == (shape, batch.axis)

    while not is_done(x) and x.maker and x.maker.message.type in ("Reshape", "Flatten"):
        x = x.maker.bottoms[0]
    if is_done(x):
        return x
    axis = batch.axis
    is_copied = axis == x.batch.axis and x.shape[axis : axis + 1] == shape[axis : axis + 1]
    if len(shape) == 2 < len(x.shape) and is_copied and axis == 0:
        return net.add("Flatten", [x], shape)
    net.assume_all_but_batch(x)
    dims = with_size(shape, axis, 0 if is_copied else -1) if shape else ()
    y = net.add("Reshape", [x], shape, reshape_param={"shape": {"dim": dims}})
    y.batch = batch
    return y


def _batch_in(shape: Shape, x: Blob, batch_size: int) -> Batch:
    """Where the batch lies once x has that shape: as many values are ahead of it as before."""
    ahead = count(x.shape[: x.batch.axis]) * x.batch.lead
    for axis, size in enumerate(shape):
        before = count(shape[:axis])
        # A batch of 1 is in an axis of that size, or else at the end of the axis before.
        is_last_of = before * size == ahead and (size == 1 or shape[axis + 1 : axis + 2] != (1,))
        if before * size > ahead or (batch_size == 1 and is_last_of):
            return Batch(axis, max(ahead // max(before, 1), 1))
    return Batch()


def merged(net: Draft, x: Blob, *points: int) -> Blob:
    """With one axis for each run of axes between those positions. An empty run has size 1."""
    runs = list(pairwise((0, *points, len(x.shape))))
    axis = next((i for i, (a, b) in enumerate(runs) if a <= x.batch.axis < b), 0)
    lead = count(x.shape[runs[axis][0] : x.batch.axis]) * x.batch.lead
    return reshape(net, x, [count(x.shape[a:b]) for a, b in runs], Batch(axis, lead))


def with_channels(net: Draft, x: Blob, channels: int) -> Blob:
    """Axis 2 makes up for the change to axis 1, whatever its size."""
    if x.shape[1] == channels:
        return x
    shape = (x.shape[0], channels, count(x.shape[1:3]) // channels, *x.shape[3:])
    net.assume(x, [1])
    dims = [0, channels, -1, *[0] * (len(shape) - 3)]
    return net.add("Reshape", [x], shape, reshape_param={"shape": {"dim": dims}})


def cut(net: Draft, x: Blob, axis: int, points: Sequence[int]) -> list[Blob]:
    """The pieces between those positions, which lie inside the axis."""
    if not points:
        return [x]
    net.assume(x, [axis])
    edges = pairwise((0, *points, x.shape[axis]))
    settings = {"axis": axis, "slice_point": points}
    message = schema.text().LayerParameter(type="Slice", slice_param=settings)
    return net.add_message(message, [x], [with_size(x.shape, axis, b - a) for a, b in edges])


def cut_evenly(net: Draft, x: Blob, axis: int, parts: int) -> list[Blob]:
    net.assume(x, [axis])
    if parts == 1:
        return [x]
    message = schema.text().LayerParameter(type="Slice", slice_param={"axis": axis})
    return net.add_message(message, [x], [with_size(x.shape, axis, x.shape[axis] // parts)] * parts)


def narrow(net: Draft, x: Blob, axis: int, start: int, end: int) -> Blob:
    return take(net, x, axis, range(start, end))


def take(net: Draft, x: Blob, axis: int, indices: Sequence[int]) -> Blob:
    """Those positions along an axis, in that order."""
    if not indices:
        raise Inexpressible("its result is empty")
    breaks = [(a + 1, b) for a, b in pairwise(indices) if a + 1 != b]
    edges = {indices[0], indices[-1] + 1, *(edge for pair in breaks for edge in pair)}
    points = sorted(edges - {0, x.shape[axis]})
    pieces = dict(zip((0, *points), cut(net, x, axis, points), strict=True))
    return join(net, [pieces[index] for index in indices if index in pieces], axis)


def join(net: Draft, parts: Sequence[Blob], axis: int) -> Blob:
    if len(parts) == 1:
        return parts[0]
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return net.add("Concat", parts, shape, concat_param={"axis": axis})


def with_rank(net: Draft, x: Blob, rank: int) -> Blob:
    return reshape(net, x, (1,) * (rank - len(x.shape)) + x.shape)


def tile_to(net: Draft, x: Blob, shape: Shape) -> Blob:
    x = with_rank(net, x, len(shape))
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            settings = {"axis": axis, "tiles": size // x.shape[axis]}
            x = net.add("Tile", [x], with_size(x.shape, axis, size), tile_param=settings)
    return x


def spread(
    net: Draft, x: Blob, kernel: Tensor, stride: Sequence[int], pad: Sequence[int] = ()
) -> Blob:
    """A fixed Deconvolution that writes each value of (N, C, ...) out through one kernel."""
    channels, pad = x.shape[1], pad or [0] * len(stride)
    axes = zip(x.shape[2:], kernel.shape, stride, pad, strict=True)
    settings = {"num_output": channels, "group": channels, "bias_term": False}
    settings |= geometry(kernel_size=kernel.shape, stride=stride, pad=pad)
    return net.add(
        "Deconvolution",
        [x],
        (*x.shape[:2], *(s * (n - 1) + k - 2 * p for n, k, s, p in axes)),
        [kernel.expand(channels, 1, *kernel.shape)],
        convolution_param=settings,
        param=[FIXED],
    )


def geometry(**fields: Sequence[int]) -> dict[str, Any]:
    """Convolution settings in their plainest form, which is all that some toolchains read."""
    settings: dict[str, Any] = {}
    for name, values in fields.items():
        if len(set(values)) == 1:
            default = {"stride": 1, "pad": 0, "dilation": 1}.get(name)
            settings |= {} if values[0] == default else {name: values[:1]}
        elif len(values) == 2 and name != "dilation":
            stem = name.removesuffix("_size")
            settings |= {f"{stem}_h": values[0], f"{stem}_w": values[1]}
        else:
            settings[name] = values
    return settings


@rule("alias", "clone", "contiguous", "detach", "_to_copy", "to", "type_as", "lift_fresh_copy")
def _unchanged(net: Draft, x: Blob, *options: Any) -> Blob:
    return x


VIEWS = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")


@rule(*VIEWS)
def _view(net: Draft, x: Blob, *sizes: Any) -> Blob:
    return reshape(net, x, net.expected)


@rule("expand", "repeat")
def _expand(net: Draft, x: Blob, *sizes: Any) -> Blob:
    return tile_to(net, x, net.expected)


@rule("cat", "concat", "concatenate")
def _cat(net: Draft, parts: Sequence[Blob | Tensor], axis: int) -> Blob:
    return join(
        net, [net.blob(part) for part in parts if count(part.shape)], axis % len(net.expected)
    )


@rule("stack")
def _stack(net: Draft, parts: Sequence[Blob | Tensor], axis: int) -> Blob:
    axis %= len(net.expected)
    shape = with_size(net.expected, axis, 1)
    return join(net, [reshape(net, net.blob(part), shape) for part in parts], axis)


@rule("split", "split_with_sizes", "unsafe_split")
def _split(net: Draft, x: Blob, sizes: int | Sequence[int], axis: int) -> list[Blob]:
    net.assume(x, [axis])
    length = x.shape[axis]
    points = range(sizes, length, sizes) if isinstance(sizes, int) else list(accumulate(sizes[:-1]))
    if not isinstance(sizes, int) and 0 in sizes:
        raise Inexpressible("one of its results is empty")
    return cut(net, x, axis % len(x.shape), list(points))


@rule("unbind")
def _unbind(net: Draft, x: Blob, axis: int) -> list[Blob]:
    return [reshape(net, part, net.expected) for part in _split(net, x, 1, axis)]


@rule("slice")
def _slice(net: Draft, x: Blob, axis: int, start: int | None, end: int | None, step: int) -> Blob:
    if start or step != 1 or (end is not None and end < sys.maxsize):
        net.assume(x, [axis])
    return take(net, x, axis % len(x.shape), range(x.shape[axis])[start:end:step])


@rule("select")
def _select(net: Draft, x: Blob, axis: int, index: int) -> Blob:
    net.assume(x, [axis])
    return reshape(net, take(net, x, axis % len(x.shape), [index % x.shape[axis]]), net.expected)


@rule("copy", "fill")
def _copy(
    net: Draft, target: Blob | Tensor, source: Blob | Tensor | float, *options: Any
) -> Blob | Tensor:
    if isinstance(source, Blob):
        return tile_to(net, source, net.expected)
    constant = torch.as_tensor(source, dtype=torch.float32).expand(net.expected)
    if isinstance(target, Blob) and constant.min() == constant.max():
        net.fills[constant] = target
    return constant


@rule("slice_scatter")
def _assign_slice(
    net: Draft,
    base: Blob | Tensor,
    part: Blob | Tensor,
    axis: int,
    start: int | None,
    end: int | None,
    step: int,
) -> Blob:
    axis %= len(base.shape)
    length = base.shape[axis]
    indices = list(range(length))
    indices[start:end:step] = range(length, length + part.shape[axis])
    if part.shape[axis] == length:
        return net.blob(part)
    return take(net, join(net, [net.blob(base), net.blob(part)], axis), axis, indices)


@rule("select_scatter")
def _assign(net: Draft, base: Blob | Tensor, part: Blob | Tensor, axis: int, index: int) -> Blob:
    axis %= len(base.shape)
    index %= base.shape[axis]
    part = reshape(net, net.blob(part), with_size(tuple(base.shape), axis, 1))
    return _assign_slice(net, base, part, axis, index, index + 1, 1)
