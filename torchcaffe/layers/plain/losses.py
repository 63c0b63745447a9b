"""Losses with Caffe's values, and their true derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .metrics import class_labels


@torch.fx.wrap
def reduced(terms: Tensor, used: Tensor, batch: int, normalization: str) -> Tensor:
    total = terms.masked_fill(~used, 0).sum()
    if normalization == "VALID":
        return total / used.sum().clamp(min=1)
    if normalization == "FULL":
        return total / used.numel()
    return total / batch if normalization == "BATCH_SIZE" else total


def floored(logs: Tensor, floor: float) -> Tensor:
    """Caffe floors the value, but lets the gradient through."""
    return logs + (floor - logs).clamp(min=0).detach()


class SoftmaxLoss(nn.Module):
    """Cross-entropy of raw scores, against the labels or their rows of `gains`."""

    def __init__(
        self,
        dim: int = 1,
        ignore_label: int | None = None,
        normalization: str = "VALID",
    ) -> None:
        super().__init__()
        self.dim, self.ignore_label = dim, ignore_label
        self.normalization = normalization

    def forward(
        self, scores: Tensor, labels: Tensor, gains: Tensor | None = None
    ) -> Tensor:
        classes = scores.shape[self.dim]
        logs = scores.log_softmax(self.dim).movedim(self.dim, -1).reshape(-1, classes)
        labels, used = class_labels(labels, self.ignore_label)
        if gains is None:
            terms = -floored(logs.gather(1, labels[:, None])[:, 0], -87.3365447505531)
        else:
            rows = gains.reshape(classes, classes).index_select(0, labels)
            terms = -(rows * floored(logs, -46.0517018598809)).sum(1)
        batch = scores.unsqueeze(0).flatten(0, self.dim).shape[0]
        return reduced(terms, used, batch, self.normalization)


class SigmoidLoss(nn.Module):
    """Binary cross-entropy of logits."""

    def __init__(
        self, ignore_label: int | None = None, normalization: str = "BATCH_SIZE"
    ) -> None:
        super().__init__()
        self.ignore_label, self.normalization = ignore_label, normalization

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        x, targets = logits.flatten(), targets.flatten().to(logits.dtype)
        terms = F.binary_cross_entropy_with_logits(x, targets, reduction="none")
        used = class_labels(targets, self.ignore_label)[1]
        return reduced(terms, used, logits.shape[0], self.normalization)


class LogLoss(nn.Module):
    """Cross-entropy of probabilities."""

    def forward(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        rows = probabilities.reshape(probabilities.shape[0], -1)
        chosen = rows.gather(1, labels.reshape(-1, 1).long())
        return -chosen.clamp(min=1e-20).log().mean()


class HingeLoss(nn.Module):
    """One class against all, with the margins raised to `power`."""

    def __init__(self, power: int = 1) -> None:
        super().__init__()
        self.power = power

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        rows = scores.reshape(scores.shape[0], -1)
        signs = torch.ones_like(rows).scatter(1, labels.reshape(-1, 1).long(), -1.0)
        return (1 + signs * rows).relu().pow(self.power).sum() / rows.shape[0]


class EuclideanLoss(nn.Module):
    """Half the squared distance, as a mean over the batch."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return (a.flatten() - b.flatten()).square().sum() / (2 * a.shape[0])


class ContrastiveLoss(nn.Module):
    """Pulls similar pairs together, and pushes the others out to `margin`."""

    def __init__(self, margin: float = 1.0, legacy: bool = False) -> None:
        super().__init__()
        self.margin, self.legacy = margin, legacy

    def forward(self, a: Tensor, b: Tensor, similar: Tensor) -> Tensor:
        difference = a.reshape(a.shape[0], -1) - b.reshape(a.shape[0], -1)
        squared = difference.square().sum(1)
        if self.legacy:
            apart = (self.margin - squared).relu()
        else:
            apart = (self.margin - torch.linalg.vector_norm(difference, dim=1)).relu()
            apart = apart.square()
        return torch.where(similar.flatten().long() != 0, squared, apart).mean() / 2
