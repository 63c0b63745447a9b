"""Learned linear maps: InnerProduct and Embed."""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ...core.fillers import Filler
from ...core.shapes import Shape, canonical_axis, count, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ...kernels import onednn
from ...kernels.onednn import Kernel
from ..base import Diffs, Layer, Param, Product
from ..context import Context
from ..forms import Form, holding
from ..helpers import product_bound, shape_from_axis
from ..plain.affine import Bias, TransposedLinear
from ..registry import stock_layer
from .labels import read_indices


class _LinearMap(Layer):
    reads_inputs = True

    def _read(self, settings: Message) -> None:
        self.num_output: int = settings.num_output
        self.bias_term: bool = settings.bias_term
        if not self.num_output:
            raise DefinitionError("num_output must be above 0")
        self._weight_filler = Filler.from_message(settings.weight_filler)
        self._bias_filler = Filler.from_message(settings.bias_filler)

    def _params(self, weight_shape: Shape) -> list[Param]:
        bias = [Param("bias", (self.num_output,), self._bias_filler)] if self.bias_term else []
        return [Param("weight", weight_shape, self._weight_filler), *bias]

    def _bias_diff(self, ctx: Context, rows: Tensor) -> Tensor | None:
        return rows.sum(0) if self.bias_term and ctx.needs[2] else None


@stock_layer("InnerProduct")
class InnerProduct(_LinearMap):
    """Flattens every axis from `axis` on, then multiplies; `transpose`."""

    makes_new_top = True
    mixed_precision = "narrow"

    def __init__(self, spec: Message) -> None:
        self._read(spec.inner_product_param)
        self.axis: int = spec.inner_product_param.axis
        self.transpose: bool = spec.inner_product_param.transpose

    def setup(self, x: Shape) -> list[Param]:
        self._first_shape = x
        self.features = count(x[canonical_axis(self.axis, x) :])
        shape = (self.num_output, self.features)
        return self._params(shape[::-1] if self.transpose else shape)

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        rows, columns = (1, 1, *stored.get(0, ()))[-2:]
        return [shape_from_axis(self.axis, (rows if self.transpose else columns,))]

    def reshape(self, x: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, x)
        if count(x[axis:]) != self.features:
            raise ShapeError(
                f"the bottom has shape {show(x)}, but the weights are for {self.features} values "
                f"from axis {axis} on, as in {show(self._first_shape)}"
            )
        return [(*x[:axis], self.num_output)]

    def forward(
        self, ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return F.linear(x.flatten(self.axis), weight.T if self.transpose else weight, bias)

    def kernel(self, ctx: Context, x: Tensor, weight: Tensor, *bias: Tensor) -> Kernel | None:
        if x.dtype != weight.dtype or not onednn.serves(weight, x.numel() * self.num_output):
            return None
        return lambda _, x, weight, bias=None: onednn.fused_linear(
            x.flatten(self.axis), weight.T if self.transpose else weight, bias
        )

    def as_product(self) -> Product | None:
        return Product(None, self.transpose) if self.axis == 1 else None

    def top_bound(self, largest: float, weight: Tensor, bias: Tensor | None = None) -> float:
        return product_bound(largest, weight, bias, self.transpose)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, weight = ctx.inputs[:2]
        g = g.reshape(-1, self.num_output)
        rows = x.reshape(g.shape[0], self.features)
        dx = dw = None
        if ctx.needs[0]:
            dx = onednn.linear(g, weight if self.transpose else weight.T).reshape(x.shape)
        if ctx.needs[1]:
            dw = onednn.linear(rows.T, g.T) if self.transpose else onednn.linear(g.T, rows.T)
        return dx, dw, self._bias_diff(ctx, g)

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * count(tops[0]) * self.features

    def describe(self) -> dict[str, object]:
        settings: dict[str, object] = {"features": self.features, "num_output": self.num_output}
        settings |= {"axis": self.axis} if self.axis != 1 else {}
        return settings | ({"transpose": True} if self.transpose else {})

    def as_torch(
        self, bottoms: Sequence[Shape], weight: Tensor, bias: Tensor | None = None
    ) -> Form:
        linear = nn.Linear(self.features, self.num_output, self.bias_term, device="meta")
        rows = weight.T if self.transpose else weight
        return self._flattening(bottoms[0], holding(linear, weight=rows, bias=bias))

    def as_tied_torch(
        self, bottoms: Sequence[Shape], weight: Tensor, bias: Tensor | None = None
    ) -> Form | None:
        if not self.transpose:
            return self.as_torch(bottoms, weight, bias)
        linear = TransposedLinear(self.features, self.num_output, self.bias_term)
        return self._flattening(bottoms[0], holding(linear, weight=weight, bias=bias))

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        weight, *bias = module.parameters()
        return [weight.T if self.transpose and isinstance(module, nn.Linear) else weight, *bias]

    def _flattening(self, x: Shape, linear: nn.Module) -> Form:
        axis = canonical_axis(self.axis, x)
        return linear if axis == len(x) - 1 else [nn.Flatten(axis), linear]


@stock_layer("Embed")
class Embed(_LinearMap):
    """Looks rows up by index, on a new last axis. Has a bias by default."""

    refused_bottoms = (0,)

    def __init__(self, spec: Message) -> None:
        self._read(spec.embed_param)
        self.input_dim: int = spec.embed_param.input_dim
        if not self.input_dim:
            raise DefinitionError("input_dim must be above 0")

    def setup(self, x: Shape) -> list[Param]:
        return self._params((self.input_dim, self.num_output))

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [()]

    def reshape(self, x: Shape) -> list[Shape]:
        return [(*x, self.num_output)]

    def forward(
        self, ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        indices = read_indices(x, self.input_dim, noun="index")
        y = indices.flag(F.embedding(indices.safe, weight))
        return y if bias is None else y + bias

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        g = g.reshape(-1, self.num_output)
        dw = None
        if ctx.needs[1]:
            index = read_indices(ctx.inputs[0], self.input_dim, noun="index").safe
            dw = g.new_zeros(ctx.shapes[1]).index_add(0, index.flatten(), g)
        return None, dw, self._bias_diff(ctx, g)

    def as_torch(self, bottoms: Sequence[Shape], weight: Tensor, *bias: Tensor) -> Form:
        rows, width = weight.shape
        table = holding(nn.Embedding(rows, width, device="meta"), weight=weight)
        offsets = [holding(Bias((self.num_output,)), bias=values) for values in bias]
        return [lambda x: x.long(), table, *offsets]
