"""Rules that make, reshape, join and pad tensors."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import Tensor

from .arithmetic import cast
from .graph import Dim, Unwritable
from .values import Value, as_dim, dims_of, graph, listed, op, rule, vector

_LARGEST_FILLED = 4096  # more equal values than this are made when the file runs
_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}

rule("clone")(lambda x, memory_format=None: x)
rule("contiguous", "detach", view=True)(lambda x, memory_format=None: x)


@rule("reshape", "view", view=True)
def _reshape(x: Any, *shape: Any) -> Any:
    sizes, old = listed(shape), dims_of(x)
    dims = [as_dim(size) for size in sizes]
    if 0 in dims:
        return op("Reshape", x, vector(sizes), allowzero=1, dims=dims)
    if -1 in dims:
        dims[dims.index(-1)] = _quotient(old, [dim for dim in dims if dim != -1])
    if dims == old:
        return x
    # 0 copies a size, and -1 infers one. So most targets are constants.
    target = [
        dim if isinstance(dim, int) else 0 if old[axis : axis + 1] == [dim] else size
        for axis, (dim, size) in enumerate(zip(dims, sizes, strict=True))
    ]
    free = [axis for axis, size in enumerate(target) if not isinstance(size, int) or size == -1]
    if len(free) == 1:
        target[free[0]] = -1
    return op("Reshape", x, vector(target), dims=dims)


def _quotient(whole: Sequence[Dim], parts: Sequence[Dim]) -> Dim:
    """The size that -1 stands for."""
    symbols = Counter(dim for dim in whole if isinstance(dim, str))
    symbols.subtract(dim for dim in parts if isinstance(dim, str))
    above, below = (math.prod(n for n in dims if isinstance(n, int)) for dims in (whole, parts))
    if not -symbols and not +symbols:
        return above // below
    if not -symbols and symbols.total() == 1 and above == below:
        return next(iter(+symbols))
    return graph().new_symbol()


rule("reshape_as", "view_as", view=True)(lambda x, other: _reshape(x, other.shape))


@rule("flatten", view=True)
def _flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Any:
    if not x.ndim:
        return _reshape(x, 1)
    start, end = start_dim % x.ndim, end_dim % x.ndim + 1
    if end - start == 1:
        return x
    if (start, end) == (1, x.ndim):
        return op("Flatten", x, axis=1, dims=[x.dims[0], _quotient(x.dims[1:], [])])
    return _reshape(x, *x.shape[:start], -1, *x.shape[end:])


@rule("unflatten", view=True)
def _unflatten(x: Value, dim: int, sizes: Sequence[Any]) -> Any:
    return _reshape(x, *x.shape[: dim % x.ndim], *sizes, *x.shape[dim % x.ndim + 1 :])


@rule("unsqueeze", view=True)
def _unsqueeze(x: Value, dim: int) -> Any:
    return op("Unsqueeze", x, axes=[dim % (x.ndim + 1)])


@rule("squeeze", view=True)
def _squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Any:
    given = range(x.ndim) if dim is None else listed([dim])
    if any(isinstance(x.dims[axis], str) for axis in given):
        raise Unwritable("whether a free size is 1 would decide the rank")
    axes = [axis % x.ndim for axis in given if x.dims[axis] == 1]
    return op("Squeeze", x, axes=axes) if axes else x


@rule("permute", view=True)
def _permute(x: Value, *dims: Any) -> Any:
    order = [axis % x.ndim for axis in listed(dims)]
    return x if order == sorted(order) else op("Transpose", x, perm=order)


@rule("transpose", view=True)
def _transpose(x: Value, dim0: int, dim1: int) -> Any:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


@rule("movedim", view=True)
def _movedim(x: Value, source: int, destination: int) -> Any:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return _permute(x, order)


rule("t", view=True)(lambda x: _transpose(x, 0, -1))


@rule("cat", "concat")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors])
    parts = [cast(x, dtype) for x in tensors]
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=dim % parts[0].ndim)


@rule("stack")
def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


@rule("expand", view=True)
def _expand(x: Any, *shape: Any) -> Any:
    sizes = listed(shape)
    old: list[Dim] = [*[1] * (len(sizes) - x.ndim), *dims_of(x)]
    dims = [was if as_dim(n) == -1 else as_dim(n) for was, n in zip(old, sizes, strict=True)]
    if dims == dims_of(x):
        return x
    target = [1 if was == dim else n for was, dim, n in zip(old, dims, sizes, strict=True)]
    return op("Expand", x, vector(target), dims=dims)


rule("expand_as", view=True)(lambda x, other: _expand(x, other.shape))


@rule("repeat")
def _repeat(x: Value, *repeats: Any) -> Any:
    return op("Tile", x, vector(listed(repeats)))


@rule(F.pad)
def _pad(x: Any, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Any:
    margins = [*pad, *[0] * (2 * x.ndim - len(pad))]
    before, after = margins[-2::-2], margins[::-2]
    for axis, sides in enumerate(zip(before, after, strict=True)):
        # Runtimes differ on negative margins.
        if all(isinstance(side, int) for side in sides) and min(sides) < 0:
            start, end = (min(side, 0) for side in sides)
            x = x[(*[slice(None)] * axis, slice(-start, end or None))]
            before[axis], after[axis] = sides[0] - start, sides[1] - end
    if all(as_dim(side) == 0 for side in (*before, *after)):
        return x
    dims = [
        _widened(dim, as_dim(start), as_dim(end))
        for dim, start, end in zip(dims_of(x), before, after, strict=True)
    ]
    filling = cast(value, x.dtype) if value else None
    return op("Pad", x, vector([*before, *after]), filling, mode=_PADDINGS[mode], dims=dims)


def _widened(dim: Dim, start: Dim, end: Dim) -> Dim:
    if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int):
        return start + dim + end
    return dim if start == end == 0 else graph().new_symbol()


@rule(torch.full)
def _full(size: Sequence[Any], value: Any, dtype: Any = None, device: object = None) -> Any:
    if isinstance(value, Value):
        return _expand(cast(value, dtype or value.dtype), size)
    one, dims = torch.full([1], value, dtype=dtype), [as_dim(n) for n in size]
    if all(isinstance(n, int) for n in size) and math.prod(size) <= _LARGEST_FILLED:
        return torch.full(size, value, dtype=dtype)
    filling = numpy_helper.from_array(one.numpy())
    return op("ConstantOfShape", vector(size), value=filling, dims=dims)


@rule(Tensor.new_full)
def _new_full(x: Any, size: Sequence[Any], value: Any, dtype: Any = None) -> Any:
    return _full(size, value, dtype or x.dtype)


rule(Tensor.new_zeros)(lambda x, *size, dtype=None: _new_full(x, listed(size), 0, dtype))
rule(Tensor.new_ones)(lambda x, *size, dtype=None: _new_full(x, listed(size), 1, dtype))
rule(torch.zeros_like)(lambda x, dtype=None: _new_full(x, x.shape, 0, dtype))
rule(torch.ones_like)(lambda x, dtype=None: _new_full(x, x.shape, 1, dtype))
rule(torch.full_like)(lambda x, value, dtype=None: _new_full(x, x.shape, value, dtype))


@rule(torch.arange)
def _arange(end: Value, *, dtype: Any = None, device: object = None) -> Any:
    places = op("Range", torch.tensor(0), end, torch.tensor(1), dims=[as_dim(end)])
    return cast(places, dtype or torch.int64)


@rule(torch.channel_shuffle)
def _channel_shuffle(x: Value, groups: int) -> Any:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


@rule(torch.pixel_shuffle)
def _pixel_shuffle(x: Value, factor: int) -> Any:
    return op("DepthToSpace", x, blocksize=factor, mode="CRD")
