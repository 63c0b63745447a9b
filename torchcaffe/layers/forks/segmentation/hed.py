"""The losses that balance two classes, and how the forks that come from HED's are told apart.

HED, RCF and DSS all have ImageLabelmapData and SigmoidCrossEntropyLoss, each with its own meaning.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, count
from ....errors import DefinitionError, warn
from ....formats.schema import Message, enum_name, given
from ...context import Context
from ...forms import Form
from ...plain import segmentation as plain
from ...registry import fork_layer, is_users_type
from ...stock.labels import require_label_count
from ...stock.loss import Loss
from ..choices import StoredBlobs, fork_clue, fork_option

_LOSS, _DATA = "SigmoidCrossEntropyLoss", "ImageLabelmapData"
_BALANCES = {"HED": "BY_IMAGE", "RCF": "AS_IN_RCF"}
_UNKNOWN_FORK = (
    "this net has ImageLabelmapData, whose forks differ in this loss, and nothing says which it is "
    "for. Add the fork option 'rcf_loss' or 'hed_loss'; for the plain loss, give this layer "
    "loss_param { normalization: BATCH_SIZE }"
)


@fork_option("hed_loss", f"{_LOSS} and {_DATA} are HED's: it balances two classes", ["rcf_loss"])
def _hed_loss(layer: Message) -> None:
    _choose(layer, "HED")


@fork_option("rcf_loss", "they are RCF's: it passes over faint edges, and weights the label 0 more")
def _rcf_loss(layer: Message) -> None:
    _choose(layer, "RCF")


def _choose(layer: Message, fork: str) -> None:
    if layer.type == _LOSS:
        layer.loss_param.balance = _BALANCES[fork]
    elif layer.type == _DATA and not layer.image_data_param.HasField("normalize"):
        layer.image_data_param.label_maps = fork


def fork_of(layers: Sequence[Message]) -> str | None:
    """The one of these forks whose mark the layers bear, if any."""
    types = {layer.type for layer in layers if not is_users_type(layer.type)}
    if "AutoCrop" in types:
        return "RCF"
    if "SigmoidCrossEntropyBalanceLoss" in types:
        return "OSVOS"
    if _DATA not in types:
        return None
    sources = [layer.image_data_param for layer in layers if layer.type == _DATA]
    if any(settings.HasField("normalize") for settings in sources):
        return "DSS"
    if any(given(one, "label_maps") and enum_name(one, "label_maps") == "RCF" for one in sources):
        return None
    # Of these forks, only HED's can align with a Crop that has no settings.
    crops = [layer.HasField("crop_param") for layer in layers if layer.type == "Crop"]
    return "HED" if "Crop" in types and not any(crops) else None


@fork_clue(_DATA, "AutoCrop")
def _by_the_other_layers(net: Message, stored: StoredBlobs) -> None:
    fork = fork_of(net.layer)
    sources = [layer for layer in net.layer if layer.type == _DATA]
    for layer in _open_losses(net.layer):
        if fork in _BALANCES:
            _choose(layer, fork)
        elif fork is None and sources:
            layer.loss_param.balance = "BY_UNKNOWN_FORK"
    for layer in net.layer if fork in _BALANCES and not is_users_type(_LOSS) else ():
        if layer.type == _LOSS and not layer.loss_param.HasField("balance"):
            warn(
                f"layer {layer.name!r} ({_LOSS}) has a normalization, so it is BVLC's plain loss. "
                f"{fork}'s fork would balance the classes; for that, remove the normalization"
            )
    for layer in sources:
        if fork in _BALANCES and not layer.image_data_param.HasField("label_maps"):
            _choose(layer, fork)


def leave_balance_undecided(layers: Iterable[Message]) -> None:
    """For nets whose Crop is HED's: the first FCNs share that, but not the loss."""
    for layer in _open_losses(layers):
        layer.loss_param.balance = "UNDECIDED"


def _open_losses(layers: Iterable[Message]) -> list[Message]:
    return [
        layer
        for layer in layers
        if layer.type == _LOSS and not is_users_type(_LOSS)
        if not given(layer.loss_param, "balance", "normalization")
    ]


@fork_layer("SigmoidCrossEntropyBalanceLoss")
class OsvosLoss(Loss):
    """OSVOS's: in each image, the labels 0 and 1 are each weighted by the other's share."""

    reads_inputs = True
    negative_weight = 1.0
    # A label other than 0 and 1 adds no loss, but HED and OSVOS leave it its unweighted gradient.
    _others_gradient = 1.0
    _is_unknown = False

    def __init__(self, spec: Message) -> None:
        if unread := given(spec.loss_param, "ignore_label", "normalize", "normalization"):
            raise DefinitionError(f"the balanced loss does not read {unread[0]}; remove it")

    def reshape(self, logits: Shape, targets: Shape) -> list[Shape]:
        self._require_same_batch(logits, targets)
        require_label_count(logits, targets, count(logits))
        return [()]

    def forward(self, ctx: Context, logits: Tensor, targets: Tensor) -> Tensor:
        if self._is_unknown:
            raise DefinitionError(_UNKNOWN_FORK)
        x, targets = _rows(logits, targets)
        terms = F.softplus(torch.where(targets == 1, -x, x))
        return (terms * self._weights(targets, others=0)).sum() / x.shape[0]

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, targets = _rows(*ctx.inputs)
        weights = self._weights(targets, self._others_gradient)
        return ((x.sigmoid() - targets) * weights * (g / x.shape[0])).reshape(ctx.shapes[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        return None if self._is_unknown else plain.BalancedLoss(self.negative_weight)

    def _weights(self, targets: Tensor, others: float) -> Tensor:
        ones, zeros = ((targets == label).sum(1, keepdim=True).to(targets) for label in (1, 0))
        weights = torch.where(targets == 1, zeros, ones * self.negative_weight) / (ones + zeros)
        return torch.where((targets == 1) | (targets == 0), weights, others)


@fork_layer(_LOSS, lambda spec: spec.loss_param.HasField("balance"))
class BalancedLoss(OsvosLoss):
    """HED's is OSVOS's. RCF's weights the label 0 by a further 1.1, and ignores other labels."""

    def __init__(self, spec: Message) -> None:
        balance = enum_name(spec.loss_param, "balance")
        if balance == "UNDECIDED":
            raise DefinitionError(
                "HED's fork balances the classes in this loss, and the first FCNs' does not. For "
                "HED's, add the fork option 'hed_loss'; for the plain one, give this layer "
                "loss_param { normalization: BATCH_SIZE }"
            )
        if balance == "AS_IN_RCF":
            self.negative_weight, self._others_gradient = 1.1, 0.0
        # The net's shapes and weights are the same in each fork, so only running it is refused.
        self._is_unknown = balance == "BY_UNKNOWN_FORK"
        if not self._is_unknown:
            super().__init__(spec)

    def caution(self, *bottoms: Shape) -> str | None:
        return f"it will not run: {_UNKNOWN_FORK}" if self._is_unknown else None


def _rows(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(logits.dtype, torch.float32)
    x = logits.to(wide).reshape(logits.shape[0], -1)
    return x, targets.to(wide).reshape(x.shape)
