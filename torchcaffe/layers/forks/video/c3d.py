"""C3D's layers. Its v1.0 has V1 syntax, and keeps their settings in Caffe's blocks."""

import copy
from collections.abc import Mapping
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, require_axes
from ....errors import DefinitionError, quoted
from ....formats.schema import Message, enum_name
from ...base import Param, Tops
from ...context import Context
from ...helpers import differ_only_in_ones
from ...registry import fork_layer
from ...stock.convolution import Convolution
from .windows import WindowPooling

_WINDOW = ("kernel_size", "kernel_depth", "stride", "temporal_stride", "pad")
_COPIED = ("num_output", "bias_term", "weight_filler", "bias_filler")


@fork_layer("Convolution3D", block="convolution3d_param")
class Convolution3D(Convolution):
    """C3D's, with `kernel_depth`, `temporal_stride` and `temporal_pad`."""

    bottom_count = (1, 1)
    overwrites_param_diffs = True

    def __init__(self, spec: Message) -> None:
        spec = copy.deepcopy(spec)
        is_old = not spec.HasField("convolution3d_param")
        settings = spec.convolution_param if is_old else spec.convolution3d_param
        _refuse_others(settings, *_WINDOW, *_COPIED, "temporal_pad", "group", "filter_group")
        size, stride, pad = (
            _one(settings, name, default)
            for name, default in (("kernel_size", 0), ("stride", 1), ("pad", 0))
        )
        if not (size and settings.kernel_depth and stride and settings.temporal_stride):
            raise DefinitionError("give kernel_size and kernel_depth, and strides above 0")
        # filter_group only splits the work.
        if not settings.filter_group or settings.num_output % settings.filter_group:
            raise DefinitionError("num_output must be a multiple of filter_group")
        self._asks_for_groups: bool = settings.group != 1
        stock = type(spec.convolution_param)(
            kernel_size=(settings.kernel_depth, size, size),
            stride=(settings.temporal_stride, stride, stride),
            pad=(settings.temporal_pad, pad, pad),
            **{name: getattr(settings, name) for name in _COPIED},
        )
        spec.convolution_param.CopyFrom(stock)
        super().__init__(spec)

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        require_axes(x, 5)
        return super().setup(x)

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        weight = stored.get(0, ())
        return [(1, self._channels_for((*[1] * (5 - len(weight)), *weight)), 1, 1, 1)]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        """v1.0's blobs arrive with four axes where the first two are 1."""
        return differ_only_in_ones(stored, wanted) if len(wanted) == 1 else (1, *stored) == wanted

    def saved_shape(self, shape: Shape) -> Shape:
        return (*[1] * (5 - len(shape)), *shape)

    def caution(self, *bottoms: Shape) -> str | None:
        return "as in its fork, it does not read 'group'" if self._asks_for_groups else None


@fork_layer("Deconvolution3D")
class Deconvolution3D(Convolution3D):
    """The transpose of Convolution3D, with the same settings."""

    _transposed = True


@fork_layer("Pooling3D", block="pooling3d_param")
class Pooling3D(WindowPooling):
    """C3D's, with `kernel_depth`: no padding in time, and all maxima that tie get the gradient."""

    def __init__(self, spec: Message) -> None:
        settings = spec.pooling3d_param if spec.HasField("pooling3d_param") else spec.pooling_param
        if not (settings.kernel_size and settings.kernel_depth):
            raise DefinitionError(
                "give kernel_size, with kernel_depth as in C3D or kernel_l as in P3D"
            )
        _refuse_others(settings, "pool", *_WINDOW)
        self._set_window(
            enum_name(settings, "pool"),
            (settings.kernel_depth, settings.kernel_size, settings.kernel_size),
            (settings.temporal_stride, settings.stride, settings.stride),
            (0, settings.pad, settings.pad),
        )
        if settings.pad and self.pool == "MAX":
            raise DefinitionError("as in C3D, only AVE takes a pad")
        self.reads_inputs = self.reads_tops = self.pool == "MAX"

    def _drops_empty_window(self, axis: int) -> bool:
        return False

    def forward(self, ctx: Context, x: Tensor) -> Tops:
        return self._maxima(x) if self.pool == "MAX" else super().forward(ctx, x)

    def backward(self, ctx: Context, g: Tensor, *mask_diff: Tensor) -> Tensor:
        if self.pool == "AVE":
            return super().backward(ctx, g)
        x, y = F.pad(ctx.inputs[0], self._margins(), value=torch.nan), ctx.tops[0]
        diff = g.new_zeros(x.shape)
        axes = zip(self.kernel_shape, self.stride, y.shape[2:], strict=True)
        taps = [[slice(tap, tap + (n - 1) * s + 1, s) for tap in range(k)] for k, s, n in axes]
        for tap in product(*taps):
            cells: tuple[slice, ...] = (slice(None), slice(None), *tap)
            diff[cells] += g * (x[cells] == y)
        return F.pad(diff, [-margin for margin in self._margins()])

    as_torch = WindowPooling.as_torch


def _one(settings: Message, name: str, default: int) -> int:
    """A field that is a single number in C3D, and repeated in Caffe's block."""
    value = getattr(settings, name)
    values = [value] if isinstance(value, int) else list(value) or [default]
    if len(values) > 1:
        raise DefinitionError(f"give one {name}, which is for the height and the width")
    return int(values[0])


def _refuse_others(settings: Message, *own: str) -> None:
    if others := [field.name for field, _ in settings.ListFields() if field.name not in own]:
        raise DefinitionError(f"C3D's layer does not have {quoted(others)}")
