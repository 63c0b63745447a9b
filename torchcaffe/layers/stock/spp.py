"""Spatial pyramid pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.shapes import Shape, count, require_axes, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message, enum_name
from ..base import Layer
from ..context import Context
from ..forms import Form
from ..plain.pooling import PyramidPool
from ..registry import stock_layer
from .pooling import pool_backward, pool_forward
from .pooling_window import Window


@stock_layer("SPP")
class SPP(Layer):
    """Ordinary (not adaptive) pooling into 1, 2x2, 4x4, ... bins, flattened and joined."""

    def __init__(self, spec: Message) -> None:
        self.pool = enum_name(spec.spp_param, "pool")
        self.pyramid_height = spec.spp_param.pyramid_height
        if not 1 <= self.pyramid_height <= 31:
            raise DefinitionError("pyramid_height must be from 1 to 31")
        self.reads_inputs = self.pool == "STOCHASTIC"

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        for kernel, _, pad, _ in self._windows(x):
            if pad[0] >= kernel[0] or pad[1] >= kernel[1]:
                raise ShapeError(f"shape {show(x)} does not divide into this pyramid's bins")
            if self.pool == "STOCHASTIC" and any(pad):
                raise ShapeError(f"shape {show(x)} needs padding, which STOCHASTIC does not take")
        if self.pyramid_height == 1:
            return [(*x[:2], 1, 1)]
        return [(x[0], x[1] * sum(count(w.output_size(x[2:])) for w in self._windows(x)))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        levels = [pool_forward(ctx, self.pool, x, w) for w in self._windows(ctx.shapes[0])]
        ctx.save(*[index for _, indices in levels for index in indices])
        if self.pyramid_height == 1:
            return levels[0][0]
        return torch.cat([y.flatten(1) for y, _ in levels], 1)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, start = ctx.shapes[0], 0
        diff = g.new_zeros(x)
        for level, window in enumerate(self._windows(x)):
            shape = (*x[:2], *window.output_size(x[2:]))
            part = g.narrow(1, start, count(shape[1:])).reshape(shape)
            diff = diff + pool_backward(ctx, self.pool, part, window, level)
            start += count(shape[1:])
        return diff

    def _windows(self, x: Shape) -> list[Window]:
        windows = []
        for level in range(self.pyramid_height):
            bins = 2**level
            kernel = (x[2] + bins - 1) // bins, (x[3] + bins - 1) // bins
            pad = (kernel[0] * bins - x[2] + 1) // 2, (kernel[1] * bins - x[3] + 1) // 2
            windows.append(Window(kernel, kernel, pad))
        return windows

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return PyramidPool(self.pyramid_height, self.pool)
