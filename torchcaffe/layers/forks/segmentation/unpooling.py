"""SegNet's Upsample and DeconvNet's Unpooling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, require_same
from ....errors import DefinitionError, UsageError
from ....formats.schema import Message, enum_name, given
from ....kernels.modes import is_eager_on_cpu
from ....kernels.onednn import Kernel
from ...base import Diffs, Layer
from ...context import Context
from ...forms import Form
from ...plain import segmentation as plain
from ...registry import fork_layer
from ...stock.labels import Indices, read_indices


@fork_layer("Upsample", lambda spec: len(spec.bottom) > 1, block="upsample_param")
class Unpool(Layer):
    """SegNet's, with two bottoms: puts each value back where a MAX Pooling's mask says."""

    bottom_count = (2, 2)
    _size_fields = "upsample_h and upsample_w"

    def __init__(self, spec: Message) -> None:
        settings = spec.upsample_param
        self.size: Shape | None = None
        if len(given(settings, "upsample_h", "upsample_w")) == 2:
            self.size = (settings.upsample_h, settings.upsample_w)
        else:
            self.scale = _read_scale(settings)
            self.pad_out = (int(settings.pad_out_h), int(settings.pad_out_w))
            if any(pad and scale != 2 for pad, scale in zip(self.pad_out, self.scale, strict=True)):
                raise DefinitionError("pad_out needs a scale of 2; give upsample_h and upsample_w")
        if min(self.size or self.scale) < 1:
            raise DefinitionError("its size and its scale must be above 0")

    def reshape(self, x: Shape, mask: Shape) -> list[Shape]:
        require_axes(x, 4)
        require_same([x, mask])
        return [(*x[:2], *self._output_size(x))]

    def forward(self, ctx: Context, x: Tensor, mask: Tensor) -> Tensor:
        return self._scatter(ctx, x, mask, self._output_size(x.shape))

    def _scatter(self, ctx: Context, x: Tensor, mask: Tensor, size: Shape) -> Tensor:
        targets = self._read_mask(mask, size)
        ctx.save(targets.safe)
        return targets.flag(_scattered(x, targets.safe, size))

    def kernel(self, ctx: Context, x: Tensor, mask: Tensor) -> Kernel | None:
        return self._in_order if is_eager_on_cpu(x) else None

    def _in_order(self, ctx: Context, x: Tensor, mask: Tensor) -> Tensor:
        """The CPU scatters each map's values one after another."""
        size = self._output_size(x.shape)
        targets = self._read_mask(mask, size).safe
        ctx.save(targets)
        y = x.new_zeros(*x.shape[:2], count(size)).scatter_(2, targets, x.flatten(2))
        return y.view(*x.shape[:2], *size)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return g.flatten(2).gather(2, ctx.saved[0]).view(ctx.shapes[0]), None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if self.size:
            return plain.Unpool((self.size[0], self.size[1]))
        return plain.Unpool(scale=(self.scale[0], self.scale[1]), less=self.pad_out)

    def _output_size(self, x: Shape) -> Shape:
        return self.size or tuple(x[2 + i] * self.scale[i] - self.pad_out[i] for i in (0, 1))

    def _read_mask(self, mask: Tensor, size: Shape) -> Indices:
        try:
            return read_indices(mask.flatten(2), count(size), noun="mask index")
        except UsageError as error:
            raise UsageError(
                f"{error}; set {self._size_fields} to the size of what was pooled"
            ) from None


def _has_mask(spec: Message) -> bool:
    return len(spec.bottom) > 1 and enum_name(spec.unpooling_param, "unpool") == "MAX"


@fork_layer("Unpooling", _has_mask, block="unpooling_param")
class MaskUnpooling(Unpool):
    """DeconvNet's MAX with two bottoms: puts each value back where a Pooling's mask says."""

    _size_fields = "unpool_h and unpool_w"

    def __init__(self, spec: Message) -> None:
        self.size = _read_window(spec.unpooling_param)[2]


