"""CRF-as-RNN's MultiStageMeanfield."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape, require_axes, require_same, show
from ....errors import DefinitionError, ShapeError, warn
from ....formats.schema import Message
from ...base import Diffs, Layer, Param
from ...context import Context
from ...registry import fork_layer
from .class_weights import read_numbers
from .lattice import Lattice

_LATTICE = len(Lattice._fields)
_Kernel = tuple[Lattice, Tensor]  # and the factor that makes each cell's weights add up to 1


@dataclass(frozen=True)
class _Diagonal(Filler):
    """From a file in the working directory, which is read only where no weights are given."""

    file: str = ""

    def check(self, shape: Shape) -> None:
        return None

    def fill(self, tensor: Tensor) -> Tensor:
        size = tensor.shape[-1]
        values = [self.value] * size
        if self.file and Path(self.file).is_file():
            values = read_numbers(self.file)[:size]
        elif self.file:
            warn(
                f"MultiStageMeanfield: the working directory has no {self.file}, so that kernel "
                f"starts with the prototxt's weight of {self.value:g} for every class"
            )
        if len(values) < size:
            raise DefinitionError(f"{self.file} needs a number for each of {size} classes")
        return tensor.copy_(torch.tensor(values, dtype=tensor.dtype, device=tensor.device).diag())


@fork_layer("MultiStageMeanfield", block="multi_stage_meanfield_param")
class MultiStageMeanfield(Layer):
    """CRF-as-RNN's: mean-field steps of a dense CRF, from unary scores, a start and the picture."""

    bottom_count = (3, 3)
    reads_inputs = makes_new_top = True
    unforced_bottoms = (2,)
    overwrites_param_diffs = unrolls_axis_0 = True

    def __init__(self, spec: Message) -> None:
        settings = spec.multi_stage_meanfield_param
        self.num_iterations: int = settings.num_iterations
        self.theta_alpha: float = settings.theta_alpha
        self.theta_beta: float = settings.theta_beta
        self.theta_gamma: float = settings.theta_gamma
        self._fillers = {
            "spatial": _Diagonal("diagonal", settings.spatial_filter_weight, file="spatial.par"),
            "bilateral": _Diagonal(
                "diagonal", settings.bilateral_filter_weight, file="bilateral.par"
            ),
            "compatibility": _Diagonal("diagonal", -1.0),
        }
        if self.num_iterations < 2:
            raise DefinitionError("num_iterations must be above 1")
        if not (self.theta_alpha and self.theta_beta and self.theta_gamma):
            raise DefinitionError("theta_alpha, theta_beta and theta_gamma must not be 0")

    def setup(self, unary: Shape, start: Shape, picture: Shape) -> list[Param]:
        require_axes(unary, 4)
        self.channels = unary[1]
        shape = (1, 1, self.channels, self.channels)
        return [Param(name, shape, filler) for name, filler in self._fillers.items()]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        scores = (1, (stored.get(0) or (1,))[-1], 1, 1)
        return [scores, scores, (1, 3, 1, 1)]

    def reshape(self, unary: Shape, start: Shape, picture: Shape) -> list[Shape]:
        require_axes(unary, 4)
        require_axes(picture, 4)
        require_same([unary, start])
        if unary[1] != self.channels:
            raise ShapeError(
                f"the scores have shape {show(unary)}, but the weights are for {self.channels} "
                "classes"
            )
        if picture[1] < 3 or (picture[0], *picture[2:]) != (unary[0], *unary[2:]):
            raise ShapeError(
                f"scores of shape {show(unary)} need a colour picture of their size, not "
                f"{show(picture)}"
            )
        return [unary]

    def forward(
        self, ctx: Context, unary: Tensor, start: Tensor, picture: Tensor, *params: Tensor
    ) -> Tensor:
        *weights, compatibility = (param[0, 0] for param in params)
        mixes = [(compatibility @ weight).T for weight in weights]
        rows, columns = (torch.arange(n, device=unary.device).float() for n in unary.shape[2:])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1)
        spatial = _kernel(cells / self.theta_gamma, unary)
        tops, saved = [], []
        for base, scores, colours in zip(_by_cell(unary), _by_cell(start), picture, strict=True):
            colours = colours[:3].detach().flatten(1).float() / self.theta_beta
            kernels = [spatial, _kernel(torch.cat([cells / self.theta_alpha, colours]), unary)]
            saved += [tensor for lattice, norm in kernels for tensor in (*lattice, norm)]
            for _ in range(self.num_iterations):
                p, scores = scores.softmax(1), base
                messages = [lattice.filtered(p) * norm for lattice, norm in kernels]
                for message, mix in zip(messages, mixes, strict=True):
                    scores = torch.addmm(scores, message, mix, alpha=-1)
                if any(ctx.needs):
                    saved += [p, *messages]
            tops.append(scores.T)
        ctx.save(*saved)
        return torch.stack(tops).view(unary.shape)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        *weights, compatibility = (param[0, 0] for param in ctx.inputs[3:])
        mixes = [compatibility @ weight for weight in weights]
        mix_diffs = [torch.zeros_like(mix) for mix in mixes]
        unary_diffs, start_diffs, each = [], [], len(ctx.saved) // g.shape[0]
        for image, diff in enumerate(_by_cell(g)):
            kernels, steps = _unpacked(ctx.saved[image * each : (image + 1) * each])
            total = torch.zeros_like(diff)
            for p, *messages in reversed(steps):
                total, p_diff = total + diff, torch.zeros_like(p)
                for i, (lattice, norm) in enumerate(kernels):
                    if any(ctx.needs[3:]):
                        mix_diffs[i] = mix_diffs[i] - diff.T @ messages[i]
                    p_diff = p_diff - lattice.filtered(diff @ mixes[i] * norm, transposed=True)
                diff = p * (p_diff - (p_diff * p).sum(1, keepdim=True))
            unary_diffs.append(total.T)
            start_diffs.append(diff.T)
        compatibility_diff = mix_diffs[0] @ weights[0].T + mix_diffs[1] @ weights[1].T
        param_diffs = [*(compatibility.T @ diff for diff in mix_diffs), compatibility_diff]
        diffs = [torch.stack(parts).view(g.shape) for parts in (unary_diffs, start_diffs)]
        found = [*diffs, None, *(diff[None, None] for diff in param_diffs)]
        return [diff if need else None for diff, need in zip(found, ctx.needs, strict=True)]


def _by_cell(x: Tensor) -> Tensor:
    return x.flatten(2).mT.contiguous()


def _kernel(features: Tensor, like: Tensor) -> _Kernel:
    lattice = Lattice.of(features, like.dtype)
    return lattice, 1 / (lattice.filtered(like.new_ones(features.shape[1], 1)) + 1e-20)


def _unpacked(saved: Sequence[Tensor]) -> tuple[list[_Kernel], list[Sequence[Tensor]]]:
    """One image's two kernels; and each step's probabilities and two messages."""
    size = _LATTICE + 1
    kernels = [(Lattice(*saved[at : at + _LATTICE]), saved[at + _LATTICE]) for at in (0, size)]
    return kernels, [saved[at : at + 3] for at in range(2 * size, len(saved), 3)]
