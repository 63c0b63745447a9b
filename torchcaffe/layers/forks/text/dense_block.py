"""Tongcheng Li's DenseBlock, as caffe_ocr has it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.fillers import Filler
from ....core.shapes import Shape, count, require_axes, show, with_size
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ....kernels.onednn import Kernel
from ...base import Diffs, Layer, Param
from ...context import Context
from ...forms import Form, holding
from ...helpers import at_least, aten
from ...plain import text as plain
from ...registry import fork_layer

_EPS = 1e-5
_AXES = (0, 2, 3)
_MOST_TRANSITIONS = 10_000
_BLOBS = ("weight", "scale", "bias", "running_mean", "running_var")


class _Stage(NamedTuple):
    """The positions of the blobs of one BatchNorm, ReLU and convolution."""

    weight: int
    scale: int
    bias: int
    mean: int
    variance: int


@fork_layer("DenseBlock", block="denseblock_param")
class DenseBlock(Layer):
    """caffe_ocr's. Each transition appends the channels of a BatchNorm, ReLU and convolution.

    Its kernels are stored mirrored. The last blob is 0 in weights from a GPU, where the statistics
    are means; from a CPU they are sums, and it has their weight.
    """

    allows_in_place = False
    reads_inputs = True

    def __init__(self, spec: Message) -> None:
        settings = spec.denseblock_param
        self.transitions: int = settings.numTransition
        self.growth_rate: int = settings.growthRate
        self.bottleneck: bool = settings.use_BC
        self.dropout: float = settings.dropout_amount if settings.use_dropout else 0.0
        self.momentum: float = settings.moving_average_fraction
        given = settings.Filter_Filler, settings.BN_Scaler_Filler, settings.BN_Bias_Filler
        self._fillers = (*map(Filler.from_message, given), Filler(), Filler(value=1))
        if not 0 < self.transitions <= _MOST_TRANSITIONS or self.growth_rate < 1:
            raise DefinitionError(
                f"numTransition must be 1 to {_MOST_TRANSITIONS}, and growthRate above 0"
            )
        if not 0 <= self.dropout < 1:
            raise DefinitionError("dropout_amount must be at least 0 and below 1")
        if spec.param:
            raise DefinitionError(
                "it sets its own lr_mult and decay_mult; remove its param entries"
            )

    def _stages(self, transition: int) -> list[_Stage]:
        """In the order in which they run. Blobs go by kind, with the bottlenecks' last."""
        size = self.transitions
        firsts = [5 * size, 0] if self.bottleneck else [0]
        weights = [first + transition for first in firsts]
        norms = [first + transition for first in firsts[::-1]]
        return [
            _Stage(weight, *(norm + kind * size for kind in range(1, 5)))
            for weight, norm in zip(weights, norms, strict=True)
        ]

    def _kernel_shapes(self, transition: int) -> list[Shape]:
        channels, growth = self.channels + transition * self.growth_rate, self.growth_rate
        if self.bottleneck:
            return [(4 * growth, channels, 1, 1), (growth, 4 * growth, 3, 3)]
        return [(growth, channels, 3, 3)]

    def setup(self, x: Shape) -> list[Param]:
        require_axes(x, 4)
        self.channels = x[1]
        params = {}
        for transition in range(self.transitions):
            for stage, kernel in zip(
                self._stages(transition), self._kernel_shapes(transition), strict=True
            ):
                prefix = "bottleneck_" if kernel[2] == 1 else ""
                for kind, position in enumerate(stage):
                    name = f"{prefix}{_BLOBS[kind]}_{transition}"
                    shape = (1, kernel[1], 1, 1) if kind else kernel
                    params[position] = Param(name, shape, self._fillers[kind], learned=kind < 3)
        return [*map(params.__getitem__, sorted(params)), Param("weight_sum", (1,), learned=False)]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, count(stored.get(self.transitions, ())), 1, 1)]

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        if x[1] != self.channels:
            raise ShapeError(f"it is for {self.channels} channels, but the bottom is {show(x)}")
        return [with_size(x, 1, self.channels + self.transitions * self.growth_rate)]

    def forward(self, ctx: Context, x: Tensor, *params: Tensor) -> Tensor:
        total = _total(params[-1])
        saved, statistics = [], {}
        for transition in range(self.transitions):
            y = x
            for stage in self._stages(transition):
                if ctx.training:
                    variance, mean = torch.var_mean(y, _AXES, correction=0, keepdim=True)
                    samples = y.shape[0] * y.shape[2] * y.shape[3]
                    statistics[stage.mean] = mean
                    statistics[stage.variance] = variance * samples / at_least(samples - 1, 1)
                else:
                    mean, variance = params[stage.mean] / total, params[stage.variance] / total
                inverse = (variance + _EPS).rsqrt()
                standard = (y - mean) * inverse
                active = params[stage.bias].addcmul(standard, params[stage.scale]).relu()
                weight = params[stage.weight]
                y = F.conv2d(active, weight.flip(2, 3), padding=weight.shape[2] // 2)
                saved += [standard, inverse, active] if any(ctx.needs) else []
            if ctx.training and self.dropout:
                y, kept = torch.native_dropout(y, self.dropout, True)
                saved.append(kept)
            x = torch.cat([x, y], 1)
        ctx.save(*saved)
        ctx.new_state = [statistics[position] for position in sorted(statistics)]
        return x

    def kernel(self, ctx: Context, x: Tensor, *params: Tensor) -> Kernel | None:
        is_inference = not (ctx.training or any(ctx.needs))
        return self._infer if is_inference and x.dtype == params[0].dtype else None

    def _infer(self, ctx: Context, x: Tensor, *params: Tensor) -> Tensor:
        total = _total(params[-1])
        x = x.contiguous(memory_format=torch.channels_last)
        for transition in range(self.transitions):
            y = x
            for stage in self._stages(transition):
                scale, bias, mean, variance = (params[at].flatten() for at in stage[1:])
                y = F.batch_norm(y, mean / total, variance / total, scale, bias, eps=_EPS).relu_()
                weight = params[stage.weight]
                y = F.conv2d(y, weight.flip(2, 3), padding=weight.shape[2] // 2)
            x = torch.cat([x, y], 1)
        return x

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        stages = [stage for index in range(self.transitions) for stage in self._stages(index)]
        total = _total(params[-1])
        for position, new in zip(sorted(at for s in stages for at in s[3:]), state, strict=True):
            # Through `data`, since a backward that is yet to run holds them, but reads none.
            params[position].data.lerp_((new * total).to(params[position].dtype), self.momentum)
        return ()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        params, saved = ctx.inputs[1:], list(ctx.saved)
        diffs: list[Tensor | None] = [None] * len(params)
        for transition in reversed(range(self.transitions)):
            g, diff = g[:, : -self.growth_rate], g[:, -self.growth_rate :]
            if ctx.training and self.dropout:
                diff = diff * saved.pop() / (1 - self.dropout)
            for stage in reversed(self._stages(transition)):
                active, inverse, standard = saved.pop(), saved.pop(), saved.pop()
                weight, learns = params[stage.weight].flip(2, 3), ctx.needs[1 + stage.weight]
                ones, padding = [1, 1], [weight.shape[2] // 2] * 2
                geometry = ones, padding, ones, False, [0, 0], 1
                diff, weight_diff, _ = aten.convolution_backward(
                    diff, active, weight, None, *geometry, [True, learns, False]
                )
                diffs[stage.weight] = weight_diff.flip(2, 3) if learns else None
                diff = aten.threshold_backward(diff, active, 0)
                diffs[stage.bias] = shift = diff.sum(_AXES, keepdim=True)
                diffs[stage.scale] = stretch = (diff * standard).sum(_AXES, keepdim=True)
                if ctx.training:
                    samples = g.shape[0] * g.shape[2] * g.shape[3]
                    diff = diff - shift.addcmul(standard, stretch) / samples
                diff = diff * (params[stage.scale] * inverse)
            g = g + diff
        return g, *diffs

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        kernels = sum(sum(map(count, self._kernel_shapes(i))) for i in range(self.transitions))
        return 2 * kernels * bottoms[0][0] * count(bottoms[0][2:])

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form:
        block = plain.DenseBlock(
            self.channels,
            self.transitions,
            self.growth_rate,
            self.bottleneck,
            self.dropout,
            self.momentum,
        )
        total = _total(params[-1])
        for stage, norm, convolution in self._modules(block):
            scale, bias, mean, variance = (params[at] for at in stage[1:])
            holding(norm, weight=scale, bias=bias)
            holding(norm, running_mean=mean / total, running_var=variance / total)
            holding(convolution, weight=params[stage.weight].flip(2, 3))
        return block

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        found: dict[int, Tensor] = {}
        for stage, norm, convolution in self._modules(module):
            statistics = map(norm.get_buffer, ("running_mean", "running_var"))
            weight = convolution.get_parameter("weight").flip(2, 3)
            found |= zip(stage, [weight, *norm.parameters(), *statistics], strict=True)
        return [*map(found.__getitem__, sorted(found)), found[0].new_zeros(1)]

    def _modules(self, block: nn.Module) -> list[tuple[_Stage, nn.Module, nn.Module]]:
        """Each stage, with its BatchNorm and its convolution in the stock form."""
        stages = [stage for index in range(self.transitions) for stage in self._stages(index)]
        norms = [module for module in block.modules() if isinstance(module, nn.BatchNorm2d)]
        convolutions = [module for module in block.modules() if isinstance(module, nn.Conv2d)]
        return list(zip(stages, norms, convolutions, strict=True))


def _total(weight_sum: Tensor) -> Tensor:
    return torch.where(weight_sum == 0, 1, weight_sum)
