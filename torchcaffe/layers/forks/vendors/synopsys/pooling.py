"""Pooling with `pad_l`, `pad_r`, `pad_t`, `pad_b` or `pad_type`, and `AVE_EXC_PAD`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .....core.shapes import Shape, require_axes, show
from .....errors import DefinitionError, ShapeError
from .....formats.schema import Message, enum_name, to_text
from ....base import Layer, Placement, Tops
from ....context import Context
from ....forms import Form, Part, pair
from ....helpers import aten
from ....plain.pooling import MaxPoolWithMask
from ....plain.vendors import InnerAvgPool, SamePad, inner_shares, same_margins
from ....registry import fork_layer
from ....stock import pooling_window as pool
from ....stock.pooling import Pooling, read_window
from ....stock.pooling_window import Window
from .sides import Margins, has_sides, take_margins, undone

_INNER = "AVE_EXC_PAD"
_NONE = (0, 0, 0, 0)


class _Settings(NamedTuple):
    pool: str
    window: Window | None  # without padding
    margins: Margins | None

    @classmethod
    def of(cls, spec: Message) -> "_Settings":
        settings = to_text(spec).pooling_param
        method = _INNER if _leaves_padding_out(settings) else enum_name(settings, "pool")
        settings.pool = "MAX"
        if settings.HasField("round_mode"):  # which the fork prefers
            settings.ClearField("ceil_mode")
        margins = take_margins(settings) if has_sides(settings) else _NONE
        window = read_window(settings)
        if window and any(window.pad):
            margins, window = _even(window.pad), window._replace(pad=(0, 0))
        if margins != _NONE and (window is None or method == "STOCHASTIC"):
            raise DefinitionError("global and STOCHASTIC pooling take no padding")
        if window and margins and any(map(int.__ge__, margins, _even(window.kernel))):
            raise DefinitionError(f"pad_l/r/t/b must be smaller than the kernel {show(window[0])}")
        return cls(method, window, margins)

    def reach(self) -> Margins | None:
        """The margins within which whole windows give the fork's size."""
        if not (self.window and self.margins and self.window.round_up):
            return self.margins
        (left, right, top, bottom), (kernel, stride, *_) = self.margins, self.window
        ends = [end + stride[i] - 1 for i, end in enumerate((bottom, right))]
        if any(self.margins):  # then a last window that starts past the input is dropped
            ends = [min(end, kernel[i] - 1) for i, end in enumerate(ends)]
        return left, ends[1], top, ends[0]

    def in_caffe(self) -> Window | None:
        """The window of BVLC's layer that gives the same, if there is one."""
        if self.window is None or self.margins is None:
            return None
        pad = self.margins[2], self.margins[0]
        if (self.pool == "AVE" and self.margins != _even(pad)) or (
            self.pool == _INNER and any(pad)
        ):
            return None
        windows = (self.window._replace(pad=pad, round_up=up) for up in (True, False))
        return next((window for window in windows if window.margins() == self.reach()), None)


def _even(sizes: Sequence[int]) -> Margins:
    return sizes[1], sizes[1], sizes[0], sizes[0]


def _leaves_padding_out(settings: Message) -> bool:
    return enum_name(settings, "pool") in (_INNER, "AVE_TF")


def is_synopsys(spec: Message) -> bool:
    """Whether a layer's `pooling_param` has one of the fork's settings."""
    return has_sides(spec.pooling_param) or _leaves_padding_out(spec.pooling_param)


def _is_caffes(spec: Message) -> bool:
    try:
        settings = is_synopsys(spec) and _Settings.of(spec)
    except DefinitionError:  # which is raised again, with its place, when the layer is made
        return False
    return bool(settings and (settings.window is None or settings.in_caffe()))


@fork_layer("Pooling", _is_caffes)
class RespelledPooling(Pooling):
    """Synopsys' settings, where they come to one of Caffe's own poolings."""

    def __init__(self, spec: Message) -> None:
        theirs, spec = _Settings.of(spec), to_text(spec)
        spec.ClearField("pooling_param")
        ours = spec.pooling_param
        ours.pool = "AVE" if theirs.pool == _INNER else theirs.pool
        if window := theirs.in_caffe():
            (ours.kernel_h, ours.kernel_w), (ours.stride_h, ours.stride_w) = window[:2]
            (ours.pad_h, ours.pad_w), ours.ceil_mode = window[2:]
        else:
            ours.global_pooling = True
        super().__init__(spec)


