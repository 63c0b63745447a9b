"""Rules for arithmetic, comparisons and reductions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .graph import TYPES, Unwritable
from .values import Function, Value, graph, op, ops, rule, vector

Axes = int | Sequence[int] | None


def cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, Value):
        return x if x.dtype == dtype else op("Cast", x, to=TYPES[dtype])
    return x.to(dtype) if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype)


@rule(Tensor.to, view=True)
def _to(x: Any, *args: Any, **kwargs: Any) -> Any:
    for target in (*args, kwargs.get("dtype")):
        if isinstance(target, torch.dtype | Tensor | Value):
            return cast(x, target if isinstance(target, torch.dtype) else target.dtype)
    return x


rule(Tensor.type_as, view=True)(lambda x, other: cast(x, other.dtype))
for _name in ("float", "double", "long", "int", "bool"):
    rule(getattr(Tensor, _name), view=True)(partial(cast, dtype=getattr(torch, _name)))


def _is_number(x: object) -> bool:
    return x.is_number if isinstance(x, Value) else not isinstance(x, Tensor)


def _common_type(a: Any, b: Any) -> torch.dtype:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        tensor = torch.zeros([1] * min(x.ndim, 1), dtype=x.dtype)
        return tensor.item() if x.is_number else tensor

    return torch.result_type(stand_in(a), stand_in(b))


def _binary(kind: str, a: Any, b: Any, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or _common_type(a, b)
    result = op(kind, cast(a, dtype), cast(b, dtype))
    result.is_number = _is_number(a) and _is_number(b)
    return result


def _leaves(x: Any, other: Any, neutral: int) -> bool:
    is_neutral = isinstance(other, int | float) and other == neutral
    return is_neutral and _common_type(x, other) == x.dtype


@rule("add", "radd")
def _add(a: Any, b: Any, alpha: float = 1) -> Any:
    return a if _leaves(a, b, 0) else _binary("Add", a, b if alpha == 1 else b * alpha)


@rule("sub")
def _sub(a: Any, b: Any, alpha: float = 1) -> Any:
    return a if _leaves(a, b, 0) else _binary("Sub", a, b if alpha == 1 else b * alpha)


@rule("mul", "rmul")
def _mul(a: Any, b: Any) -> Any:
    return a if _leaves(a, b, 1) else _binary("Mul", a, b)


@rule("div", "truediv", "true_divide")
def _div(a: Any, b: Any) -> Any:
    dtype = _common_type(a, b)
    return _binary("Div", a, b, dtype if dtype.is_floating_point else torch.float32)


@rule("mod", "remainder")
def _mod(a: Any, b: Any) -> Any:
    if _common_type(a, b).is_floating_point:
        raise Unwritable("ONNX's remainder of floats has the other operand's sign")
    return _binary("Mod", a, b)


@rule("floordiv", "floor_divide")
def _floor_div(a: Any, b: Any) -> Any:
    return a if _leaves(a, b, 1) else _binary("Div", a - _mod(a, b), b)  # Div rounds towards 0


@rule("pow")
def _pow(a: Any, b: Any) -> Any:
    if isinstance(b, int | float) and b in (1, 2) and _common_type(a, b) == a.dtype:
        return a if b == 1 else a * a
    return _binary("Pow", a, b)


def _swapped(write: Function) -> Function:
    return lambda a, b: write(b, a)


rule("rsub")(_swapped(_sub))
rule("rtruediv")(_swapped(_div))
rule("rmod")(_swapped(_mod))
rule("rfloordiv")(_swapped(_floor_div))
rule("rpow")(_swapped(_pow))
rule("square")(lambda x: x * x)
rule("rsqrt")(lambda x: x.sqrt().reciprocal())
rule("addcmul")(lambda x, a, b, value=1: x + a * b * value)
rule("trunc")(lambda x: torch.where(x < 0, x.ceil(), x.floor()))
rule("matmul", "mm", "bmm")(partial(op, "MatMul"))
rule("isnan")(partial(op, "IsNaN"))
rule("and", Tensor.__rand__, "bitwise_and", "logical_and")(partial(_binary, "And"))
rule("or", "ror", "bitwise_or", "logical_or")(partial(_binary, "Or"))
rule("invert", "logical_not")(partial(op, "Not"))
rule("eq")(partial(_binary, "Equal"))
rule("ne")(lambda a, b: ~_binary("Equal", a, b))
rule("lt")(partial(_binary, "Less"))
rule("gt")(partial(_binary, "Greater"))


def _unary(kind: str, x: Value) -> Any:
    result = op(kind, x)
    result.is_number = x.is_number
    return result


for _name in "abs neg exp log sqrt floor ceil round sign sin cos erf reciprocal".split():  # noqa: SIM905
    rule(_name)(partial(_unary, _name.capitalize()))


def _or_equal(kind: str, a: Any, b: Any) -> Any:
    if graph().opset >= 16:  # before which ONNX infers no shape for it
        return _binary(f"{kind}OrEqual", a, b)
    return _binary(kind, a, b) | _binary("Equal", a, b)


rule("le")(partial(_or_equal, "Less"))
rule("ge")(partial(_or_equal, "Greater"))


@rule(torch.where)
def _where(condition: Any, a: Any, b: Any) -> Any:
    dtype = _common_type(a, b)
    if dtype == torch.bool:  # for which ONNX Runtime has no Where
        return (condition & a) | (~condition & b)
    return op("Where", condition, cast(a, dtype), cast(b, dtype))


rule(Tensor.where)(lambda x, condition, other: _where(condition, x, other))
rule("masked_fill")(lambda x, mask, value: _where(mask, cast(value, x.dtype), x))


def _extreme(kind: str, a: Any, b: Any) -> Any:
    if graph().opset >= 12 or _common_type(a, b).is_floating_point:
        return _binary(kind, a, b)
    result = _where(_binary("Greater" if kind == "Max" else "Less", a, b), a, b)
    result.is_number = _is_number(a) and _is_number(b)
    return result


rule("maximum", torch.sym_max)(partial(_extreme, "Max"))
rule("minimum", torch.sym_min)(partial(_extreme, "Min"))


@rule("clamp", "clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    bounds = (min, max)
    if x.is_floating_point() and not any(isinstance(end, Value | Tensor) for end in bounds):
        return op("Clip", x, *(None if end is None else cast(end, x.dtype) for end in bounds))
    x = x if min is None else _extreme("Max", x, min)
    return x if max is None else _extreme("Min", x, max)


@rule("nan_to_num")
def _nan_to_num(x: Value, nan: float = 0.0) -> Any:
    largest = torch.finfo(x.dtype).max
    return x.masked_fill(x.isnan(), nan).clamp(-largest, largest)


def _reduce(kind: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point():
        x = x.long()
    if not x.ndim:
        return x
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return op(kind, x, axes=[axis % x.ndim for axis in given], keepdims=int(keepdim))


rule("sum")(partial(_reduce, "ReduceSum"))
rule("mean")(partial(_reduce, "ReduceMean"))
rule("prod")(partial(_reduce, "ReduceProd"))
rule("amax")(partial(_reduce, "ReduceMax"))
rule("amin")(partial(_reduce, "ReduceMin"))
rule("any")(lambda x, dim=None, keepdim=False: x.bool().sum(dim, keepdim) > 0)
rule("all")(lambda x, dim=None, keepdim=False: (~x.bool()).sum(dim, keepdim) == 0)


@rule(torch.linalg.vector_norm)
def _vector_norm(x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Any:
    if ord not in (1, 2):
        raise Unwritable(f"ONNX has no norm of order {ord}")
    return _reduce(f"ReduceL{int(ord)}", x, dim, keepdim)


@rule("cumsum")
def _cumsum(x: Value, dim: int) -> Any:
    return op("CumSum", x if x.is_floating_point() else x.long(), torch.tensor(dim))


@rule("argmax")
def _argmax(x: Value, dim: int, keepdim: bool = False) -> Any:
    return op("ArgMax", x, axis=dim % x.ndim, keepdims=int(keepdim))


@rule("topk")
def _topk(x: Value, k: Any, dim: int = -1, largest: bool = True) -> Any:
    """Of equal values, ONNX takes the first."""
    dims = list(x.dims)
    dims[dim] = k if isinstance(k, int) else graph().new_symbol()
    settings = {"axis": dim % x.ndim, "largest": int(largest)}
    values, indices = ops("TopK", 2, x, vector([k]), dims=dims, **settings)
    return torch.return_types.topk((values, indices))


@rule("sort")
def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return torch.return_types.sort(_topk(x, x.size(dim), dim, descending))


@rule(torch.einsum)
def _einsum(equation: str, *operands: Any) -> Any:
    terms, result = equation.split("->")
    if graph().opset < 12:
        (first, second), (a, b) = terms.split(","), operands
        return _as_product(a, first, b, second, result)
    sizes = {
        letter: size
        for term, x in zip(terms.split(","), operands, strict=True)
        for letter, size in zip(term, x.dims if isinstance(x, Value) else x.shape, strict=True)
        if size != 1
    }
    return op("Einsum", *operands, equation=equation, dims=[sizes.get(c, 1) for c in result])


def _as_product(a: Any, first: str, b: Any, second: str, result: str) -> Any:
    sizes = dict(zip(first + second, (*a.shape, *b.shape), strict=True))
    shared = [letter for letter in result if letter in first and letter in second]
    summed = [letter for letter in first if letter not in result]
    rows = [letter for letter in first if letter not in second]
    columns = [letter for letter in second if letter not in first]

    def grouped(x: Any, letters: str, *groups: list[str]) -> Any:
        x = x.permute([letters.index(letter) for group in groups for letter in group])
        return x.reshape([math.prod(sizes[letter] for letter in group) for group in groups])

    product = grouped(a, first, shared, rows, summed) @ grouped(b, second, shared, summed, columns)
    order = shared + rows + columns
    return product.reshape([sizes[letter] for letter in order]).permute(*map(order.index, result))
