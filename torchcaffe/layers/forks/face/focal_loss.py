"""The two layers named FocalLoss, which agree only where alpha is 1."""

from torch import Tensor

from ....errors import DefinitionError
from ....formats.schema import Message, enum_name, optional
from ...base import Tops
from ...context import Context
from ...registry import fork_layer
from ...stock.class_losses import SoftmaxWithLoss
from ..choices import StoredBlobs, fork_clue, fork_option

_FLT_MIN = 1.1754943508222875e-38
_ARCFACE_TYPES = ("CosinAddm", "CombinedMargin", "AdaCosAddmScale")


@fork_layer("FocalLoss", block="focal_loss_param")
class FocalLoss(SoftmaxWithLoss):
    """SoftmaxWithLoss, each term times alpha·(1 - p)^gamma; or happynear's (alpha ∓ p)^gamma."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        settings = spec.focal_loss_param
        self.gamma: float = settings.gamma
        self._sign = 1 if enum_name(settings, "type") == "ONEADDP" else -1
        alpha, is_weight = optional(settings, "alpha"), optional(settings, "alpha_is_weight")
        if self._sign > 0:
            is_weight = False
        if is_weight is None and alpha != 1:
            raise DefinitionError(
                "forks differ in its alpha; choose the fork option 'focal_weight', for "
                "alpha·(1 - p)^gamma, or 'focal_offset', for happynear's (alpha - p)^gamma"
            )
        self.alpha: float = (0.25 if is_weight else 1.0) if alpha is None else alpha
        self._weight = self.alpha if is_weight else 1.0
        self._offset = 1.0 if is_weight else self.alpha
        if not (self.gamma >= 0 and self.alpha > 0):
            raise DefinitionError("gamma must be 0 or more, and alpha above 0")

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tops:
        p, label = self._softmax(scores, labels)
        own = p.gather(1, label.safe)
        log = own.clamp(min=_FLT_MIN).log()
        focus = self._weight * (self._offset + self._sign * own) ** self.gamma
        change = self._sign * self.gamma * own * log / (1 + self._sign * own).clamp(min=1e-10)
        ctx.save(p, label.safe, label.used, focus * (1 + change))
        return self._tops(ctx, -focus * log, p, label)

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Tensor:
        p, label, used, factor = ctx.saved
        terms = p.scatter_add(1, label, p.new_full(label.shape, -1))
        return self._scores_diff(ctx, g, terms * factor, used)


@fork_option("focal_weight", "FocalLoss's alpha multiplies, as in its paper", ["focal_offset"])
def _as_weight(layer: Message) -> None:
    if layer.type == "FocalLoss":
        layer.focal_loss_param.alpha_is_weight = True


@fork_option("focal_offset", "FocalLoss has (alpha - p)^gamma, as in happynear's fork")
def _as_offset(layer: Message) -> None:
    if layer.type == "FocalLoss":
        layer.focal_loss_param.alpha_is_weight = False


@fork_clue("FocalLoss")
def _follow_arcface(net: Message, stored: StoredBlobs) -> None:
    """arcface-caffe's schema has the block of the fork in which alpha is a weight."""
    if any(layer.type in _ARCFACE_TYPES for layer in net.layer):
        for layer in net.layer:
            if not layer.focal_loss_param.HasField("alpha_is_weight"):
                _as_weight(layer)
