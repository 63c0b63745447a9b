"""The two meanings of ROIAlign: Cascade R-CNN's, and Detectron's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape
from ....errors import ConversionError, UnsupportedError
from ....formats.schema import Message
from ....kernels.modes import is_exporting
from ...base import Diffs
from ...context import Context
from ...forms import Form
from ...plain import detection as plain
from ...plain.detection import bin_edges
from ...registry import fork_layer
from .rois import PoolsRegions, padded, read_rois
from .sampling import Taps, linear_taps, sample, spread


class _Aligns(PoolsRegions):
    def _taps(self, corners: Tensor, height: int, width: int) -> tuple[Taps, Taps]:
        raise NotImplementedError

    def forward(self, ctx: Context, x: Tensor, rois: Tensor) -> Tensor:
        images, corners = read_rois(rois, x.shape[0])
        rows, columns = self._taps(corners, x.shape[2], x.shape[3])
        ctx.save(images.safe, *rows, *columns, constant=True)
        return images.flag(sample(x, images.safe, rows, columns))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        if not ctx.needs[0]:
            return None
        images, *taps = ctx.saved
        return spread(g, ctx.shapes[0], images, Taps(*taps[:2]), Taps(*taps[2:])), None


@fork_layer("ROIAlign", block="roi_pooling_param")
class ROIAlign(_Aligns):
    """Cascade R-CNN's: samples the corners of the bins, so its top is one larger each way."""

    def __init__(self, spec: Message) -> None:
        self._read_bins(spec.roi_pooling_param)
        self.pad_ratio: float = spec.roi_pooling_param.pad_ratio
        self._is_certain: bool = spec.roi_pooling_param.HasField("pad_ratio")

    def reshape(self, x: Shape, rois: Shape, *others: Shape) -> list[Shape]:
        return [(*super().reshape(x, rois)[0][:2], self.pooled_h + 1, self.pooled_w + 1)]

    def caution(self, *bottoms: Shape) -> str | None:
        if self._is_certain:
            return None
        return (
            f"it runs as in Cascade R-CNN, with a top of {self.pooled_h + 1} by "
            f"{self.pooled_w + 1}; pad_ratio: 0 confirms that. Other forks differ: for "
            "Detectron's rule, write roi_align_param with a sampling_ratio"
        )

    def _taps(self, corners: Tensor, height: int, width: int) -> tuple[Taps, Taps]:
        x1, y1, x2, y2 = (padded(corners, self.pad_ratio) * self.spatial_scale - 0.5).unbind(1)
        rows = linear_taps(y1[:, None] + bin_edges(y2 - y1, self.pooled_h), height)
        columns = linear_taps(x1[:, None] + bin_edges(x2 - x1, self.pooled_w), width)
        return rows.only(((x2 > x1) & (y2 > y1))[:, None, None]), columns

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.CornerROIAlign(self.bins, self.spatial_scale, self.pad_ratio)


@fork_layer("ROIAlign", lambda spec: spec.HasField("roi_align_param"), block="roi_align_param")
class DetectronROIAlign(_Aligns):
    """Detectron's: the mean of `sampling_ratio`² samples in each bin; below 1, of one a cell."""

    def __init__(self, spec: Message) -> None:
        settings = spec.roi_align_param
        self._read_bins(settings)
        if not settings.HasField("sampling_ratio"):
            raise UnsupportedError(
                "the forks that have roi_align_param sample in different ways, and some take a "
                "maximum. If yours follows Detectron, give its sampling_ratio"
            )
        if settings.roi_end_mode:
            raise UnsupportedError("only roi_end_mode 0 is supported")
        self.sampling_ratio: int = max(settings.sampling_ratio, 0)

    def _taps(self, corners: Tensor, height: int, width: int) -> tuple[Taps, Taps]:
        x1, y1, x2, y2 = (corners * self.spatial_scale).unbind(1)
        return self._along(y1, y2, self.pooled_h, height), self._along(x1, x2, self.pooled_w, width)

    def _along(self, start: Tensor, end: Tensor, bins: int, length: int) -> Taps:
        edges = bin_edges((end - start).clamp(min=1), bins)[:, :, None]
        size = edges[:, 1:2]
        samples = torch.full_like(size, self.sampling_ratio) if self.sampling_ratio else size.ceil()
        steps = torch.arange(self.sampling_ratio or _most(samples), device=start.device)
        positions = start[:, None, None] + edges[:, :-1] + (steps + 0.5) * size / samples
        cells, weights = linear_taps(positions, length, margin=1).only((steps < samples)[..., None])
        return Taps(cells.flatten(2), weights.flatten(2) / samples)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        if not self.sampling_ratio:
            return None
        return plain.MeanROIAlign(self.bins, self.spatial_scale, self.sampling_ratio)


def _most(samples: Tensor) -> int:
    if is_exporting():
        raise ConversionError(
            "the number of its samples depends on the values, so it cannot be exported; give a "
            "sampling_ratio above 0"
        )
    return 1 if samples.is_meta or not len(samples) else int(samples.nan_to_num(1, 1).max())
