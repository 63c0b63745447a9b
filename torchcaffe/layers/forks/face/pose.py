"""The ends of OpenPose's first nets, in caffe_rtpose. None has a backward pass.

ImResize and Nms follow the fork's GPU code: its CPU code does not fit the tops' shapes.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...context import Context
from ...registry import fork_layer
from ..flow.no_backward import NoBackward

_FLT_MIN = 1.1754943508222875e-38
_REACH = 3  # of the window that refines a peak


def _require_maps(x: Shape) -> None:
    require_axes(x, 4)
    if not count(x[2:]):
        raise ShapeError(f"the maps are empty, in shape {show(x)}")


def _cubic_matrix(size: int, margin: int, target: int, like: Tensor) -> Tensor:
    """(target, size): Catmull-Rom weights over the cells inside the margins."""
    inner = size - 2 * margin
    at = (torch.arange(target, device=like.device).to(like.dtype) + 0.5) * (inner / target) - 0.5
    cell = (at + 1e-5).long().clamp(min=0)
    t = (at - cell)[:, None]
    powers = torch.cat([t**3, t**2, t, torch.ones_like(t)], 1)
    basis = like.new_tensor([[-1, 3, -3, 1], [2, -5, 4, -1], [-1, 0, 1, 0], [0, 2, 0, 0]]) / 2
    cells = (cell[:, None] + torch.arange(-1, 3, device=like.device)).clamp(0, inner - 1)
    return like.new_zeros(target, size).scatter_add(1, cells + margin, powers @ basis)


@fork_layer("ImResize", block="imresize_param")
class ImResize(NoBackward):
    """OpenPose's. The mean of the cubic resizings of its items, one picture at several scales."""

    allows_in_place = False
    unrolls_axis_0 = True

    def __init__(self, spec: Message) -> None:
        settings = spec.imresize_param
        self.factor: float = settings.factor
        self.size: Shape = settings.target_spatial_height, settings.target_spatial_width
        self.start_scale: float = settings.start_scale
        self.scale_gap: float = settings.scale_gap
        if not 0 <= self.factor < math.inf:
            raise DefinitionError("factor must be 0 or more")

    def _target(self, x: Shape) -> Shape:
        scaled = (int(np.float32(size) * np.float32(self.factor)) for size in x[2:])
        return tuple(scaled) if self.factor else self.size

    def _margin(self, size: int, item: int) -> int:
        """The padding about the picture, in the fork's float32."""
        share = np.float32(1 - np.float32(self.start_scale)) + item * np.float32(self.scale_gap)
        return math.floor(np.float32(size // 2) * np.float32(share))

    def reshape(self, x: Shape) -> list[Shape]:
        _require_maps(x)
        ends = [(size, self._margin(size, item)) for size in x[2:] for item in (0, x[0] - 1)]
        if not x[0] or not all(0 <= 2 * margin < size for size, margin in ends):
            raise ShapeError(f"start_scale and scale_gap must keep {x[0]} scales above 0, up to 1")
        return [(1, x[1], *self._target(x))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        wide, tall = [], []
        (height, width), (new_height, new_width) = x.shape[2:], self._target(x.shape)
        for item, maps in enumerate(x):
            wide.append(maps @ _cubic_matrix(width, self._margin(width, item), new_width, x).T)
            tall.append(_cubic_matrix(height, self._margin(height, item), new_height, x))
        return (torch.cat(tall, 1) / len(x) @ torch.cat(wide, 1))[None]


@fork_layer("Nms", block="nms_param")
class Nms(NoBackward):
    """OpenPose's. For each part, the count of its map's peaks, then (x, y, score) for each."""

    allows_in_place = False
    discrete_tops = (0,)

    def __init__(self, spec: Message) -> None:
        self.threshold: float = spec.nms_param.threshold
        self.max_peaks: int = spec.nms_param.max_peaks
        self.num_parts: int = spec.nms_param.num_parts

    def reshape(self, x: Shape) -> list[Shape]:
        _require_maps(x)
        if not 0 < self.num_parts <= x[1] or (x[0] > 1 and self.num_parts != x[1]):
            raise ShapeError(
                f"num_parts is {self.num_parts}, but the bottom is {show(x)}; it needs as many "
                "channels, and only a batch of 1 may have more"
            )
        return [(x[0], self.num_parts, self.max_peaks + 1, 3)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        maps = x[:, : self.num_parts].flatten(0, 1)
        left, middle, right = maps[..., :-2], maps[..., 1:-1], maps[..., 2:]
        beside = torch.maximum(left, right)
        in_row = torch.maximum(beside, middle)
        around = torch.maximum(torch.maximum(in_row[:, :-2], in_row[:, 2:]), beside[:, 1:-1])
        is_peak = middle[:, 1:-1] > around.clamp(min=self.threshold)
        is_peak = F.pad(
            is_peak, (1, width - 1 - is_peak.shape[2], 1, height - 1 - is_peak.shape[1])
        )
        counts = is_peak.flatten(1).cumsum(1, dtype=torch.int32)
        ranks = torch.arange(1, self.max_peaks + 1, device=x.device, dtype=torch.int32)
        cells = torch.searchsorted(counts, ranks.repeat(len(maps), 1))
        peaks = self._refined(x, cells).where((ranks <= counts[:, -1:])[..., None], 0)
        heads = F.pad(counts[:, -1:, None].to(x.dtype), (0, 2))
        return torch.cat([heads, peaks], 1).unflatten(0, (-1, self.num_parts))

    def _refined(self, x: Tensor, cells: Tensor) -> Tensor:
        """Each peak's centre of mass, and its score.

        The fork bounds the rows by the width, so that near the foot it reads on into the next map.
        """
        (height, width), values = x.shape[2:], x.flatten()
        steps = torch.arange(-_REACH, _REACH + 1, device=x.device)
        rows = (cells // width)[..., None, None] + steps[:, None]
        columns = (cells % width)[..., None, None] + steps
        starts = torch.arange(len(cells), device=x.device) * (height * width)
        places = starts[:, None, None, None] + rows * width + columns
        counted = (rows > 0) & (rows < width) & (columns > 0) & (columns < width)
        window = values[places.clamp(0, len(values) - 1)]
        mass = window.clamp(min=0).where(counted & (places < len(values)), 0)
        centre = [(mass * at).sum((2, 3)) / mass.sum((2, 3)) for at in (columns, rows)]
        return torch.stack([*centre, window[..., _REACH, _REACH]], 2)


@fork_layer("Maximum", lambda spec: len(spec.bottom) == 1)
class Peak(NoBackward):
    """OpenPose's. (x, y, value) of each map's first maximum, or (0, 0, FLT_MIN) if that is more."""

    allows_in_place = False
    discrete_tops = (0,)

    def reshape(self, x: Shape) -> list[Shape]:
        _require_maps(x)
        return [(*x[:2], 1, 3)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        values, cells = x.where(x > _FLT_MIN, _FLT_MIN).flatten(2).max(2, keepdim=True)
        place = [(cells % x.shape[3]).to(x.dtype), (cells // x.shape[3]).to(x.dtype)]
        return torch.stack([*place, values], 3)
