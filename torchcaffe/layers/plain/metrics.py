"""Ranks and scores, with Caffe's rules for ties."""

import torch
from torch import Tensor, nn


class TopK(nn.Module):
    """The `k` largest values, and as floats their indices. Ties go to the highest."""

    def __init__(self, k: int = 1, dim: int = 1) -> None:
        super().__init__()
        self.k, self.dim = k, dim

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ordered = x.flip(self.dim).sort(dim=self.dim, descending=True, stable=True)
        indices = x.shape[self.dim] - 1 - ordered[1].narrow(self.dim, 0, self.k)
        return ordered[0].narrow(self.dim, 0, self.k), indices.to(x.dtype)


class Accuracy(nn.Module):
    """The share of labels among the `k` best scores: in all, and for each class."""

    def __init__(
        self, k: int = 1, dim: int = 1, ignore_label: int | None = None
    ) -> None:
        super().__init__()
        self.k, self.dim, self.ignore_label = k, dim, ignore_label

    def forward(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        rows = scores.movedim(self.dim, -1).reshape(-1, scores.shape[self.dim])
        labels, used = class_labels(labels, self.ignore_label)
        # A tie counts against the true class.
        rivals = (rows >= rows.gather(1, labels[:, None])).sum(1) - 1
        zeros = torch.zeros_like(rows[0])
        hits = zeros.scatter_add(0, labels, ((rivals < self.k) & used).to(rows.dtype))
        totals = zeros.scatter_add(0, labels, used.to(rows.dtype))
        return hits.sum() / totals.sum().clamp(min=1), hits / totals.clamp(min=1)


def class_labels(labels: Tensor, ignored: int | None) -> tuple[Tensor, Tensor]:
    """A flat list of indices, with 0 for the ignored ones; and which ones count."""
    labels = labels.flatten().long()
    if ignored is None:
        return labels, torch.ones_like(labels, dtype=torch.bool)
    return labels.masked_fill(labels == ignored, 0), labels != ignored
