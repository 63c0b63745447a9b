"""The margins of AM-Softmax, ArcFace and their kin, which lower each item's own class's cosine."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, optional
from ...base import Layer, Tops
from ...context import Context
from ...forms import Form
from ...plain.face import AdditiveMargin
from ...registry import fork_layer
from ...stock.labels import read_indices, require_label_count
from .counting import count_forward


class Margin(Layer):
    """Takes scores (N, classes) and a label for each row."""

    bottom_count = (2, 2)
    unforced_bottoms = constant_tops = (1,)
    skips_negative_labels = False

    def reshape(self, scores: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        if len(scores) < 2 or not count(scores[1:]):
            raise ShapeError(f"the scores must be (N, classes), but have shape {show(scores)}")
        require_label_count(scores, labels, scores[0])
        return [scores]

    def _own(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The scores as rows, with NaN for a label out of range; and where each label's lies."""
        rows, labels = scores.flatten(1), labels.reshape(-1, 1)
        if self.skips_negative_labels:
            labels = labels.clamp(min=-1)
        label = read_indices(labels, rows.shape[1], -1 if self.skips_negative_labels else None)
        classes = torch.arange(rows.shape[1], device=rows.device)
        return label.flag(rows), (classes == label.safe) & label.used

    @staticmethod
    def _picked(rows: Tensor, is_own: Tensor) -> Tensor:
        return rows.where(is_own, 0).sum(1, keepdim=True)

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Tensor | list[Tensor | None]:
        return g * ctx.saved[0].reshape(g.shape)


@fork_layer("LabelSpecificAdd", block="label_specific_add_param")
class LabelSpecificAdd(Margin):
    """AM-Softmax's. In TRAIN, adds `bias` to the label's score if the sum is above 0.

    With `bias_base`, the bias follows a schedule. A second top has it, or 0 in TEST.
    """

    top_count = (1, 2)

    def __init__(self, spec: Message) -> None:
        settings = spec.label_specific_add_param
        self.bias: float = settings.bias
        self.carries_state = settings.HasField("bias_base")
        self._schedule = settings.bias_base, settings.bias_gamma, settings.bias_power
        self._limits = settings.bias_min, settings.bias_max
        self._iteration, self._top_count = settings.iteration, len(spec.top)

    def reshape(self, scores: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        return [*super().reshape(scores, labels), (1,)][: self._top_count]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tops:
        if not ctx.training:
            return [scores.clone(), scores.new_zeros(1)][: self._top_count]
        bias = scores.new_full((1,), self.bias)
        if self.carries_state:
            base, gamma, power = self._schedule
            iteration = count_forward(ctx, scores) + self._iteration
            bias = (base + (1 + gamma * iteration) ** power - 1).clamp(*self._limits)
        rows, is_own = self._own(scores, labels)
        rows = torch.where(is_own & (rows > -bias), rows + bias, rows)
        return [rows.reshape(scores.shape), bias][: self._top_count]

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Tensor:
        return g

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        return None if self.carries_state or self._top_count > 1 else AdditiveMargin(self.bias)


def _add_angle(cosine: Tensor, m: float) -> tuple[Tensor, Tensor]:
    """cos(θ + m) and its slope. Where θ + m would pass π, the cosine less m·sin(m)."""
    cosine = cosine.clamp(max=1)
    sine = (1 - cosine.square()).clamp(min=0).sqrt()
    is_past = cosine <= math.cos(math.pi - m)
    turned = cosine * math.cos(m) - sine * math.sin(m)
    slope = math.cos(m) + math.sin(m) * cosine / sine
    value = torch.where(is_past, cosine - m * math.sin(m), turned)
    return value, slope.masked_fill(is_past | (sine == 0), 1)


@fork_layer("CosinAddm", block="cosin_add_m_param")
class CosinAddm(Margin):
    """ArcFace's: adds `m` to the label's angle. SV-X-Softmax's `t` also raises its rivals."""

    def __init__(self, spec: Message) -> None:
        self.m: float = spec.cosin_add_m_param.m
        self.t: float | None = optional(spec.cosin_add_m_param, "t")
        self.skips_negative_labels = self.t is not None

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        rows, is_own = self._own(scores, labels)
        own, slope = _add_angle(self._picked(rows, is_own), self.m)
        slopes = slope.where(is_own, 1)
        if self.t is not None:
            is_rival = (rows > own) & ~is_own & is_own.any(1, keepdim=True)
            rows = torch.where(is_rival, rows * self.t + self.t - 1, rows)
            slopes = slopes.masked_fill(is_rival, self.t)
        ctx.save(slopes)
        return own.where(is_own, rows).reshape(scores.shape)


@fork_layer("CombinedMargin", block="combined_margin_param")
class CombinedMargin(Margin):
    """ArcFace's. The label's cos θ becomes cos(m1·θ + m2) - m3."""

    skips_negative_labels = True

    def __init__(self, spec: Message) -> None:
        settings = spec.combined_margin_param
        if missing := [m for m in ("m1", "m2", "m3") if not settings.HasField(m)]:
            raise DefinitionError(f"give {', '.join(missing)}; its fork publishes no defaults")
        self.m1: float = settings.m1
        self.m2: float = settings.m2
        self.m3: float = settings.m3

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        rows, is_own = self._own(scores, labels)
        cosine = self._picked(rows, is_own)
        angle = self.m1 * cosine.acos() + self.m2
        ctx.save((self.m1 * angle.sin() * (1 - cosine.square()).rsqrt()).where(is_own, 1))
        return (angle.cos() - self.m3).where(is_own, rows).reshape(scores.shape)


@fork_layer("AdaCosAddmScale", block="adacos_add_m_scale_param")
class AdaCosAddmScale(Margin):
    """AdaCos: CosinAddm, times a scale that each forward works out from the last one's."""

    skips_negative_labels = carries_state = True

    def __init__(self, spec: Message) -> None:
        settings = spec.adacos_add_m_scale_param
        self.m: float = settings.m
        self.num_classes: int = settings.num_classes
        if not settings.HasField("m") or self.num_classes < 2:
            raise DefinitionError("give m, and num_classes of 2 or more")

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        rows, is_own = self._own(scores, labels)
        own, slope = _add_angle(self._picked(rows, is_own), self.m)
        last = ctx.state[0].to(rows) if ctx.state else math.sqrt(2) * math.log(self.num_classes - 1)
        # Unlike the paper, the fork counts exp(0) for the label, and takes the mean of all angles.
        rivals = (rows.masked_fill(is_own, 0) * last).exp().sum(1).mean()
        scale = rivals.log() / rows.acos().mean().clamp(max=math.pi / 4).cos()
        ctx.new_state = (scale,)
        ctx.save(slope.where(is_own, 1) * scale)
        return (own.where(is_own, rows) * scale).reshape(scores.shape)
