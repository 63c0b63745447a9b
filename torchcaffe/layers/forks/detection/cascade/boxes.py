"""How these forks code boxes. Here a box is (left, top, width, height), on the last axis."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .....core.shapes import Shape, count, show
from .....errors import DefinitionError, ShapeError
from .....formats.schema import Message
from ....base import Layer
from ....registry import fork_layer

_Four = tuple[float, ...]
_LayerClass = TypeVar("_LayerClass", bound=type[Layer])


def coded_layer(name: str, block: str) -> Callable[[_LayerClass], _LayerClass]:
    """`fork_layer`, for a type that reads `bbox_reg_param` beside its own block."""
    fork_layer(name, block="bbox_reg_param")
    return fork_layer(name, block=block)


class Coding(NamedTuple):
    """The net predicts (delta - mean) / std."""

    mean: _Four = (0, 0, 0, 0)
    std: _Four = (1, 1, 1, 1)

    @classmethod
    def read(cls, spec: Message) -> "Coding":
        mean, std = spec.bbox_reg_param.bbox_mean, spec.bbox_reg_param.bbox_std
        if not (mean and std):  # one without the other has no effect
            return cls()
        if not (len(mean) == len(std) == 4 and min(std) > 0):
            raise DefinitionError("give 4 values of bbox_mean, and 4 above 0 of bbox_std")
        return cls(tuple(mean), tuple(std))

    def deltas(self, predicted: Tensor) -> Tensor:
        return predicted * predicted.new_tensor(self.std) + predicted.new_tensor(self.mean)

    def targets(self, centre: Tensor, size: Tensor, origin: Tensor, unit: Tensor) -> Tensor:
        """What moves a box with its centre at `origin`, of size `unit`, to that centre and size."""
        deltas = torch.cat([(centre - origin) / unit, (size / unit).log()], -1)
        return (deltas - deltas.new_tensor(self.mean)) / deltas.new_tensor(self.std)


class Anchors(NamedTuple):
    """Boxes of some sizes about the centre of each cell of a map."""

    sizes: tuple[tuple[int, int], ...]  # width and height
    stride: int
    coding: Coding
    most_shift: float
    most_growth: float  # its logarithm

    @classmethod
    def read(
        cls,
        spec: Message,
        settings: Message,
        widths: Sequence[int],
        heights: Sequence[int],
        stride: int,
    ) -> "Anchors":
        if not 0 < len(widths) == len(heights):
            raise DefinitionError("give a field_w and a field_h for each anchor")
        if not min(settings.field_xyr, settings.field_whr) > 0:
            raise DefinitionError("field_xyr and field_whr must be above 0")
        sizes = tuple(zip(widths, heights, strict=True))
        limits = 1 / settings.field_xyr, math.log(settings.field_whr)
        return cls(sizes, stride, Coding.read(spec), *limits)

    def by_cell(self, maps: Tensor) -> Tensor:
        """(images * anchors, C, H, W) as (images, anchors, H, W, C)."""
        return maps.unflatten(0, (-1, len(self.sizes))).movedim(2, -1)

    def place(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The centres and the sizes, lined up with a result of `by_cell`."""
        steps = [torch.arange(like.shape[axis], device=like.device) for axis in (3, 2)]
        cells = torch.stack(torch.meshgrid(*steps, indexing="xy"), 2).to(like.dtype)
        return (cells + 0.5) * self.stride, like.new_tensor(self.sizes)[:, None, None]

    def decode(self, predicted: Tensor) -> Tensor:
        most = predicted.new_tensor([self.most_shift] * 2 + [self.most_growth] * 2)
        return moved(self.coding.deltas(predicted).clamp(-most, most), *self.place(predicted))


def moved(deltas: Tensor, centre: Tensor, size: Tensor) -> Tensor:
    return about(deltas[..., :2] * size + centre, deltas[..., 2:].exp() * size)


def about(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, size], -1)


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return boxes[..., :2] + boxes[..., 2:] / 2, boxes[..., 2:]


def from_corners(corners: Tensor) -> Tensor:
    """Sizes count both end pixels."""
    return torch.cat([corners[..., :2], corners[..., 2:] - corners[..., :2] + 1], -1)


def to_corners(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:] - 1], -1)


def overlaps(a: Tensor, b: Tensor, ms_cnn: bool, mode: str = "IOU") -> Tensor:
    """The shared area over the union; over the smaller box with IOMU, or over `a` with IOFU."""
    ends = torch.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    sides = ends - torch.maximum(a[..., :2], b[..., :2])
    shared, areas = sides.prod(-1), (a[..., 2:].prod(-1), b[..., 2:].prod(-1))
    if mode == "IOMU":
        whole = torch.minimum(*areas)
    else:
        whole = areas[0] if mode == "IOFU" else areas[0] + areas[1] - shared
    meet = sides > 0 if ms_cnn else sides >= 1  # Cascade R-CNN wants a whole pixel
    return torch.where(meet.all(-1), shared / whole, 0)


def require_rows(name: str, shape: Shape, columns: int) -> None:
    if len(shape) < 2 or not shape[1] == count(shape[1:]) == columns:
        raise ShapeError(f"the {name} must have shape (R, {columns}), but have {show(shape)}")


def require_same_rows(*shapes: Shape) -> None:
    if not shapes[0] or any(shape[:1] != shapes[0][:1] for shape in shapes):
        listed = ", ".join(map(show, shapes))
        raise ShapeError(f"the bottoms must agree on axis 0, but have {listed}")


def as_rows(rows: Tensor) -> Tensor:
    """The forks' tops have four axes."""
    return rows[:, :, None, None]


def mean_or_minus_one(values: Tensor, used: Tensor) -> Tensor:
    total = used.sum()
    return torch.where(total > 0, torch.where(used, values, 0).sum() / total, -1)
