"""A convolution or inner product, with whatever was folded or fused into it."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers import Context, Layer, onednn
from ..layers.activations import ReLU
from ..layers.base import as_tuple
from ..layers.convolution import Convolution, Deconvolution
from ..layers.forks.activations import ReLU6
from ..layers.forks.depthwise import ConvolutionDepthwise, DepthwiseConvolution
from ..layers.inner_product import InnerProduct
from ..module import LayerModule
from ..shapes import Shape, count
from .kernels import Kernel, ShapeRule
from .prepack import is_worth_packing, prepacked

_CONVOLUTIONS = (Convolution, ConvolutionDepthwise, DepthwiseConvolution)


class _Plan(NamedTuple):
    bottom: Shape | None = None
    top: Shape = ()
    packed: Tensor | None = None


class Product(Kernel):
    """`activation(layer(x) + residual)`: one oneDNN call, or else the layers' own forwards."""

    makes_new_top = trusts_finite = True
    weight: Tensor
    bias: Tensor | None

    @staticmethod
    def takes(layer: Layer | None) -> bool:
        """Whether it has one bottom, and its top has the channels on axis 1."""
        if isinstance(layer, Convolution) and type(layer) in (*_CONVOLUTIONS, Deconvolution):
            return layer._axis == 1 and layer.top_count == (1, 1)
        return type(layer) is InnerProduct and layer.axis == 1

    def __init__(self, module: LayerModule) -> None:
        super().__init__()
        layer: Any = copy.copy(module.layer)
        weight, *bias = (getattr(module, name).detach().view(s) for name, s in module._params)
        if getattr(layer, "transpose", False):
            weight, layer.transpose = weight.T, False
        self.layer = layer
        self.is_planar = type(layer) in _CONVOLUTIONS and weight.dim() == 4
        last = self.is_planar and weight.is_cpu
        layout = torch.channels_last if last else torch.contiguous_format
        self.register_buffer("weight", weight.clone(memory_format=layout))
        self.register_buffer("bias", bias[0].clone() if bias else None)
        self.activation: ReLU | ReLU6 | None = None
        self.residual: ShapeRule | None = None
        self._rule, self._plan = ShapeRule(module), _Plan()

    def run(self, inputs: Sequence[Tensor], finite: bool) -> Sequence[Tensor]:
        shape, plan = inputs[0].shape, self._plan
        if torch.compiler.is_compiling():
            top = self._rule.top(shape)
            # The compiler packs convolutions itself, but would give an inner product to MKL.
            direct = isinstance(self.layer, InnerProduct) and is_worth_packing(self.weight, top)
            plan = _Plan(shape, top, self.weight if direct else None)
        elif shape != plan.bottom:
            top = self._rule.top(shape)
            packs = self.is_planar or isinstance(self.layer, InnerProduct)
            packed = prepacked(self.layer, self.weight, shape, top, plan.packed) if packs else None
            self._plan = plan = _Plan(shape, top, packed)
        if self.residual and inputs[1].shape != plan.top:
            self.residual.top(plan.top, inputs[1].shape)
        # oneDNN's activations turn NaN into 0.
        if plan.packed is not None and (finite or self.activation is None):
            return (self._fused(plan.packed, *inputs),)
        return (self._in_steps(plan.top, finite, *inputs),)

    def _fused(self, weight: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
        ops, bias, ending = onednn.ops, self._buffers["bias"], _ending(self.activation)
        if not self.is_planar:
            return ops._linear_pointwise.default(
                x.flatten(1).to(weight.dtype), weight, bias, *ending
            )
        _, stride, pad, dilation = self.layer.geometry
        x = _channels_last(x, weight.dtype)
        arguments = (weight, bias, pad, stride, dilation, self.layer.group)
        if other is None:
            return ops._convolution_pointwise.default(x, *arguments, *ending)
        # The form that is not in place fails on packed weights in torch 2.11.
        other = _channels_last(other, x.dtype, copy=1 not in self.spare)
        unary = ending if self.activation else (None, [], None)
        return ops._convolution_pointwise_.binary(other, x, *arguments, "add", 1.0, *unary)

    def _in_steps(self, top: Shape, finite: bool, x: Tensor, other: Tensor | None = None) -> Tensor:
        weight, bias, activation = self.weight, self.bias, self.activation
        if not count(top):
            return weight.new_zeros(top)
        operands = [x.to(weight.dtype), weight, *([] if bias is None else [bias])]
        ctx = Context(False, (False,) * 3, [x.shape])
        (y,) = as_tuple(self.layer.forward(ctx, *operands))
        y = y if other is None else y + other.to(y.dtype)
        if _ending(activation)[0] == "relu" and (finite or not y.is_cpu):
            return y.relu_()
        return activation.forward(ctx, y) if activation else y

    def _apply(self, *args: Any, **named: Any) -> Any:
        self._plan = _Plan()
        return super()._apply(*args, **named)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": _Plan()}  # a packed tensor cannot be pickled or copied

    def extra_repr(self) -> str:
        fused = ["Eltwise"] * bool(self.residual) + [a.type for a in [self.activation] if a]
        return " + ".join([self.layer.type, *fused])


def _channels_last(x: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    is_last = x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last)
    if is_last and x.dtype == dtype and not copy:
        return x
    return torch.empty_like(x, dtype=dtype, memory_format=torch.channels_last).copy_(x)


def _ending(activation: ReLU | ReLU6 | None) -> tuple[str, list[float], str]:
    """An activation in oneDNN's words."""
    if activation is None:
        return "none", [], ""
    if isinstance(activation, ReLU6):
        return "hardtanh", [0.0, 6.0], ""
    slope = activation.negative_slope
    return ("leaky_relu", [slope], "") if slope else ("relu", [], "")
