"""Element-wise arithmetic, with torch's broadcasting, and the activations built from it."""

import math
from typing import Any

import torch
from torch import Tensor

from .draft import Blob, Draft, Inexpressible
from .rules import rule
from .shaping import reshape, tile_to, with_rank

Operand = Blob | Tensor | float


def power(net: Draft, x: Blob, exponent: float = 1, scale: float = 1, shift: float = 0) -> Blob:
    """(shift + scale * x)^exponent."""
    given = {"power": (exponent, 1), "scale": (scale, 1), "shift": (shift, 0)}
    settings = {name: value for name, (value, default) in given.items() if value != default}
    return net.add("Power", [x], power_param=settings) if settings else x


def _combine(net: Draft, operation: str, a: Operand, b: Operand) -> Blob:
    """SUM, PROD or MAX of two operands, of which at least one is a Blob."""
    shape = tuple(torch.broadcast_shapes(*(getattr(value, "shape", ()) for value in (a, b))))
    if not isinstance(a, Blob) or (isinstance(b, Blob) and b.shape == shape != a.shape):
        a, b = b, a
    assert isinstance(a, Blob)
    x, kind = tile_to(net, a, shape), {"SUM": "Bias", "PROD": "Scale"}.get(operation)
    if isinstance(b, Tensor):
        b = for_any_batch(b, x.batch.axis - len(shape))
    if isinstance(b, Tensor) and b.numel() > 1:
        if kind:
            return _with_constant(net, kind, x, b)
        b = net.blob(b)
    if not isinstance(b, Blob):
        if kind:
            return power(net, x, **{"shift" if operation == "SUM" else "scale": float(b)})
        b = power(net, x, scale=0, shift=float(b))
    b = with_rank(net, b, len(shape))
    if kind and b.shape != shape:
        # Scale and Bias stretch their second bottom over the trailing axes only.
        last = max((x.batch.axis, *(axis for axis, size in enumerate(b.shape) if size > 1)))
        if last + 1 < len(shape):
            b = tile_to(net, reshape(net, b, b.shape[: last + 1]), shape[: last + 1])
            settings: dict[str, Any] = {f"{kind.lower()}_param": {"axis": 0}}
            return net.add(kind, [x, b], **settings)
    return net.add("Eltwise", [x, tile_to(net, b, shape)], eltwise_param={"operation": operation})


def for_any_batch(constant: Tensor, axis: int) -> Tensor:
    """A constant that only repeats along the batch's axis, which is negative, has size 1 there."""
    if constant.dim() < -axis or not constant.numel():
        return constant
    first = constant.narrow(axis, 0, 1)
    return first if constant.eq(first).all() else constant


def _with_constant(net: Draft, kind: str, x: Blob, constant: Tensor) -> Blob:
    sizes = (1,) * (len(x.shape) - constant.dim()) + tuple(constant.shape)
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    span = slice(axes[0], axes[-1] + 1)
    operand = constant.reshape(sizes[span]).expand(x.shape[span])
    settings: dict[str, Any] = {
        f"{kind.lower()}_param": {"axis": axes[0], "num_axes": operand.dim()}
    }
    return net.add(kind, [x], None, [operand], **settings)


@rule("mul")
def multiply(net: Draft, a: Operand, b: Operand) -> Blob:
    return _combine(net, "PROD", a, b)


def _times(net: Draft, value: Operand, factor: float) -> Operand:
    return power(net, value, scale=factor) if isinstance(value, Blob) else value * factor


@rule("add")
def add(net: Draft, a: Operand, b: Operand, alpha: float = 1) -> Blob:
    if alpha != 1 and isinstance(a, Blob) and isinstance(b, Blob) and a.shape == b.shape:
        return net.add("Eltwise", [a, b], eltwise_param={"operation": "SUM", "coeff": [1, alpha]})
    return _combine(net, "SUM", a, _times(net, b, alpha))


@rule("sub")
def subtract(net: Draft, a: Operand, b: Operand, alpha: float = 1) -> Blob:
    return add(net, a, b, -alpha)


@rule("rsub")
def _reverse_subtract(net: Draft, a: Operand, b: Operand, alpha: float) -> Blob:
    return add(net, b, a, -alpha)


@rule("lerp")
def _lerp(net: Draft, start: Blob | Tensor, end: Blob | Tensor, weight: Operand) -> Blob:
    step = subtract(net, end, net.blob(start))
    return add(net, multiply(net, step, weight), start)


