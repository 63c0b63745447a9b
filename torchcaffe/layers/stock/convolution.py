"""Convolution and Deconvolution."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...core.fillers import Filler
from ...core.shapes import Shape, count, require_same, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ...kernels import convolution
from ...kernels.convolution import Sliding
from ...kernels.onednn import Kernel
from ..base import MANY, Diffs, Param, Placement, Product, Tops
from ..context import Context
from ..forms import ForEach, Form, holding, pair
from ..helpers import product_bound
from ..plain.sliding import ConvNd, Patches
from ..registry import stock_layer
from . import convolution_nd
from .sliding import SlidingLayer

_NATIVE_AXES = (1, 2, 3)
_TORCH_TYPES: dict[bool, Any] = {
    False: (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    True: (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
}


@stock_layer("Convolution")
class Convolution(SlidingLayer):
    """Any number of spatial axes, groups and dilation. Several bottoms share the weights."""

    bottom_count = (1, MANY)
    reads_inputs = makes_new_top = True
    mixed_precision = "narrow"
    _transposed = False

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        settings = spec.convolution_param
        self.top_count = (len(spec.bottom), len(spec.bottom))
        self.num_output: int = settings.num_output
        self.group: int = settings.group
        self.bias_term: bool = settings.bias_term
        if not self.num_output or not self.group or self.num_output % self.group:
            raise DefinitionError("num_output must be above 0, and a multiple of group")
        self._weight_filler = Filler.from_message(settings.weight_filler)
        self._bias_filler = Filler.from_message(settings.bias_filler)

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        super().setup(x)
        self.channels = x[self._axis]
        if self.channels % self.group:
            raise ShapeError(f"the channels of {show(x)} do not divide into {self.group} groups")
        self._sliding = Sliding(*self.geometry[1:], self.group, self._transposed)
        rows, columns = self.num_output, self.channels
        if self._transposed:
            rows, columns = columns, rows
        shape = (rows, columns // self.group, *self.geometry.kernel)
        bias = [Param("bias", (self.num_output,), self._bias_filler)] if self.bias_term else []
        return [Param("weight", shape, self._weight_filler), *bias]

    def _channels_for(self, weight: Shape) -> int:
        return self.group * (weight[0] // self.group if self._transposed else weight[1])

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        require_same(bottoms)
        x = bottoms[0]
        self._check_rank(x)
        if x[self._axis] != self.channels:
            raise ShapeError(
                f"the bottom has shape {show(x)}, but the weights are for {self.channels} "
                f"channels, as in {show(self._first_shape)}"
            )
        if count(x[self._axis :]) == 0:
            raise ShapeError(f"there is nothing to convolve in shape {show(x)}")
        resize = self.geometry.transposed_size if self._transposed else self.geometry.output_size
        return [(*x[: self._axis], self.num_output, *resize(x[self._axis + 1 :]))] * len(bottoms)

    def forward(self, ctx: Context, *inputs: Tensor) -> Tops:
        pairs = self.top_count[0]
        weight, bias = inputs[pairs], inputs[-1] if self.bias_term else None
        return [
            self._unfold_batch(self._convolve(self._fold_batch(x), weight, bias), ctx.shapes[0])
            for x in inputs[:pairs]
        ]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Diffs:
        pairs = len(top_diffs)
        results = []
        for i, g in enumerate(top_diffs):
            mask = (ctx.needs[i], ctx.needs[pairs], self.bias_term and ctx.needs[-1])
            x, weight = ctx.inputs[i], ctx.inputs[pairs]
            results.append(self._gradients(self._fold_batch(g), self._fold_batch(x), weight, mask))
        diffs = [
            r[0].reshape(ctx.shapes[i]) if ctx.needs[i] else None for i, r in enumerate(results)
        ]
        for i, need in enumerate(ctx.needs[pairs:], 1):
            diffs.append(sum((r[i] for r in results[1:]), results[0][i]) if need else None)
        return diffs

    def kernel(self, ctx: Context, x: Tensor, weight: Tensor, *bias: Tensor) -> Kernel | None:
        if self.as_product() and self._sliding.fits(weight.shape, x.shape):
            return convolution.quickest(x, weight, self._sliding)
        return None

    def placements(self) -> list[Placement]:
        g = self._settings.resolve(2)
        axes = [Placement.of_window(g.extent(i), g.stride[i], g.pad[i]) for i in (0, 1)]
        return [Placement(1 / s, -start / s) for s, start in axes] if self._transposed else axes

    def as_product(self) -> Product | None:
        is_plain = self._axis == 1 and self.top_count == (1, 1) and self._is_native()
        return Product(self._sliding, self._transposed) if is_plain else None

    def top_bound(self, largest: float, weight: Tensor, bias: Tensor | None = None) -> float:
        return product_bound(largest, weight, bias, self._transposed)

    def _is_native(self) -> bool:
        return len(self.geometry.kernel) in _NATIVE_AXES

    def _covered(self, x: Tensor) -> Tensor:
        may_overshoot = not self._transposed and max(self.geometry.stride) > 1
        return self.geometry.cover(x) if may_overshoot else x

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._is_native():
            return convolution_nd.convolve(x, weight, bias, self.geometry, self._sliding)
        return convolution.convolve(self._covered(x), weight, bias, self._sliding)

    def _gradients(
        self, g: Tensor, x: Tensor, weight: Tensor, mask: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The diffs of the bottom, the weight and the bias; valid where `mask` is set."""
        if not self._is_native():
            return convolution_nd.gradients(g, x, weight, self.geometry, self._sliding, mask)
        dx, dw, db = convolution.gradients(g, self._covered(x), weight, self._sliding, mask)
        if mask[0] and dx.shape != x.shape:
            dx = dx[tuple(slice(size) for size in x.shape)]
        return dx, dw, db

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        sliding = (bottoms if self._transposed else tops)[0]
        across = (self.num_output if self._transposed else self.channels) // self.group
        return 2 * len(tops) * count(sliding) * across * count(self.geometry.kernel)

    def describe(self) -> dict[str, object]:
        settings = {"channels": self.channels, "num_output": self.num_output, **super().describe()}
        if set(self.geometry.dilation) <= {1}:
            del settings["dilation"]
        return settings | ({"group": self.group} if self.group > 1 else {})

    def as_torch(
        self, bottoms: Sequence[Shape], weight: Tensor, bias: Tensor | None = None
    ) -> Form | None:
        channels = self.channels, self.num_output
        if self._is_native():
            kernel, stride, pad, dilation = map(pair, self.geometry)
            kind = _TORCH_TYPES[self._transposed][len(self.geometry.kernel) - 1]
            module = kind(
                *channels,
                kernel,
                stride,
                pad,
                dilation=dilation,
                groups=self.group,
                bias=self.bias_term,
                device="meta",
            )
        elif self._transposed:
            return None
        elif not self.geometry.kernel:
            module = nn.Conv1d(*channels, 1, groups=self.group, bias=self.bias_term, device="meta")
            parts = self._around(holding(module, weight=weight, bias=bias), bottoms[0])
            return ForEach([lambda x: x.unsqueeze(-1), *parts, lambda x: x.squeeze(-1)])
        else:
            module = ConvNd(*channels, Patches(*self.geometry), self.group, self.bias_term)
        module = holding(module, weight=weight, bias=bias)
        return ForEach(self._around(module, bottoms[0], may_overshoot=not self._transposed))


@stock_layer("Deconvolution")
class Deconvolution(Convolution):
    """The transpose of Convolution, with the same settings."""

    _transposed = True