@fork_layer("Unpooling", block="unpooling_param")
class Unpooling(Layer):
    """DeconvNet's: a value goes to its window's first cell (MAX) or all of them (AVE, TILE)."""

    bottom_count = (1, 2)

    def __init__(self, spec: Message) -> None:
        self.unpool = enum_name(spec.unpooling_param, "unpool")
        self.window, self.stride, self.size = _read_window(spec.unpooling_param)

    def reshape(self, x: Shape, *unread: Shape) -> list[Shape]:
        require_axes(x, 4)
        return [(*x[:2], *self.size)]

    def forward(self, ctx: Context, x: Tensor, *unread: Tensor) -> Tensor:
        if self.unpool == "MAX":
            return _scattered(x, self._first_cells(x.shape, x.device), self.size)
        x = x / self._areas(x.shape, x.device) if self.unpool == "AVE" else x
        planes = x.reshape(-1, 1, *x.shape[2:])
        y = F.conv_transpose2d(planes, x.new_ones(1, 1, *self.window), stride=self.stride)
        return _resized(y, self.size).reshape(*x.shape[:2], *self.size)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x = ctx.shapes[0]
        if self.unpool == "MAX":
            diff = g.flatten(2).gather(2, self._first_cells(x, g.device)).view(x)
        else:
            reach = [(x[2 + i] - 1) * self.stride[i] + self.window[i] for i in (0, 1)]
            diff = F.avg_pool2d(_resized(g, reach), self.window, self.stride, divisor_override=1)
            diff = diff / self._areas(x, g.device) if self.unpool == "AVE" else diff
        return [diff, None][: len(ctx.needs)]

    def _starts(self, x: Shape, device: torch.device) -> list[Tensor]:
        return [torch.arange(x[2 + i], device=device) * self.stride[i] for i in (0, 1)]

    def _first_cells(self, x: Shape, device: torch.device) -> Tensor:
        starts = zip(self._starts(x, device), self.size, strict=True)
        rows, columns = (start.clamp(max=side - 1) for start, side in starts)
        return (rows[:, None] * self.size[1] + columns).flatten().expand(*x[:2], -1)

    def _areas(self, x: Shape, device: torch.device) -> Tensor:
        """Of the windows' parts that lie within the top."""
        axes = zip(self._starts(x, device), self.size, self.window, strict=True)
        rows, columns = ((side - start).clamp(1, window) for start, side, window in axes)
        return rows[:, None] * columns


def _scattered(x: Tensor, targets: Tensor, size: Shape) -> Tensor:
    """Where positions repeat the last value wins, which a plain scatter does not promise."""
    values = x.flatten(2)
    order = torch.arange(values.shape[2], device=x.device).expand_as(values)
    unwritten = order.new_full((*x.shape[:2], count(size)), -1)
    sources = unwritten.scatter_reduce(2, targets, order, "amax")
    y = values.gather(2, sources.clamp(min=0)).masked_fill(sources < 0, 0)
    return y.view(*x.shape[:2], *size)


def _resized(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.pad(x, (0, size[1] - x.shape[3], 0, size[0] - x.shape[2]))


def _read_scale(settings: Message) -> Shape:
    fields = given(settings, "scale", "scale_h", "scale_w")
    if fields == ["scale_h", "scale_w"]:
        return settings.scale_h, settings.scale_w
    if fields not in ([], ["scale"]):
        raise DefinitionError("give either scale, or both scale_h and scale_w")
    return (settings.scale if fields else 2,) * 2


def _read_window(settings: Message) -> tuple[Shape, Shape, Shape]:
    """The window, the stride and the top's size."""
    if settings.pad or settings.pad_h or settings.pad_w:
        raise DefinitionError("its pad must be 0")
    window, stride, size = (
        _read_pair(settings, field, field.removesuffix("_size"))
        for field in ("kernel_size", "stride", "unpool_size")
    )
    return window, stride, size


def _read_pair(settings: Message, field: str, stem: str) -> Shape:
    sides = given(settings, f"{stem}_h", f"{stem}_w")
    values = tuple(getattr(settings, name) for name in sides or (field, field))
    if len(values) != 2 or 0 in values or (sides and settings.HasField(field)):
        raise DefinitionError(f"give either {field}, or both {stem}_h and {stem}_w, above 0")
    return values