@fork_layer("Pooling", is_synopsys)
class UnevenPooling(Layer):
    """Synopsys': each side has its own padding, which `AVE_EXC_PAD` leaves out of a mean."""

    makes_new_top = True
    constant_tops = (1,)

    def __init__(self, spec: Message) -> None:
        settings = _Settings.of(spec)
        assert settings.window is not None
        self.pool, self.margins, self._reach = settings.pool, settings.margins, settings.reach()
        self._window = settings.window._replace(round_up=False)
        self._kernel, self._stride = list(self._window.kernel), list(self._window.stride)
        self.top_count = (1, 2 if self.pool == "MAX" else 1)
        self.reads_tops = self._has_mask = len(spec.top) == 2
        self.trusts_finite = self.pool == "MAX"
        self.mixed_precision = "full" if self._has_mask else "any"

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        if x[2] == 0 or x[3] == 0:
            raise ShapeError(f"there is nothing to pool in shape {show(x)}")
        size = self._window.output_size(self._padded_shape(x)[2:])
        return [(*x[:2], *size)] * (1 + self._has_mask)

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        margins = self._margins(x.shape)
        if pad := self._torchs_pad():
            return F.avg_pool2d(x, self._kernel, self._stride, pad, count_include_pad=False)
        if self.pool != "MAX":
            means = F.avg_pool2d(F.pad(x, margins), self._kernel, self._stride)
            return means / self._shares(x, x.shape)
        padded = F.pad(x if ctx.finite else pool.without_nan(x), margins, value=pool.lowest(x))
        if not (self._has_mask or ctx.needs[0]):
            return pool.max_values(padded, self._window)
        y, index = pool.max_with_index(padded, self._window, finite=True)
        row, column = index // padded.shape[3] - margins[2], index % padded.shape[3] - margins[0]
        mask = (row * x.shape[3] + column).masked_fill(index < 0, -1)
        ctx.save(mask)
        return (y, mask.to(y.dtype)) if self._has_mask else y

    def backward(self, ctx: Context, g: Tensor, *mask_diff: Tensor) -> Tensor:
        x = ctx.shapes[0]
        if self.pool == "MAX":
            return pool.route_back(g, ctx.tops[1].long() if self._has_mask else ctx.saved[0], x)
        padded, g = g.new_empty(self._padded_shape(x)), g / self._shares(g, x)
        diff = aten.avg_pool2d_backward(g, padded, *self._window[:3], False, True, None)
        return F.pad(diff, undone(self._margins(x)))

    def placements(self) -> list[Placement] | None:
        if self.margins is None:
            return None
        axes = zip(self._kernel, self._stride, (self.margins[2], self.margins[0]), strict=True)
        return [Placement.of_window(*axis) for axis in axes]

    def top_bound(self, largest: float) -> float:
        return super().top_bound(largest) if self._has_mask else largest

    def describe(self) -> dict[str, object]:
        kernel, stride, *_ = self._window
        return {
            "pool": self.pool,
            "kernel": kernel,
            "stride": stride,
            "pad": self.margins or "SAME",
        }

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        kernel, stride, *_ = self._window
        if pad := self._torchs_pad():
            return nn.AvgPool2d(pair(kernel), pair(stride), pair(pad), count_include_pad=False)
        if self._has_mask:
            return MaxPoolWithMask(kernel, stride, _four(self._reach)) if self._reach else None
        if self.pool == "MAX":
            return [self._pad(self._reach, -pool.FLT_MAX), nn.MaxPool2d(pair(kernel), pair(stride))]
        if self.pool == _INNER:
            return InnerAvgPool(kernel, stride, list(self._reach) if self._reach else None)
        if self._reach == self.margins:
            return [self._pad(self.margins, 0.0), nn.AvgPool2d(pair(kernel), pair(stride))]
        overhang = self._uncounted(bottoms[0])
        return [self._pad(self.margins, 0.0), InnerAvgPool(kernel, stride, overhang)]

    def _pad(self, margins: Margins | None, value: float) -> Part:
        if margins is None:
            return SamePad(self._window.kernel, self._window.stride, value=value)
        return nn.ConstantPad2d(_four(margins), value)

    def _torchs_pad(self) -> tuple[int, int] | None:
        """The padding of torch's own mean without it, where that is the same at every size."""
        if self.pool != _INNER or self._reach is None:
            return None
        pad = self._reach[2], self._reach[0]
        is_narrow = all(2 * pad[i] <= self._kernel[i] for i in (0, 1))
        return pad if is_narrow and self._reach == _even(pad) else None

    def _margins(self, x: Sequence[int]) -> list[int]:
        if self._reach is None:
            return same_margins(list(x[2:]), self._kernel, self._stride, [1, 1])
        return list(self._reach)

    def _padded_shape(self, x: Shape) -> Shape:
        left, right, top, bottom = self._margins(x)
        return (*x[:2], top + x[2] + bottom, left + x[3] + right)

    def _uncounted(self, x: Sequence[int]) -> list[int]:
        """The part of the margins that a mean's divisor leaves out."""
        margins = self._margins(x)
        counted = _NONE if self.pool == _INNER else self.margins or margins
        return [whole - part for whole, part in zip(margins, counted, strict=True)]

    def _shares(self, like: Tensor, x: Shape) -> Tensor:
        rest, (*_, height, width) = self._uncounted(x), self._padded_shape(x)
        size = [height - rest[2] - rest[3], width - rest[0] - rest[1]]
        return inner_shares(like, size, self._kernel, self._stride, rest)


def _four(margins: Margins) -> tuple[int, int, int, int]:
    left, right, top, bottom = margins
    return left, right, top, bottom
