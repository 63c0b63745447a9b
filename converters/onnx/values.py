"""A stand-in for a tensor, which writes what is done to it into the graph.

What does not depend on an input stays a real tensor, and so becomes a constant. A free size is a
Value too. No branch can depend on one, so none is frozen into the file.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .graph import Dim, Graph, Slot, Unwritable

Function = Callable[..., Any]
Rescue = Callable[[Function, Function, Sequence[Any], dict[str, Any]], Any]
_Rule = TypeVar("_Rule", bound=Function)

_RULES: dict[object, Function] = {}
_VIEWS: set[Function] = set()
MODULE_RULES: dict[type, Function] = {}

_graph: ContextVar[Graph | None] = ContextVar("graph", default=None)
_rescue: ContextVar[Rescue | None] = ContextVar("rescue", default=None)


class Value:
    device = torch.device("cpu")
    is_meta = is_cuda = is_nested = requires_grad = False

    def __init__(self, slot: Slot, is_number: bool = False) -> None:
        self.slot = slot
        self.is_number = is_number  # it stands for one of Python's, as a size does
        self.is_shared = False  # with a view, which a write in place would have to change too

    @property
    def dims(self) -> tuple[Dim, ...]:
        assert self.slot.dims is not None
        return self.slot.dims

    @property
    def dtype(self) -> torch.dtype:
        assert self.slot.dtype is not None
        return self.slot.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.size(axis) for axis in range(self.ndim))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return self.shape
        size, known = self.dims[dim], graph().sizes
        if isinstance(size, int):
            return size
        if size not in known:
            axis = torch.tensor(dim % self.ndim)
            known[size] = op("Gather", op("Shape", self), axis).slot
            known[size].symbol = size
        return Value(known[size], is_number=True)

    def __getattr__(self, name: str) -> Any:
        method = getattr(Tensor, name, None)
        if name.startswith("__") or not callable(method):
            raise AttributeError(f"a tensor's {name} has no ONNX form")
        return partial(call, method, self)

    @classmethod
    def __torch_function__(
        cls, function: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return call(function, *args, **(kwargs or {}))

    def __bool__(self) -> NoReturn:
        raise Unwritable("it branches on a value or on a free size")

    __index__ = __int__ = __float__ = __bool__

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())


def _operator(name: str) -> Function:
    return lambda *operands: call(getattr(Tensor, name), *operands)


def _in_place_operator(name: str) -> Function:
    def operator(x: Value, other: object) -> Any:
        result = call(getattr(Tensor, name), x, other)
        return result if x.is_number else _overwritten(x, result)

    return operator


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
    setattr(Value, f"__r{_name}__", _operator(f"__r{_name}__"))
    setattr(Value, f"__i{_name}__", _in_place_operator(f"__{_name}__"))
    setattr(Value, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "matmul", "getitem"):
    setattr(Value, f"__{_name}__", _operator(f"__{_name}__"))


def rule(*targets: str | Function, view: bool = False) -> Callable[[_Rule], _Rule]:
    """A name stands for the function, the method and the operator of that name."""

    def register(write: _Rule) -> _Rule:
        for target in targets:
            found: list[object] = [target]
            if isinstance(target, str):
                places = ((torch, target), (Tensor, target), (Tensor, f"__{target}__"))
                found = [getattr(space, name) for space, name in places if hasattr(space, name)]
            _RULES.update(dict.fromkeys(found, write))
        if view:
            _VIEWS.add(write)
        return write

    return register


def module_rule(*kinds: type[nn.Module]) -> Callable[[_Rule], _Rule]:
    """It stands for the forward of exactly those types."""

    def register(write: _Rule) -> _Rule:
        MODULE_RULES.update(dict.fromkeys(kinds, write))
        return write

    return register


def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name.endswith("_") and not name.endswith("__"):
        return _overwritten(args[0], call(getattr(Tensor, name[:-1]), *args, **kwargs))
    if kwargs.pop("inplace", False):
        return _overwritten(args[0], call(function, *args, **kwargs))
    if rescue := _rescue.get():
        with rescuing(None):
            return rescue(partial(_write, function), function, args, kwargs)
    return _write(function, *args, **kwargs)


def _write(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    write = _RULES.get(function)
    if write is None or kwargs.pop("out", None) is not None:
        raise Unwritable(f"there is no rule for {getattr(function, '__name__', function)}")
    result = write(*args, **kwargs)
    if write not in _VIEWS:
        return Value(result.slot, result.is_number) if isinstance(result, Value) else result
    if result is not args[0]:
        for value in (args[0], *(result if isinstance(result, tuple) else [result])):
            if isinstance(value, Value):
                value.is_shared = True
    return result


def _overwritten(x: object, result: Any) -> Value:
    if not isinstance(x, Value) or x.is_shared:
        raise Unwritable("it writes into a constant, or into memory that has several views")
    x.slot = slot_of(result.to(x.dtype))
    return x


def graph() -> Graph:
    if (current := _graph.get()) is None:
        raise Unwritable("a value has left its graph")
    return current


def is_writing() -> bool:
    return _graph.get() is not None


@contextmanager
def writing(target: Graph | None) -> Iterator[None]:
    token = _graph.set(target)
    try:
        yield
    finally:
        _graph.reset(token)


@contextmanager
def rescuing(rescue: Rescue | None) -> Iterator[None]:
    """`rescue` then gets each call of a function, with its rule."""
    token = _rescue.set(rescue)
    try:
        yield
    finally:
        _rescue.reset(token)


def slot_of(x: Value | Tensor) -> Slot:
    return x.slot if isinstance(x, Value) else graph().constant(x)


def ops(
    kind: str, results: int, *inputs: Any, dims: Sequence[Dim] | None = None, **attributes: Any
) -> list[Any]:
    slots = [None if x is None else slot_of(x) for x in inputs]
    return [Value(slot) for slot in graph().add(kind, slots, attributes, results, dims)]


def op(kind: str, *inputs: Any, dims: Sequence[Dim] | None = None, **attributes: Any) -> Any:
    """Adds a node. Its inputs are Values, tensors or None."""
    return ops(kind, 1, *inputs, dims=dims, **attributes)[0]


def dims_of(x: Value | Tensor) -> list[Dim]:
    return list(x.dims if isinstance(x, Value) else x.shape)


def as_dim(size: int | Value) -> Dim:
    if not isinstance(size, Value):
        return int(size)
    size.slot.symbol = size.slot.symbol or graph().new_symbol()
    return size.slot.symbol


def vector(sizes: Sequence[Any]) -> Any:
    """Sizes as one input of a node."""
    if not any(isinstance(size, Value) for size in sizes):
        return torch.tensor(list(sizes), dtype=torch.int64)
    parts = [x.reshape(1) if isinstance(x, Value) else torch.tensor([x]) for x in sizes]
    return torch.cat(parts)


def listed(sizes: Sequence[Any]) -> list[Any]:
    """Torch takes sizes one by one, or in a sequence."""
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)
