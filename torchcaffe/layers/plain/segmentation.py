"""Unpooling, attention and losses of the segmentation forks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .losses import floored, reduced


class Unpool(nn.Module):
    """Puts each value where a max pooling's mask says. `size` beats `scale`."""

    def __init__(
        self,
        size: tuple[int, int] = (0, 0),
        scale: tuple[int, int] = (2, 2),
        less: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__()
        self.size, self.scale, self.less = size, scale, less

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        height, width = self.size
        if self.size[0] == 0:
            height = x.shape[2] * self.scale[0] - self.less[0]
            width = x.shape[3] * self.scale[1] - self.less[1]
        y = x.new_zeros([x.shape[0], x.shape[1], height * width])
        y = y.scatter(2, mask.flatten(2).long(), x.flatten(2))
        return y.reshape(x.shape[0], x.shape[1], height, width)


@torch.fx.wrap
def sheared(x: Tensor, dim: int, length: int, step: int, start: int) -> Tensor:
    """Entry i of `dim` is entry i + step * p + start, at cell p of `dim + 2`; or 0."""
    cells = torch.arange(x.shape[dim + 2], device=x.device)
    index = torch.arange(length, device=x.device)[:, None] + step * cells + start
    index = index[:, None, :, None] if dim == 1 else index[:, None, :]
    shape = list(x.shape)
    shape[dim] = length
    inside = index.clamp(0, x.shape[dim] - 1)
    return x.gather(dim, inside.expand(shape)).masked_fill(inside != index, 0)


@torch.fx.wrap
def by_position(masks: Tensor, height: int, width: int) -> Tensor:
    """From masks about each cell to (N, the cell it covers, the mask's own cell)."""
    rows, columns = masks.shape[2], masks.shape[3]
    x = masks.reshape(-1, height, width, rows, columns)
    x = sheared(sheared(x, 1, rows, -1, height // 2), 2, columns, -1, width // 2)
    return x.reshape(-1, rows * columns, rows * columns)


class SpatialAttention(nn.Module):
    """Each cell collects from the others, or distributes to them, by its mask."""

    def __init__(
        self,
        mask_size: tuple[int, int],
        collect: bool = True,
        softmax: bool = False,
        divisor: float = 1.0,
    ) -> None:
        super().__init__()
        self.mask_size, self.collect = mask_size, collect
        self.softmax, self.divisor = softmax, divisor

    def forward(self, x: Tensor, masks: Tensor) -> Tensor:
        weights = by_position(masks, self.mask_size[0], self.mask_size[1])
        weights = weights if self.collect else weights.transpose(1, 2)
        weights = weights.softmax(1) if self.softmax else weights
        return (x.flatten(2) @ weights / self.divisor).reshape(x.shape)


class BalancedLoss(nn.Module):
    """In each image, the labels 0 and 1 are weighted by each other's share."""

    def __init__(self, negative_weight: float = 1.0) -> None:
        super().__init__()
        self.negative_weight = negative_weight

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        x = logits.reshape(logits.shape[0], -1)
        ones, zeros = targets.reshape(x.shape) == 1, targets.reshape(x.shape) == 0
        positive = (F.softplus(-x) * ones).sum(1) * zeros.sum(1)
        negative = (F.softplus(x) * zeros).sum(1) * ones.sum(1)
        total = positive + self.negative_weight * negative
        return (total / (ones | zeros).sum(1).clamp(min=1)).mean()


class WeightedSoftmaxLoss(nn.Module):
    """Cross-entropy with a weight for each class; "WEIGHT" divides by their sum."""

    def __init__(
        self,
        weights: tuple[float, ...],
        ignored: tuple[int, ...] = (),
        normalization: str = "VALID",
    ) -> None:
        super().__init__()
        self.weights, self.ignored, self.normalization = weights, ignored, normalization

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        logs = scores.log_softmax(1).reshape(scores.shape[0], scores.shape[1], -1)
        labels = labels.reshape(scores.shape[0], 1, -1).long()
        used = torch.ones_like(labels, dtype=torch.bool)
        for label in self.ignored:
            used = used & (labels != label)
        labels = labels.masked_fill(~used, 0)
        weights = torch.zeros_like(labels, dtype=logs.dtype)
        for index, weight in enumerate(self.weights):
            weights = weights.masked_fill(used & (labels == index), weight)
        terms = -floored(logs.gather(1, labels), -87.3365447505531) * weights
        if self.normalization == "WEIGHT":
            return terms.sum() / weights.sum().clamp(min=1e-30)
        return reduced(terms, used, scores.shape[0], self.normalization)
