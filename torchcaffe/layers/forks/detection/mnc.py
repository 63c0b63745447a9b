"""MNC's ROIWarping, MaskResize, MaskPooling and weighted loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape, count, legacy_shape, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Diffs, Layer
from ...context import Context
from ...forms import Form
from ...plain import detection as plain
from ...plain.detection import bin_edges, round_as_c
from ...registry import fork_layer
from ...stock.loss import Loss
from ..choices import StoredBlobs, fork_clue, fork_option
from .rois import PoolsRegions, read_rois
from .sampling import Taps, linear_taps, sample, spread


@fork_layer("ROIWarping", block="roi_warping_param")
class ROIWarping(PoolsRegions):
    """Samples each bin's first corner, in a region of whole cells. The regions get a gradient."""

    reads_inputs = True

    def __init__(self, spec: Message) -> None:
        self._read_bins(spec.roi_warping_param)

    def forward(self, ctx: Context, x: Tensor, rois: Tensor) -> Tensor:
        images, corners = read_rois(rois, x.shape[0])
        rows, columns = self._axes(corners, x.shape)
        return images.flag(sample(x, images.safe, rows.taps, columns.taps))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, rois = ctx.inputs
        images, corners = read_rois(rois, x.shape[0])
        rows, columns = self._axes(corners, x.shape)
        dx = drois = None
        if ctx.needs[0]:
            dx = spread(g, x.shape, images.safe, rows.searched(), columns.searched())
        if ctx.needs[1]:
            across = g * sample(x, images.safe, rows.inner(), columns.slopes())
            down = g * sample(x, images.safe, rows.slopes(), columns.inner())
            x1, x2 = columns.to_ends(across.sum((1, 2)))
            y1, y2 = rows.to_ends(down.sum((1, 3)))
            drois = torch.stack([torch.zeros_like(x1), x1, y1, x2, y2], 1) * self.spatial_scale
            drois = drois.view(rois.shape)
        return dx, drois

    def _axes(self, corners: Tensor, x: Shape) -> tuple["_Axis", "_Axis"]:
        x1, y1, x2, y2 = round_as_c(corners * self.spatial_scale).unbind(1)
        return _Axis(y1, y2, self.pooled_h, x[2]), _Axis(x1, x2, self.pooled_w, x[3])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.ROIWarping(self.bins, self.spatial_scale)


class _Axis:
    """The samples of every region along its rows, or along its columns.

    The fork's backward takes a region to be one cell longer than its forward does.
    """

    def __init__(self, start: Tensor, end: Tensor, bins: int, length: int) -> None:
        self._start, self._end, self._bins = start[:, None], end[:, None], bins
        self._longer = (self._end - self._start + 1).clamp(min=1)
        positions = self._start + bin_edges((end - start).clamp(min=0), bins)[:, :-1]
        self._offsets = positions.clamp(0, length - 1) - self._start
        self.taps = linear_taps(positions, length)

    def searched(self) -> Taps:
        """A cell gets gradient only from the bins in which the fork looks for it."""
        offset = self.taps.cells - self._start[..., None]
        size = bin_edges(self._longer[:, 0], self._bins)[:, 1:2, None]
        bins = torch.arange(self._bins, device=offset.device)[:, None]
        near = (bins >= ((offset - 1) / size - 1).floor()) & (bins < ((offset + 1) / size).ceil())
        return self.taps.only(near & (offset >= 0) & (self.taps.cells <= self._end[..., None]))

    def inner(self) -> Taps:
        """The samples that do not lie on the last cell."""
        return self.taps.only(self.taps.cells[..., :1] < self.taps.cells[..., 1:])

    def slopes(self) -> Taps:
        cells, weights = self.inner()
        return Taps(cells, weights.new_tensor([-1, 1]).expand_as(weights))

    def to_ends(self, diffs: Tensor) -> tuple[Tensor, Tensor]:
        """From the diffs of the samples' positions, those of the start and of the end."""
        share = (self._offsets / self._longer).to(diffs.dtype)
        return (diffs * (1 - share)).sum(1), (diffs * share).sum(1)