@rule("div", "true_divide")
def divide(net: Draft, a: Operand, b: Operand, rounding: str | None = None) -> Blob:
    if rounding:
        raise Inexpressible("Caffe cannot round")
    return multiply(net, a, power(net, b, -1) if isinstance(b, Blob) else 1 / torch.as_tensor(b))


@rule("maximum", "max.other", "clamp_min")
def _maximum(net: Draft, a: Operand, b: Operand) -> Blob:
    if isinstance(a, Blob) and isinstance(b, int | float) and b == 0:
        return net.add("ReLU", [a])
    return _combine(net, "MAX", a, b)


@rule("minimum", "min.other", "clamp_max")
def _minimum(net: Draft, a: Operand, b: Operand) -> Blob:
    return power(net, _maximum(net, _times(net, a, -1), _times(net, b, -1)), scale=-1)


@rule("clamp", "clip", "hardtanh")
def clamp(net: Draft, x: Blob, low: Operand | None, high: Operand | None) -> Blob:
    # Built from maxima, which are exact. 6 - relu(6 - x) would round small values away.
    if low is not None and low != -math.inf:
        x = _maximum(net, x, low)
    return x if high is None or high == math.inf else _minimum(net, x, high)


@rule("pow.Tensor_Scalar")
def _pow(net: Draft, x: Blob, exponent: float) -> Blob:
    return power(net, x, exponent)


def _plain(kind: str) -> Any:
    return lambda net, x: net.add(kind, [x])


for _name, _exponent in {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}.items():
    rule(_name)(lambda net, x, exponent=_exponent: power(net, x, exponent))
for _kind in ("ReLU", "Sigmoid", "TanH", "Exp", "Log"):
    rule(_kind.lower())(_plain(_kind))
rule("abs")(_plain("AbsVal"))
rule("neg")(lambda net, x: power(net, x, scale=-1))
rule("relu6")(lambda net, x: clamp(net, x, 0, 6))


@rule("leaky_relu")
def _leaky_relu(net: Draft, x: Blob, slope: float) -> Blob:
    return net.add("ReLU", [x], relu_param={"negative_slope": slope})


@rule("elu")
def _elu(net: Draft, x: Blob, alpha: float, scale: float = 1, input_scale: float = 1) -> Blob:
    if input_scale <= 0:
        raise Inexpressible("its input_scale is not positive")
    y = net.add("ELU", [power(net, x, scale=input_scale)], elu_param={"alpha": alpha * input_scale})
    return power(net, y, scale=scale / input_scale)


rule("selu")(lambda net, x: _elu(net, x, 1.6732632423543772, 1.0507009873554805))
rule("celu")(lambda net, x, alpha: _elu(net, x, alpha, 1, 1 / alpha))


@rule("softplus")
def _softplus(net: Draft, x: Blob, beta: float = 1, threshold: float = 20) -> Blob:
    if threshold < 15:  # from there on, log(1 + exp(x)) is x in float32
        raise Inexpressible("Caffe's BNLL has no threshold")
    return power(net, net.add("BNLL", [power(net, x, scale=beta)]), scale=1 / beta)


@rule("hardsigmoid")
def _hardsigmoid(net: Draft, x: Blob) -> Blob:
    return clamp(net, power(net, x, scale=1 / 6, shift=0.5), 0, 1)


@rule("silu")
def swish(net: Draft, x: Blob, beta: float = 1) -> Blob:
    return multiply(net, x, net.add("Sigmoid", [power(net, x, scale=beta)]))


@rule("gelu")
def _gelu(net: Draft, x: Blob, approximate: str) -> Blob:
    if approximate != "tanh":
        raise Inexpressible("Caffe has no erf; its tanh form converts: use approximate='tanh'")
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    gain = 2 * math.sqrt(2 / math.pi)
    settings = {"operation": "SUM", "coeff": [gain, gain * 0.044715]}
    inner = net.add("Eltwise", [x, power(net, x, 3)], eltwise_param=settings)
    return multiply(net, x, net.add("Sigmoid", [inner]))


rule("rrelu")(lambda net, x, low, high, *options: _leaky_relu(net, x, (low + high) / 2))
rule("log_sigmoid")(lambda net, x: _softplus(net, x, -1))
rule("hardswish")(lambda net, x: multiply(net, x, _hardsigmoid(net, x)))
rule("mish")(lambda net, x: multiply(net, x, net.add("TanH", [_softplus(net, x)])))
