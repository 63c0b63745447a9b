"""Rules for products, normalisation and activations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from torchcaffe.layers.plain.metrics import TopK

from .graph import Unwritable
from .values import Value, graph, module_rule, op, rule


def for_each_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    sizes = [setting] if isinstance(setting, int) else list(setting)
    if not all(isinstance(size, int) for size in sizes):
        raise Unwritable("its windows are not given as fixed sizes")
    return sizes * axes if len(sizes) == 1 else sizes


def _sliding(x: Any, weight: Any, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    if x.ndim != weight.ndim:
        raise Unwritable("a convolution needs a batch axis")
    axes = weight.ndim - 2
    return {
        "kernel_shape": for_each_axis(weight.shape[2:], axes),
        "strides": for_each_axis(stride, axes),
        "pads": for_each_axis(padding, axes) * 2,
        "dilations": for_each_axis(dilation, axes),
    }


@rule(F.conv1d, F.conv2d, F.conv3d)
def _conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    settings = _sliding(x, weight, stride, padding, dilation)
    return op("Conv", x, weight, bias, group=groups, **settings)


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def _conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    settings = _sliding(x, weight, stride, padding, dilation)
    if any(extra := for_each_axis(output_padding, x.ndim - 2)):
        settings["output_padding"] = extra
    return op("ConvTranspose", x, weight, bias, group=groups, **settings)


@rule(F.linear)
def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if x.ndim == 2:
        return op("Gemm", x, weight, bias, transB=1)
    y = x @ weight.t()
    return y if bias is None else y + bias


@rule(F.embedding)
def _embedding(x: Any, weight: Any, max_norm: float | None = None, **for_backward: Any) -> Any:
    if max_norm is not None:
        raise Unwritable("max_norm changes the table")
    return op("Gather", weight, x)


@rule(F.batch_norm)
def _batch_norm(
    x: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    weight = torch.ones(x.size(1)) if weight is None else weight
    bias = torch.zeros(x.size(1)) if bias is None else bias
    if not training:
        return op("BatchNormalization", x, weight, bias, running_mean, running_var, epsilon=eps)
    axes, spread = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    centred = x.sub(x.mean(axes, keepdim=True))
    deviation = (centred.square().mean(axes, keepdim=True) + eps).sqrt()
    return centred / deviation * weight.reshape(spread) + bias.reshape(spread)


@rule(F.layer_norm)
def _layer_norm(
    x: Value, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    weight = torch.ones(shape) if weight is None else weight
    return op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


@rule(F.local_response_norm)
def _lrn(x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Any:
    if x.ndim == 4 and size % 2 and alpha > 0 and beta > 0:  # all that ONNX Runtime takes
        return op("LRN", x, size=size, alpha=float(alpha), beta=float(beta), bias=float(k))
    squares = F.pad(x.square(), [0, 0] * (x.ndim - 2) + [size // 2, (size - 1) // 2])
    return x / (squares.unfold(1, size, 1).mean(-1) * alpha + k).pow(beta)


@rule(F.normalize)
def _normalize(x: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Any:
    return x / torch.linalg.vector_norm(x, p, dim, keepdim=True).clamp(min=eps)


def _softmax(kind: str, x: Value, dim: int, dtype: None = None, _stacklevel: int = 0) -> Any:
    if dtype is not None:
        raise Unwritable("it changes the type")
    # Before opset 13, it is over all axes from that one on.
    if graph().opset >= 13 or set(x.dims[dim:][1:]) <= {1}:
        return op(kind, x, axis=dim % x.ndim)
    return op(kind, x.transpose(dim, -1), axis=x.ndim - 1).transpose(dim, -1)


rule("softmax", F.softmax)(partial(_softmax, "Softmax"))
rule("log_softmax", F.log_softmax)(partial(_softmax, "LogSoftmax"))
rule("relu", F.relu)(partial(op, "Relu"))
rule("sigmoid")(partial(op, "Sigmoid"))
rule("tanh")(partial(op, "Tanh"))
rule(F.leaky_relu)(lambda x, negative_slope=0.01: op("LeakyRelu", x, alpha=float(negative_slope)))
rule(F.elu)(lambda x, alpha=1.0: op("Elu", x, alpha=float(alpha)))
rule(F.hardtanh)(lambda x, min_val=-1.0, max_val=1.0: x.clamp(min_val, max_val))
rule(F.relu6)(lambda x: x.clamp(0, 6))
rule(F.silu)(lambda x: x * x.sigmoid())
rule(F.logsigmoid)(lambda x: -F.softplus(-x))
rule(F.hardsigmoid)(lambda x: op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
rule(F.hardswish)(lambda x: op("HardSwish", x) if graph().opset >= 14 else x * F.hardsigmoid(x))
rule(F.mish)(lambda x: op("Mish", x) if graph().opset >= 18 else x * F.softplus(x).tanh())


@rule(F.gelu)
def _gelu(x: Any, approximate: str = "none") -> Any:
    if graph().opset >= 20 or approximate != "none":
        return op("Gelu", x, approximate=approximate)
    return x * ((x / 2**0.5).erf() + 1) * 0.5


@rule(F.softplus)
def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Any:
    if beta != 1 or threshold < 20:
        raise Unwritable("ONNX's Softplus has no settings")
    return op("Softplus", x)


@rule("prelu")
def _prelu(x: Any, weight: Any) -> Any:
    return op("PRelu", x, weight.reshape([-1] + [1] * (x.ndim - 2) if x.ndim else []))


@rule(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, view=True)
def _dropout(x: Value, p: float = 0.5, training: bool = True) -> Any:
    if training and p:
        raise Unwritable("it draws random numbers")
    return x


@rule(F.binary_cross_entropy_with_logits)
def _sigmoid_loss(x: Any, target: Any, reduction: str = "mean", **weights: Any) -> Any:
    if reduction != "none" or any(weight is not None for weight in weights.values()):
        raise Unwritable("only the bare terms of this loss have a rule")
    return x.relu() - x * target + F.softplus(-x.abs())


@module_rule(TopK)
def _top_k(module: TopK, x: Value) -> Any:
    """Caffe's ties go to the highest index."""
    axis = module.dim % x.ndim
    if module.k == 1 and graph().opset >= 12:
        index = op("ArgMax", x, axis=axis, keepdims=1, select_last_index=1)
        return x.amax(axis, keepdim=True), index.to(x.dtype)
    values, index = x.flip(axis).topk(module.k, axis)
    return values, (x.size(axis) - 1 - index).to(x.dtype)
