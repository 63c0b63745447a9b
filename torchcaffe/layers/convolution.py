"""Convolution, Deconvolution and Im2col."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import DefinitionError, ShapeError
from ..fillers import Filler
from ..formats.schema import Message
from ..shapes import Shape, canonical_axis, count, require_same, show
from . import onednn
from .base import MANY, Context, Diffs, Layer, Param, Tops, aten, shape_from_axis
from .convolution_geometry import GeometrySettings
from .registry import register_layer
from .tracing import is_eager_on_cpu

_NATIVE_AXES = (1, 2, 3)
# In channels_last, each call lays the weights out anew. That pays unless they dwarf the input.
_MOST_WEIGHTS_PER_VALUE = 16


class _Sliding(Layer):
    """Slides a kernel over the axes after `axis`. Those before it are all batch."""

    def __init__(self, spec: Message) -> None:
        self._settings = GeometrySettings(spec.convolution_param)
        self._axis: int = spec.convolution_param.axis

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        self._axis = canonical_axis(self._axis, x)
        self._first_shape = x
        self.geometry = self._settings.resolve(len(x) - self._axis - 1)
        return []

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        weight, axes = stored.get(0, ()), self._settings.fixed_axes()
        if axes is None:
            axes = len(weight) - 2 if len(weight) >= 2 else 2
        return [shape_from_axis(self._axis, (self._channels_for((*weight, 1, 1)), *[1] * axes))]

    def _channels_for(self, weight: Shape) -> int:
        return 1

    def _check_rank(self, x: Shape) -> None:
        if len(x) != len(self._first_shape):
            raise ShapeError(
                f"the bottom has shape {show(x)}, but needs as many axes as "
                f"{show(self._first_shape)}, for which the layer was set up"
            )

    def _fold_batch(self, x: Tensor) -> Tensor:
        return (
            x
            if self._axis == 1
            else x.reshape(count(x.shape[: self._axis]), *x.shape[self._axis :])
        )

    def _unfold_batch(self, y: Tensor, like: Shape) -> Tensor:
        return y if self._axis == 1 else y.reshape(*like[: self._axis], *y.shape[1:])

    def describe(self) -> dict[str, object]:
        return self.geometry._asdict()


@register_layer("Convolution")
class Convolution(_Sliding):
    """Any number of spatial axes, groups and dilation. Several bottoms share the weights."""

    bottom_count = (1, MANY)
    reads_inputs = makes_new_top = True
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
            # Under autocast the top is narrower than the inputs.
            x, weight = ctx.inputs[i].to(g.dtype), ctx.inputs[pairs].to(g.dtype)
            results.append(self._gradients(self._fold_batch(g), self._fold_batch(x), weight, mask))
        diffs = [
            r[0].reshape(ctx.shapes[i]) if ctx.needs[i] else None for i, r in enumerate(results)
        ]
        for i, need in enumerate(ctx.needs[pairs:], 1):
            diffs.append(sum((r[i] for r in results[1:]), results[0][i]) if need else None)
        return diffs

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        kernel, stride, pad, dilation = self.geometry
        if len(kernel) not in _NATIVE_AXES:
            if self._transposed:
                y = self._scatter(x, weight, self.geometry.transposed_size(x.shape[2:]))
            else:
                y = self._gather(x, weight)
            return y if bias is None else y + bias.view(-1, *[1] * len(kernel))
        if not self._transposed and max(stride) > 1:
            x = self.geometry.cover(x)
        if len(kernel) == 2 and is_eager_on_cpu(x):
            if self._is_product() and onednn.serves(x, weight):
                pixels = x if stride == (1, 1) else x[:, :, :: stride[0], :: stride[1]]
                y = onednn.linear(pixels.permute(0, 2, 3, 1), weight.flatten(1), bias)
                return y.permute(0, 3, 1, 2)
            x = _in_best_layout(x, weight)
            # Left to choose, torch passes oneDNN over for a single small picture.
            worth_it = x.numel() * weight.numel() >= onednn.LEAST_WORK * self.channels
            if worth_it and not self._transposed and onednn.serves(x, weight):
                return torch.mkldnn_convolution(x, weight, bias, pad, stride, dilation, self.group)
        arguments = (stride, pad, dilation, self._transposed, (0,) * len(kernel), self.group)
        convolve = convolve_without_tf32 if x.is_cuda else torch.convolution
        return convolve(x, weight, bias, *arguments)

    def _is_product(self) -> bool:
        """Whether it multiplies each pixel by one matrix, which then needs no new layout."""
        kernel, _, pad, _ = self.geometry
        return kernel == (1, 1) and pad == (0, 0) and self.group == 1 and not self._transposed

    def _gradients(
        self, g: Tensor, x: Tensor, weight: Tensor, mask: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The diffs of the bottom, the weight and the bias; valid where `mask` is set."""
        kernel, stride, pad, dilation = self.geometry
        size = tuple(x.shape[2:])
        if len(kernel) not in _NATIVE_AXES:
            return self._general_gradients(g, x, weight, mask)
        covered = x if self._transposed or max(stride) == 1 else self.geometry.cover(x)
        arguments = (stride, pad, dilation, self._transposed, (0,) * len(kernel), self.group)
        bias_shape = [self.num_output] if self.bias_term else None
        if len(kernel) == 2 and is_eager_on_cpu(x):
            covered = _in_best_layout(covered, weight)
        dx, dw, db = aten.convolution_backward(g, covered, weight, bias_shape, *arguments, mask)
        if mask[0] and dx.shape != x.shape:
            dx = dx[(..., *map(slice, size))]
        return dx, dw, db

    # Torch has no kernel for 0, or for 4 and more, spatial axes. These follow Caffe's im2col.

    def _gather(self, image: Tensor, weight: Tensor) -> Tensor:
        columns = self.geometry.im2col(image)
        product = self._matrices(weight) @ self._grouped(columns)
        return product.reshape(image.shape[0], weight.shape[0], *columns.shape[2:])

    def _scatter(self, values: Tensor, weight: Tensor, size: Shape) -> Tensor:
        columns = self._matrices(weight).mT @ self._grouped(values)
        return self.geometry.col2im(columns.flatten(1, 2), size)

    def _general_gradients(
        self, g: Tensor, x: Tensor, weight: Tensor, mask: Sequence[bool]
    ) -> Sequence[Tensor]:
        dx = dw = db = g
        if mask[0]:
            dx = (
                self._gather(g, weight)
                if self._transposed
                else self._scatter(g, weight, x.shape[2:])
            )
        if mask[1]:
            image, values = (g, x) if self._transposed else (x, g)
            products = self._grouped(values) @ self._grouped(self.geometry.im2col(image)).mT
            dw = products.sum(0).view(weight.shape)
        if mask[2]:
            db = g.sum([0, *range(2, g.dim())])
        return dx, dw, db

    def _matrices(self, weight: Tensor) -> Tensor:
        return weight.reshape(self.group, weight.shape[0] // self.group, -1)

    def _grouped(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.group, x.shape[1] // self.group, count(x.shape[2:]))

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        sliding = (bottoms if self._transposed else tops)[0]
        across = (self.num_output if self._transposed else self.channels) // self.group
        return 2 * len(tops) * count(sliding) * across * count(self.geometry.kernel)

    def describe(self) -> dict[str, object]:
        settings = {"channels": self.channels, "num_output": self.num_output, **super().describe()}
        if set(self.geometry.dilation) <= {1}:
            del settings["dilation"]
        return settings | ({"group": self.group} if self.group > 1 else {})


@register_layer("Deconvolution")
class Deconvolution(Convolution):
    """The transpose of Convolution, with the same settings."""

    _transposed = True


@register_layer("Im2col")
class Im2col(_Sliding):
    """The patches that a convolution reads, stacked along the channel axis."""

    def reshape(self, x: Shape) -> list[Shape]:
        self._check_rank(x)
        channels = x[self._axis] * count(self.geometry.kernel)
        return [(*x[: self._axis], channels, *self.geometry.output_size(x[self._axis + 1 :]))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        columns = self.geometry.im2col(self._fold_batch(x))
        return self._unfold_batch(columns, ctx.shapes[0]).contiguous()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x = ctx.shapes[0]
        return self.geometry.col2im(self._fold_batch(g), x[self._axis + 1 :]).reshape(x)


def _in_best_layout(x: Tensor, weight: Tensor) -> Tensor:
    if weight.numel() > _MOST_WEIGHTS_PER_VALUE * x.numel():
        return x.contiguous()
    # `contiguous` would leave one channel as it is, and the top would not be channels_last.
    return x.to(memory_format=torch.channels_last)


def convolve_without_tf32(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    pad: Shape,
    dilation: Shape,
    transposed: bool,
    output_pad: Shape,
    groups: int,
) -> Tensor:
    """torch.convolution in full float32: cuDNN's default, TF32, costs about three digits."""
    cudnn = torch.backends.cudnn
    flags = (cudnn.benchmark, cudnn.deterministic, cudnn.enabled, False)
    return torch._convolution(
        x, weight, bias, stride, pad, dilation, transposed, output_pad, groups, *flags
    )
