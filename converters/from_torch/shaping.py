"""Operations that only move values."""

import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from torchcaffe.core.shapes import Shape, count, with_size
from torchcaffe.formats import schema

from .draft import FIXED, Blob, Draft, Inexpressible
from .rules import rule


def reshape(net: Draft, x: Blob, shape: Sequence[int]) -> Blob:
    """Axis 0 is copied or inferred, so that the batch stays free wherever it can."""
    shape = tuple(shape)
    while x.shape != shape and x.maker and x.maker.message.type in ("Reshape", "Flatten"):
        x = x.maker.bottoms[0]
    if x.shape == shape:
        return x
    if len(shape) == 2 and len(x.shape) > 2 and x.shape[0] == shape[0]:
        return net.add("Flatten", [x], shape)
    net.assume(x, range(1, len(x.shape)))
    dims = [0 if x.shape[:1] == shape[:1] else -1, *shape[1:]] if shape else []
    return net.add("Reshape", [x], shape, reshape_param={"shape": {"dim": dims}})


def cut(net: Draft, x: Blob, axis: int, points: Sequence[int]) -> list[Blob]:
    """The pieces between those positions, which lie inside the axis."""
    if not points:
        return [x]
    net.assume(x, [axis])
    edges = pairwise((0, *points, x.shape[axis]))
    settings = {"axis": axis, "slice_point": points}
    message = schema.bvlc().LayerParameter(type="Slice", slice_param=settings)
    return net.add_message(message, [x], [with_size(x.shape, axis, b - a) for a, b in edges])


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


def spread(net: Draft, x: Blob, kernel: Tensor, stride: Sequence[int]) -> Blob:
    """A fixed Deconvolution that writes each value of (N, C, ...) out through one kernel."""
    channels = x.shape[1]
    size = [s * (n - 1) + k for n, k, s in zip(x.shape[2:], kernel.shape, stride, strict=True)]
    settings = {"num_output": channels, "group": channels, "bias_term": False}
    return net.add(
        "Deconvolution",
        [x],
        (*x.shape[:2], *size),
        [kernel.expand(channels, 1, *kernel.shape)],
        convolution_param={**settings, **geometry(kernel_size=kernel.shape, stride=stride)},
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


def pad_with_zeros(net: Draft, x: Blob, margins: Sequence[tuple[int, int]]) -> Blob:
    """`margins` has the amounts before and after each axis. Negative ones crop."""
    for axis, (before, after) in enumerate(margins):
        x = narrow(net, x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
    margins = [(max(before, 0), max(after, 0)) for before, after in margins]
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    padded = [axis for axis, margin in enumerate(margins) if any(margin)]
    if not padded:
        return x
    # Caffe slides over the axes after the channels, so add unit axes in front as needed.
    first = min(padded[0], 2)
    x = reshape(net, x, (*x.shape[:first], *[1] * (2 - first), *x.shape[first:]))
    kernel = torch.zeros([sum(margin) + 1 for margin in margins[first:]])
    kernel[tuple(before for before, _ in margins[first:])] = 1
    return reshape(net, spread(net, x, kernel, [1] * kernel.dim()), shape)


@rule("alias", "clone", "contiguous", "detach", "_to_copy", "to", "type_as", "lift_fresh_copy")
def _unchanged(net: Draft, x: Blob, *options: Any) -> Blob:
    return x


@rule("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _view(net: Draft, x: Blob, *sizes: Any) -> Blob:
    return reshape(net, x, net.expected)


@rule("permute")
def _permute(net: Draft, x: Blob, order: Sequence[int]) -> Blob:
    moved = [axis % len(x.shape) for axis in order if x.shape[axis] > 1]
    # A batch of 1 would let any order pass here, and be wrong for the next batch.
    if moved != sorted(moved) or (order and order[0] % len(x.shape)):
        raise Inexpressible("stock Caffe has no Permute layer")
    return reshape(net, x, net.expected)


@rule("transpose", "t")
def _transpose(net: Draft, x: Blob, first: int = 0, second: int = -1) -> Blob:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return _permute(net, x, order)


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


@rule("split", "split_with_sizes")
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


@rule("constant_pad_nd")
def _constant_pad(net: Draft, x: Blob, amounts: Sequence[int], value: float | None) -> Blob:
    if value and max(amounts) > 0:
        raise Inexpressible("Caffe pads with zeros only")
    last = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return pad_with_zeros(net, x, [(0, 0)] * (len(x.shape) - len(last)) + last)


@rule("pad")
def _pad(net: Draft, x: Blob, amounts: Sequence[int], mode: str, value: float | None) -> Blob:
    if mode != "constant":
        raise Inexpressible(f"Caffe has no {mode} padding; pad with zeros")
    return _constant_pad(net, x, amounts, value)


def _nearest(operator: Any) -> Any:
    def upsample(net: Draft, x: Blob, *options: Any) -> Blob:
        size, scales = options[:2]
        if size is not None or any(scale % 1 for scale in scales):
            net.assume(x, range(2, len(x.shape)))
        # Torch itself says where each output comes from, so its rounding is kept.
        sources = []
        for axis in range(2, len(x.shape)):
            line = (
                torch.arange(x.shape[axis]).float().view(with_size((1,) * len(x.shape), axis, -1))
            )
            picked = operator(line.expand(1, 1, *x.shape[2:]).contiguous(), *options)
            sources.append(picked.movedim(axis, 0).flatten(1)[:, 0].long().tolist())
        factors = []
        for axis, indices in enumerate(sources, 2):
            factor = max(len(indices) // x.shape[axis], 1)
            is_whole = indices == [i // factor for i in range(x.shape[axis] * factor)]
            factors.append(factor if is_whole else 1)
            x = x if is_whole else take(net, x, axis, indices)
        return spread(net, x, torch.ones(factors), factors) if max(factors) > 1 else x

    return upsample


for _name in [
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]:
    rule(_name)(_nearest(getattr(torch.ops.aten, _name)))
