"""HED's SigmoidCrossEntropyLoss."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, count
from ....errors import DefinitionError
from ....formats.schema import Message, enum_name, given
from ...context import Context
from ...registry import fork_layer, is_users_type
from ...stock.labels import require_label_count
from ...stock.loss import Loss
from ..choices import fork_option


@fork_option("hed_loss", "SigmoidCrossEntropyLoss balances its two classes, as in HED")
def _hed_loss(layer: Message) -> None:
    if layer.type == "SigmoidCrossEntropyLoss":
        layer.loss_param.balance = "BY_IMAGE"


def leave_balance_undecided(layers: Iterable[Message]) -> None:
    """For nets whose Crop is HED's: the first FCNs share that, but not the loss."""
    for layer in layers:
        is_open = not given(layer.loss_param, "balance", "normalization")
        if layer.type == "SigmoidCrossEntropyLoss" and is_open and not is_users_type(layer.type):
            layer.loss_param.balance = "UNDECIDED"


@fork_layer("SigmoidCrossEntropyLoss", lambda spec: spec.loss_param.HasField("balance"))
class BalancedLoss(Loss):
    """HED's: in each image, the labels 0 and 1 are each weighted by the other's share."""

    reads_inputs = True

    def __init__(self, spec: Message) -> None:
        if enum_name(spec.loss_param, "balance") == "UNDECIDED":
            raise DefinitionError(
                "HED's fork balances the classes in this loss, and the first FCNs' does not. For "
                "HED's, add the fork option 'hed_loss'; for the plain one, give this layer "
                "loss_param { normalization: BATCH_SIZE }"
            )
        if unread := given(spec.loss_param, "ignore_label", "normalize", "normalization"):
            raise DefinitionError(f"HED's loss does not read {unread[0]}; remove it, or 'hed_loss'")

    def reshape(self, logits: Shape, targets: Shape) -> list[Shape]:
        self._require_same_batch(logits, targets)
        require_label_count(logits, targets, count(logits))
        return [()]

    def forward(self, ctx: Context, logits: Tensor, targets: Tensor) -> Tensor:
        x, targets = _rows(logits, targets)
        terms = F.softplus(torch.where(targets == 1, -x, x))
        return (terms * _weights(targets, others=0)).sum() / x.shape[0]

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, targets = _rows(*ctx.inputs)
        # A label other than 0 and 1 adds no loss, but the fork leaves it its unweighted gradient.
        diff = (x.sigmoid() - targets) * _weights(targets, others=1) * (g / x.shape[0])
        return diff.reshape(ctx.shapes[0])


def _rows(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(logits.dtype, torch.float32)
    x = logits.to(wide).reshape(logits.shape[0], -1)
    return x, targets.to(wide).reshape(x.shape)


def _weights(targets: Tensor, others: float) -> Tensor:
    ones, zeros = ((targets == label).sum(1, keepdim=True).to(targets.dtype) for label in (1, 0))
    weights = torch.where(targets == 1, zeros, ones) / (ones + zeros)
    return torch.where((targets == 1) | (targets == 0), weights, others)
