"""Modules for reading text."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DenseBlock(nn.Module):
    """Each of its layers appends `growth_rate` channels, made from all before it."""

    def __init__(
        self,
        channels: int,
        transitions: int,
        growth_rate: int,
        bottleneck: bool = False,
        dropout: float = 0.0,
        momentum: float = 0.1,
    ) -> None:
        super().__init__()
        self.channels, self.transitions = channels, transitions
        self.growth_rate, self.bottleneck = growth_rate, bottleneck
        self.dropout, self.momentum = dropout, momentum
        self.layers = nn.ModuleList()
        for index in range(transitions):
            width, layer = channels + index * growth_rate, nn.Sequential()
            for size in [1, 3] if bottleneck else [3]:
                made = growth_rate if size == 3 else 4 * growth_rate
                layer.append(nn.BatchNorm2d(width, momentum=momentum))
                layer.append(nn.ReLU())
                layer.append(nn.Conv2d(width, made, size, 1, size // 2, bias=False))
                width = made
            if dropout:
                layer.append(nn.Dropout(dropout))
            self.layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return x


@torch.fx.wrap
def greedy_labels(scores: Tensor, blank: int, merge_repeated: bool) -> Tensor:
    """For scores (T, N, C), each item's best classes but the blanks, padded with -1."""
    best = scores.argmax(2).t()
    kept = best != blank
    if merge_repeated:
        kept = kept & (best != F.pad(best, [1, 0], value=-1.0)[:, :-1])
    counts = kept.long().cumsum(1)
    # The others take the places that are left, from the end.
    places = torch.where(kept, counts - 1, best.shape[1] - (~kept).long().cumsum(1))
    return torch.zeros_like(best).scatter(1, places, best.masked_fill(~kept, -1))


class GreedyDecoder(nn.Module):
    """From scores (T, N, C) to labels (N, T, 1, 1), which are padded with -1."""

    def __init__(self, blank: int = 0, merge_repeated: bool = True) -> None:
        super().__init__()
        self.blank, self.merge_repeated = blank, merge_repeated

    def forward(self, scores: Tensor) -> Tensor:
        labels = greedy_labels(scores.flatten(2), self.blank, self.merge_repeated)
        return labels.to(scores.dtype)[:, :, None, None]


class CTCLoss(nn.Module):
    """The mean cost of raw scores (T, N, C), for labels (N, L) padded with blanks."""

    def __init__(self, blank: int = 0) -> None:
        super().__init__()
        self.blank = blank

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        logs, labels = scores.flatten(2).log_softmax(2), labels.flatten(1).long()
        kept = labels != self.blank
        lengths = kept.sum(1)
        steps = torch.zeros_like(lengths) + logs.shape[0]
        costs = F.ctc_loss(logs, labels[kept], steps, lengths, self.blank, "none", True)
        return costs.mean()
