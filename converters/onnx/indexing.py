"""Rules that cut tensors, and pick from them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arithmetic import cast
from .graph import Dim, Unwritable
from .values import Value, as_dim, dims_of, graph, listed, op, ops, rule, vector

_END = 2**31 - 1  # some runtimes read a Slice's ends as 32 bits


def _slice(x: Any, cuts: dict[int, slice], dims: Sequence[Dim] | None = None) -> Any:
    if dims is None:
        dims = [_cut(dim, cuts[i]) if i in cuts else dim for i, dim in enumerate(dims_of(x))]
    if list(dims) == dims_of(x):
        return x
    starts = [0 if cut.start is None else cut.start for cut in cuts.values()]
    ends = [_END if cut.stop is None else cut.stop for cut in cuts.values()]
    steps = [cut.step or 1 for cut in cuts.values()]
    settings = [starts, ends, list(cuts), *[steps] * (set(steps) != {1})]
    return op("Slice", x, *map(vector, settings), dims=dims)


def _cut(dim: Dim, cut: slice) -> Dim:
    if isinstance(cut.start, Value) or isinstance(cut.stop, Value):
        return graph().new_symbol()
    if isinstance(dim, int):
        return len(range(dim)[cut])
    is_whole = not cut.start and cut.stop is None and cut.step in (None, 1)
    return dim if is_whole else graph().new_symbol()


@rule("narrow", view=True)
def _narrow(x: Any, dim: int, start: Any, length: Any) -> Any:
    if isinstance(start, int) and start < 0:
        start = x.size(dim) + start
    dims = dims_of(x)
    dims[dim] = as_dim(length)
    return _slice(x, {dim % x.ndim: slice(start, start + length)}, dims)


@rule("index_select")
def _index_select(x: Any, dim: int, index: Any) -> Any:
    return op("Gather", x, index, axis=dim % x.ndim)


@rule("select", view=True)
def _select(x: Any, dim: int, index: Any) -> Any:
    if isinstance(index, int) and dims_of(x)[dim] == 1:
        return x.squeeze(dim)
    return _index_select(x, dim, cast(index, torch.int64))


@rule("getitem", view=True)
def _getitem(x: Any, key: Any) -> Any:
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(part, list | tuple | bool) for part in parts):
        raise Unwritable("it indexes with a list or a flag")
    rest = [slice(None)] * (x.ndim - sum(part is not None and part is not ... for part in parts))
    parts = [each for part in parts for each in (rest if part is ... else [part])]
    taken = [part for part in parts if part is not None]
    cuts = {i: p for i, p in enumerate(taken) if isinstance(p, slice) and not _is_all(p)}
    x = _slice(x, cuts) if cuts else x
    for axis in reversed(range(len(taken))):
        if _is_single(taken[axis]):
            x = _select(x, axis, taken[axis])
    parts = [part for part in parts if not _is_single(part)]
    if new := [axis for axis, part in enumerate(parts) if part is None]:
        x = op("Unsqueeze", x, axes=new)
    picks = {axis: part for axis, part in enumerate(parts) if isinstance(part, Tensor | Value)}
    return _picked(x, picks) if picks else x


def _is_all(cut: slice) -> bool:
    return cut.start is None and cut.stop is None and cut.step is None


def _is_single(part: object) -> bool:
    return isinstance(part, int) or (isinstance(part, Value) and part.is_number)


def _picked(x: Any, picks: dict[int, Any]) -> Any:
    (axis, index), *others = picks.items()
    if index.dtype == torch.bool and index.ndim == 1 and not others:
        return _index_select(x, axis, index.nonzero()[:, 0])
    if any(index.dtype != torch.int64 for index in picks.values()):
        raise Unwritable("it indexes with a mask of several axes")
    if not others:
        return _index_select(x, axis, index)
    if list(picks) != list(range(len(picks))):
        raise Unwritable("it indexes with several tensors, after the first axis")
    zeros: Any = sum(picks.values()) * 0
    places = torch.stack([index + zeros for index in picks.values()], -1)
    return op("GatherND", x, places, dims=[*dims_of(zeros), *dims_of(x)[len(picks) :]])


@rule("nonzero")
def _nonzero(x: Value) -> Any:
    return op("NonZero", x, dims=[x.ndim, graph().new_symbol()]).t()


@rule("unbind", view=True)
def _unbind(x: Value, dim: int = 0) -> Any:
    return tuple(_select(x, dim, index) for index in range(x.size(dim)))


@rule("split", view=True)
def _split(x: Value, split_size: int | Sequence[int], dim: int = 0) -> Any:
    if isinstance(split_size, int):
        whole = int(x.size(dim))
        split_size = [min(split_size, whole - at) for at in range(0, whole, split_size)]
    return tuple(ops("Split", len(split_size), x, axis=dim % x.ndim, split=list(split_size)))


@rule("chunk", view=True)
def _chunk(x: Value, chunks: int, dim: int = 0) -> Any:
    size = (x.size(dim) + chunks - 1) // chunks
    if isinstance(size, int):
        return _split(x, size, dim)
    cuts = [slice(size * index, size * (index + 1)) for index in range(chunks)]
    return tuple(_slice(x, {dim % x.ndim: cut}) for cut in cuts)


@rule("flip")
def _flip(x: Value, *dims: Any) -> Any:
    axes = [axis % x.ndim for axis in listed(dims)]
    settings = [[-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes)]
    return op("Slice", x, *map(vector, settings), dims=x.dims)


@rule(Tensor.unfold, view=True)
def _unfold(x: Value, dimension: int, size: Any, step: Any) -> Any:
    starts = torch.arange((x.size(dimension) - size) // step + 1) * step
    windows = _index_select(x, dimension, starts[:, None] + torch.arange(size))
    return windows.movedim(dimension % x.ndim + 1, -1)


@rule("repeat_interleave")
def _repeat_interleave(x: Value, repeats: int, dim: int) -> Any:
    return _index_select(x, dim, torch.arange(x.size(dim) * int(repeats)) // repeats)


@rule("gather")
def _gather(x: Any, dim: int, index: Any) -> Any:
    return op("GatherElements", x, index, axis=dim % x.ndim, dims=dims_of(index))


@rule("scatter")
def _scatter(x: Any, dim: int, index: Any, src: Any) -> Any:
    src = src if isinstance(src, Value | Tensor) else torch.full_like(index, src, dtype=x.dtype)
    return op("ScatterElements", x, index, src, axis=dim % x.ndim)


@rule("scatter_add")
def _scatter_add(x: Any, dim: int, index: Any, src: Any) -> Any:
    if graph().opset >= 16 or x.ndim != 1:
        return op("ScatterElements", x, index, src, axis=dim % x.ndim, reduction="add")
    return x + torch.where(index == torch.arange(x.size(0))[:, None], src, 0).sum(1)
