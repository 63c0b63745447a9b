"""Pooling."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from ...core.shapes import Shape, require_axes, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message, enum_name
from ...kernels import pooling as kernels
from ...kernels.onednn import Kernel
from ..base import Layer, Placement, Tops
from ..context import Context
from ..forms import Form, pair
from ..plain.pooling import AvgPool, MaxPoolWithMask, PyramidPool, StochasticPool
from ..registry import stock_layer
from . import pooling_window as pool
from .convolution_geometry import refuse_nd_fields
from .pooling_window import Pair, Window


@stock_layer("Pooling")
class Pooling(Layer):
    """MAX (with the mask top), AVE and STOCHASTIC; global; `round_mode` and `ceil_mode`."""

    makes_new_top = passes_zeros = True
    constant_tops = (1,)

    def __init__(self, spec: Message) -> None:
        settings = spec.pooling_param
        self.pool = enum_name(settings, "pool")
        self.window = read_window(settings)
        if self.pool == "STOCHASTIC" and self.window and any(self.window.pad):
            raise DefinitionError("STOCHASTIC pooling takes no padding")
        self.top_count = (1, 2 if self.pool == "MAX" else 1)
        self.reads_tops = self._has_mask = len(spec.top) == 2
        self.reads_inputs = self.pool == "STOCHASTIC"
        self.newer_than_1_0 = self.window is not None and not self.window.round_up
        self.trusts_finite = self.pool == "MAX"
        self.mixed_precision = (
            "full" if self._has_mask else "any"
        )  # a narrow type would round positions

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        if x[2] == 0 or x[3] == 0:
            raise ShapeError(f"there is nothing to pool in shape {show(x)}")
        size = self.window.output_size(x[2:]) if self.window else (1, 1)
        return [(*x[:2], *size)] * (1 + self._has_mask)

    def caution(self, x: Shape) -> str | None:
        if self.window is None:
            return None
        size, (_, stride, pad, _) = self.window.output_size(x[2:]), self.window
        if all((size[i] - 1) * stride[i] < x[2 + i] + pad[i] for i in (0, 1)):
            return None
        value = {"MAX": "-FLT_MAX", "AVE": "NaN or 0", "STOCHASTIC": "0"}[self.pool]
        return f"at shape {show(x)} its last window is empty and gives {value}, as in Caffe"

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        if not self._has_mask:
            y, index = pool_forward(ctx, self.pool, x, self.window)
            ctx.save(*index)
            return y
        y, mask = pool.max_with_index(x, self.window, ctx.finite)
        return y, mask.to(y.dtype)

    def backward(self, ctx: Context, g: Tensor, *mask_diff: Tensor) -> Tensor:
        if self._has_mask:
            return pool.route_back(g, ctx.tops[1].long(), ctx.shapes[0])
        return pool_backward(ctx, self.pool, g, self.window)

    def placements(self) -> list[Placement] | None:
        if self.window is None:
            return None
        return [Placement.of_window(*axis) for axis in zip(*self.window[:3], strict=True)]

    def kernel(self, ctx: Context, x: Tensor) -> Kernel | None:
        window = self.window
        if self.pool != "MAX" or self._has_mask or not (window and window.is_native()):
            return None
        maxima = kernels.maxima(window, x, ctx.any_zero)
        if ctx.finite:
            return maxima
        if x.numel() < kernels.FEW_VALUES and not ctx.needs[0]:
            return kernels.cleaned_maxima(window, pool.lowest(x))
        save = Context.save if ctx.needs[0] else None
        exact = self.forward
        if x.is_cpu:
            return kernels.hopeful_maxima(window, maxima, pool.lowest(x), exact, save)
        return kernels.cleaned_maxima_and_indices(window, pool.lowest(x), save) if save else None

    def top_bound(self, largest: float) -> float:
        is_tame = self.pool != "STOCHASTIC" and (self.window is None or self.window.is_native())
        return largest if is_tame and not self._has_mask else math.inf

    def describe(self) -> dict[str, object]:
        if self.window is None:
            return {"pool": self.pool, "global_pooling": True}
        kernel, stride, pad, round_up = self.window
        rounding = {} if round_up else {"round_mode": "FLOOR"}
        return {"pool": self.pool, "kernel": kernel, "stride": stride, "pad": pad, **rounding}

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        window = self.window
        if window is None:
            return self._global_form()
        plain = window.kernel, window.stride, window.margins()
        if self.pool == "STOCHASTIC" or self._has_mask:
            return MaxPoolWithMask(*plain) if self._has_mask else StochasticPool(*plain)
        kernel, stride, pad = map(pair, window[:3])
        if window.is_torchs():
            kind = nn.MaxPool2d if self.pool == "MAX" else nn.AvgPool2d
            return kind(kernel, stride, pad, ceil_mode=window.overhangs())
        if self.pool == "AVE":
            return AvgPool(*plain)
        return [nn.ConstantPad2d(window.margins(), -pool.FLT_MAX), nn.MaxPool2d(kernel, stride)]

    def _global_form(self) -> Form:
        if self.pool == "STOCHASTIC":
            return PyramidPool(1, self.pool)
        if self._has_mask:
            both = nn.AdaptiveMaxPool2d(1, return_indices=True)
            return [both, lambda found: (found[0], found[1].to(found[0].dtype))]
        return nn.AdaptiveMaxPool2d(1) if self.pool == "MAX" else nn.AdaptiveAvgPool2d(1)


def pool_forward(
    ctx: Context, method: str, x: Tensor, window: Window | None
) -> tuple[Tensor, list[Tensor]]:
    """The top, and the indices to save if backward needs any."""
    if method == "AVE":
        return pool.average(x, window), []
    if method == "MAX" and not ctx.needs[0]:
        return pool.max_values(x if ctx.finite else pool.without_nan(x), window), []
    if method == "MAX":
        y, index = pool.max_with_index(x, window)
    elif ctx.training:
        y, index = pool.sample(x, window or _whole_plane(x))
    else:
        return pool.expectation(x, window or _whole_plane(x)), []
    return y, [index]


def pool_backward(
    ctx: Context, method: str, g: Tensor, window: Window | None, level: int = 0
) -> Tensor:
    if method == "AVE":
        return pool.average_backward(g, window, ctx.shapes[0])
    if method == "MAX":
        return pool.max_backward(g, ctx.saved[level], window, ctx.shapes[0])
    if ctx.training:
        return pool.route_back(g, ctx.saved[level], ctx.shapes[0])
    return pool.expectation_backward(g, ctx.inputs[0], window or _whole_plane(ctx.inputs[0]))


def _whole_plane(x: Tensor) -> Window:
    return Window((x.shape[2], x.shape[3]), (1, 1), (0, 0))


def read_window(settings: Message) -> Window | None:
    refuse_nd_fields(settings, "NdPooling")
    kernel = _read_pair(settings, "kernel", "kernel_size")
    stride = _read_pair(settings, "stride", "stride")
    pad = _read_pair(settings, "pad", "pad")
    if settings.global_pooling:
        has_kernel = settings.HasField("kernel_size") or settings.HasField("kernel_h")
        if has_kernel or stride != (1, 1) or any(pad):
            raise DefinitionError("global_pooling takes no kernel, stride or pad")
        return None
    if 0 in kernel or 0 in stride:
        raise DefinitionError("pooling needs a kernel_size and a stride above 0")
    if pad[0] >= kernel[0] or pad[1] >= kernel[1]:
        raise DefinitionError(f"pad {show(pad)} must be smaller than the kernel {show(kernel)}")
    return Window(kernel, stride, pad, _rounds_up(settings))


def _rounds_up(settings: Message) -> bool:
    round_up = enum_name(settings, "round_mode") == "CEIL"
    if not settings.HasField("ceil_mode"):  # round_mode's name in forks from before it
        return round_up
    if settings.HasField("round_mode") and round_up != settings.ceil_mode:
        raise DefinitionError("round_mode and ceil_mode disagree; give one of them")
    return bool(settings.ceil_mode)


def _read_pair(settings: Message, stem: str, square: str) -> Pair:
    given = [settings.HasField(name) for name in (square, f"{stem}_h", f"{stem}_w")]
    if not any(given[1:]):
        return getattr(settings, square), getattr(settings, square)
    if given != [False, True, True]:
        raise DefinitionError(f"give either {square}, or both {stem}_h and {stem}_w")
    return getattr(settings, f"{stem}_h"), getattr(settings, f"{stem}_w")
