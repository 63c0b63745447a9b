"""The smooth L1 loss of Fast R-CNN, Faster R-CNN and R-FCN."""

import torch
from torch import Tensor

from ....core.shapes import Shape, count, legacy_shape, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Diffs, Tops
from ...context import Context
from ...helpers import at_least
from ...registry import fork_layer
from ...stock.loss import NormalisedLoss
from ..choices import StoredBlobs, fork_clue, fork_option


@fork_option("fast_rcnn_loss", "SmoothL1Loss divides by N, as in Fast R-CNN and SSD", ["rfcn_loss"])
def _fast_rcnn_loss(layer: Message) -> None:
    if layer.type == "SmoothL1Loss":
        layer.ClearField("loss_param")
        layer.loss_param.normalization = "BATCH_SIZE"


@fork_option("rfcn_loss", "SmoothL1Loss obeys loss_param, or else divides by N*H*W, as in R-FCN")
def _rfcn_loss(layer: Message) -> None:
    if layer.type == "SmoothL1Loss":
        settings = layer.loss_param
        settings.pre_fixed_normalizer = settings.pre_fixed_normalizer  # only R-FCN's has it


@fork_clue("PSROIPooling")
def _doubt_in_rfcn(net: Message, stored: StoredBlobs) -> None:
    """Two bottoms alone are SSD's form, but not in a net that R-FCN's fork may have trained."""
    for layer in net.layer:
        if layer.type == "SmoothL1Loss" and _is_bare(layer):
            layer.loss_param.normalization = "VALID"


def _is_bare(spec: Message) -> bool:
    """R-FCN's nets give inside weights, which SSD's layer refuses."""
    has_settings = bool(spec.loss_param.ListFields()) or is_faster_rcnns(spec)
    return len(spec.bottom) == 2 and len(spec.top) < 2 and not has_settings


def is_faster_rcnns(spec: Message) -> bool:
    """R-FCN's SmoothL1Loss has neither a sigma nor outside weights."""
    return len(spec.bottom) == 4 or bool(spec.HasField("smooth_l1_loss_param"))


@fork_layer("SmoothL1Loss", block="smooth_l1_loss_param")
class SmoothL1Loss(NormalisedLoss):
    """Quadratic within 1/`sigma`² and linear beyond, with optional inside and outside weights.

    A second top has the loss of each position, summed over the channels.
    """

    bottom_count = (2, 4)
    top_count = (1, 2)
    constant_tops = (1,)
    refused_bottoms = ()
    unforced_bottoms = ()
    normalization = "BATCH_SIZE"
    _is_rfcns = False

    def __init__(self, spec: Message) -> None:
        self.sigma: float = spec.smooth_l1_loss_param.sigma
        if not self.sigma:
            raise DefinitionError("sigma must not be 0")
        # SSD, Fast and Faster R-CNN always divide by axis 0. R-FCN obeys loss_param.
        settings, by_batch = spec.loss_param, is_faster_rcnns(spec) or _is_bare(spec)
        self._read_loss_param(settings, "BATCH_SIZE" if by_batch else "VALID")
        self._is_rfcns = settings.HasField("pre_fixed_normalizer")
        self._is_rfcns |= self.normalization == "PRE_FIXED"
        self._fixed_divisor: float = max(settings.pre_fixed_normalizer, 1)
        self._gives_terms = len(spec.top) == 2

    def reshape(self, a: Shape, *others: Shape) -> list[Shape]:
        for other in others:
            self._require_same_batch(a, other)
            if count(other) != count(a):
                raise ShapeError(
                    f"the bottoms must have one count, but have {show(a)} and {show(other)}"
                )
        if not self._is_rfcns and a[0] and self._divisor(a) != a[0]:
            raise DefinitionError(
                f"the forks disagree at shape {show(a)}: Fast R-CNN's divides by {a[0]}, and "
                f"R-FCN's by {self._divisor(a)}. Choose with the fork option 'fast_rcnn_loss' or "
                "'rfcn_loss'"
            )
        return [(), (a[0], 1, *legacy_shape(a)[2:])] if self._gives_terms else [()]

    def forward(self, ctx: Context, a: Tensor, b: Tensor, *weights: Tensor) -> Tops:
        factors = [weight.reshape_as(a) for weight in weights]
        error, knee = a - b.reshape_as(a), self.sigma**-2
        error = error * factors[0] if factors else error
        terms = torch.where(error.abs() < knee, error.square() / (2 * knee), error.abs() - knee / 2)
        if any(ctx.needs):
            slope = (error / knee).clamp(-1, 1)
            # The forks that take inside weights alone leave them out of the gradient.
            ctx.save(slope * factors[0] * factors[1] if len(factors) > 1 else slope)
        terms = terms * factors[1] if len(factors) > 1 else terms
        loss = terms.sum() / self._divisor(a.shape)
        if not self._gives_terms:
            return loss
        return [loss, terms.reshape(legacy_shape(a.shape)).sum(1, keepdim=True)]

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Diffs:
        diff = ctx.saved[0] * (g / self._divisor(ctx.shapes[0]))
        return diff, -diff.reshape(ctx.shapes[1]) if ctx.needs[1] else None

    def _divisor(self, a: Shape) -> float:
        if self.normalization == "PRE_FIXED":
            return self._fixed_divisor
        if self.normalization == "NONE":
            return 1
        return at_least(a[0] if self.normalization == "BATCH_SIZE" else a[0] * count(a[2:]), 1)


@fork_layer("SmoothL1LossOHEM")
class SmoothL1LossOHEM(SmoothL1Loss):
    """R-FCN's SmoothL1Loss, under a name of its own. It obeys `loss_param`."""

    bottom_count = (2, 3)

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self._read_loss_param(spec.loss_param, "VALID")
        self.sigma, self._is_rfcns = 1, True
