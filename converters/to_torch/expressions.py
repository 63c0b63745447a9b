"""Writes values, functions of tensors, and modules' constructor calls as Python."""

import ast
import inspect
import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx, nn

from torchcaffe.errors import ConversionError

_BINARY: dict[object, type[ast.operator]] = {
    operator.add: ast.Add,
    operator.sub: ast.Sub,
    operator.mul: ast.Mult,
    operator.truediv: ast.Div,
    operator.floordiv: ast.FloorDiv,
    operator.mod: ast.Mod,
    operator.pow: ast.Pow,
    operator.matmul: ast.MatMult,
    operator.and_: ast.BitAnd,
    operator.or_: ast.BitOr,
}
_UNARY: dict[object, type[ast.unaryop]] = {operator.neg: ast.USub, operator.invert: ast.Invert}
_COMPARING: dict[object, type[ast.cmpop]] = {
    operator.eq: ast.Eq,
    operator.ne: ast.NotEq,
    operator.lt: ast.Lt,
    operator.le: ast.LtE,
    operator.gt: ast.Gt,
    operator.ge: ast.GtE,
}
_SPACES = {"torch": torch, "F": F, "torch.linalg": torch.linalg}
_FLT_MAX = float(np.finfo(np.float32).max)  # whose short form is too large
_NOT_SETTINGS = ("device", "dtype")


def shortened(value: float) -> float:
    """Without the digits that only come from widening a float32."""
    if not abs(value) < _FLT_MAX or float(np.float32(value)) != value:
        return value
    return float(str(np.float32(value)))


class Writer:
    def __init__(self, shortens: bool) -> None:
        self._shortens = shortens

    def results(self, function: Callable[..., Any], count: int) -> list[str]:
        """An expression in `_0`, `_1`, ... for each tensor that the function returns."""
        graph = fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        try:
            found = function(*(fx.Proxy(graph.placeholder(f"_{i}"), tracer) for i in range(count)))
        except (fx.proxy.TraceError, TypeError, RuntimeError) as error:
            raise ConversionError(f"its function is not one expression: {error}") from error
        parts = found if isinstance(found, tuple | list) else [found]
        return [ast.unparse(self._tree(tracer.create_arg(part))) for part in parts]

    def constructor(self, module: nn.Module) -> str:
        """From the attributes that have its arguments' names, since `repr` leaves some out."""
        return ast.unparse(self._tree(module))

    def _tree(self, value: Any) -> ast.expr:
        if isinstance(value, fx.Node):
            return self._operation(value)
        if isinstance(value, nn.Module):
            return self._construction(value)
        if isinstance(value, tuple | list):
            items = [self._tree(item) for item in value]
            return ast.Tuple(items) if isinstance(value, tuple) else ast.List(items)
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return ast.Slice(*(None if part is None else self._tree(part) for part in parts))
        if isinstance(value, torch.dtype | torch.memory_format):
            return ast.Name(str(value))
        if isinstance(value, float) and not math.isfinite(value):
            return ast.Call(ast.Name("float"), [ast.Constant(str(value))], [])
        if isinstance(value, float) and self._shortens:
            value = shortened(value)
        if isinstance(value, int | float) and value < 0:
            return ast.UnaryOp(ast.USub(), ast.Constant(-value))
        if isinstance(value, int | float | str) or value is None or value is ...:
            return ast.Constant(value)
        raise ConversionError(f"a {type(value).__name__} cannot be written as source")

    def _operation(self, node: fx.Node) -> ast.expr:
        target = node.target
        if node.op == "placeholder":
            return ast.Name(str(target))
        args = [self._tree(arg) for arg in node.args]
        defaults = _defaults(target)
        named = [
            ast.keyword(name, self._tree(value))
            for name, value in node.kwargs.items()
            if defaults.get(name, defaults) != value
        ]
        if isinstance(target, str):
            return ast.Call(ast.Attribute(args[0], target), args[1:], named)
        if target is getattr:
            return ast.Attribute(args[0], str(node.args[1]))
        if target is operator.getitem:
            return ast.Subscript(args[0], args[1])
        if target in _BINARY:
            return ast.BinOp(args[0], _BINARY[target](), args[1])
        if target in _UNARY:
            return ast.UnaryOp(_UNARY[target](), args[0])
        if target in _COMPARING:
            return ast.Compare(args[0], [_COMPARING[target]()], args[1:])
        return ast.Call(ast.Name(_public_name(target)), args, named)

    def _construction(self, module: nn.Module) -> ast.expr:
        kind = type(module)
        name = ast.Name(f"nn.{kind.__name__}" if is_torchs(kind) else kind.__name__)
        if kind is nn.Sequential:
            return ast.Call(name, [self._tree(child) for child in module.children()], [])
        args, named = list[ast.expr](), list[ast.keyword]()
        for setting, value in settings_of(module).items():
            default = _parameters(kind)[setting].default
            if isinstance(value, tuple) and _takes_one_for_all(kind, setting, value):
                value = value[0]
            if default is inspect.Parameter.empty and setting != "kernel_size" and not named:
                args.append(self._tree(value))
            elif value != default and not (setting == "stride" and _is_implied(module)):
                named.append(ast.keyword(setting, self._tree(value)))
        return ast.Call(name, args, named)


def is_torchs(kind: type) -> bool:
    return getattr(nn, kind.__name__, None) is kind


def settings_of(module: nn.Module) -> dict[str, Any]:
    settings = {}
    for name, parameter in _parameters(type(module)).items():
        if not hasattr(module, name):
            raise ConversionError(
                f"{type(module).__name__} does not keep its argument {name!r} as an attribute"
            )
        value = getattr(module, name)
        if isinstance(parameter.default, bool) and not isinstance(value, bool):
            # A flag that asks for a tensor. A BatchNorm's `affine` already says so.
            value = value is not None or not getattr(module, "affine", True)
        settings[name] = tuple(value) if isinstance(value, list) else value
    return settings


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    return _parameters_once(kind)


@cache
def _parameters_once(kind: Any) -> dict[str, inspect.Parameter]:
    if kind.__init__ is nn.Module.__init__ or kind is nn.Identity:
        return {}
    found = inspect.signature(kind).parameters
    return {n: p for n, p in found.items() if n not in _NOT_SETTINGS and not n.startswith("_")}


def _takes_one_for_all(kind: type, setting: str, value: tuple[Any, ...]) -> bool:
    is_window = setting in ("kernel_size", "stride", "padding", "dilation", "output_padding")
    return is_torchs(kind) and is_window and len(set(value)) == 1


def _is_implied(pool: nn.Module) -> bool:
    return _parameters(type(pool))["stride"].default is None and pool.stride == pool.kernel_size


def _defaults(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


@cache
def _public_name(function: Any) -> str:
    own = getattr(function, "__name__", "")
    for prefix, space in _SPACES.items():
        names = [name for name, value in vars(space).items() if value is function]
        if names := [name for name in names if not name.startswith("_")]:
            return f"{prefix}.{own if own in names else names[0]}"
    raise ConversionError(f"{own or function} is no public function of torch")