@fork_layer("MaskResize", block="mask_resize_param")
class MaskResize(Layer):
    """Bilinear resizing, with the first corners aligned."""

    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.mask_resize_param
        self.size: tuple[int, int] = settings.output_height, settings.output_width
        if not all(self.size):
            raise DefinitionError("output_height and output_width must be above 0")

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        if not count(x[1:]):
            raise ShapeError(f"there is nothing to resize in shape {show(x)}")
        return [(*x[:2], *self.size)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        images = torch.arange(x.shape[0], device=x.device)
        return sample(x, images, *(self._taps(images, x.shape, axis)[0] for axis in (0, 1)))

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        images, searched = torch.arange(g.shape[0], device=g.device), []
        for axis in (0, 1):
            # The fork looks for each cell in two outputs only, which misses some.
            taps, step = self._taps(images, ctx.shapes[0], axis)
            outputs = torch.arange(self.size[axis], device=g.device)[:, None]
            past = outputs - (taps.cells / step).floor()
            searched.append(taps.only((past == 0) | (past == 1)))
        return spread(g, ctx.shapes[0], images, *searched)

    def _taps(self, images: Tensor, x: Shape, axis: int) -> tuple[Taps, Tensor]:
        edges = bin_edges(torch.full_like(images, x[2 + axis]), self.size[axis])
        return linear_taps(edges[:, :-1], x[2 + axis]), edges[:, 1:2, None]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.MaskResize(self.size)


@fork_layer("MaskPooling")
class MaskPooling(Layer):
    """Multiplies each channel by a mask."""

    bottom_count = (2, 2)
    reads_inputs = True
    allows_in_place = False

    def reshape(self, x: Shape, masks: Shape) -> list[Shape]:
        require_axes(x, 4)
        if legacy_shape(masks) != (x[0], 1, *x[2:]):
            wanted = show((x[0], 1, *x[2:]))
            raise ShapeError(f"the masks must have shape {wanted}, but have {show(masks)}")
        return [x]

    def forward(self, ctx: Context, x: Tensor, masks: Tensor) -> Tensor:
        return x * masks.reshape(legacy_shape(masks.shape))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, masks = ctx.inputs
        dx = g * masks.reshape(legacy_shape(masks.shape)) if ctx.needs[0] else None
        return dx, (g * x).sum(1).reshape(masks.shape) if ctx.needs[1] else None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        return (lambda x, masks: x * masks) if len(bottoms[1]) == 4 else None


@fork_option(
    "mnc_loss", "SigmoidCrossEntropyLoss divides by the sum of its third bottom, as in MNC"
)
def _mnc_loss(layer: Message) -> None:
    if layer.type == "SigmoidCrossEntropyLoss" and len(layer.bottom) == 3:
        layer.loss_param.by_weight_sum = True


@fork_clue("MaskPooling", "ROIWarping")
def _mark_mask_losses(net: Message, stored: StoredBlobs) -> None:
    for layer in net.layer:
        _mnc_loss(layer)


@fork_layer("SigmoidCrossEntropyLoss", lambda spec: spec.loss_param.by_weight_sum)
class MaskLoss(Loss):
    """MNC's: a mean of cross-entropies, weighted by a third bottom. Without any weight it is 0."""

    bottom_count = (3, 3)
    unforced_bottoms = (1, 2)

    def reshape(self, x: Shape, targets: Shape, weights: Shape) -> list[Shape]:
        self._require_same_batch(x, targets)
        if not count(x) == count(targets) == count(weights):
            listed = ", ".join(map(show, (x, targets, weights)))
            raise ShapeError(f"the bottoms must have one count, but have {listed}")
        return [()]

    def forward(self, ctx: Context, x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        targets, total = targets.reshape_as(x), weights.sum()
        shares = weights.reshape_as(x) / torch.where(total > 0, total, 1)
        ctx.save((x.sigmoid() - targets) * shares)
        return -((F.logsigmoid(x) - x * (1 - targets)) * shares).sum()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return [ctx.saved[0] * g]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.MaskLoss()
