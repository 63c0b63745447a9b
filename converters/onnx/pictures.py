"""The rule for what `torchcaffe.transform` gives."""

from typing import Any

import torch
import torch.nn.functional as F

from torchcaffe.errors import ConversionError
from torchcaffe.preprocessing import Transform
from torchcaffe.preprocessing.geometry import Geometry
from torchcaffe.preprocessing.means import fitted

from .graph import Unwritable
from .values import Value, graph, module_rule


@module_rule(Transform)
def _prepare(module: Transform, planes: Any) -> Any:
    settings, geometry = module.settings, module.settings.geometry
    if planes.ndim != 4 or planes.dims[1] != settings.channels:
        raise Unwritable("only a batch with the net's channels, on axis 1, has a rule")
    levels = (planes.transpose(2, 3) if settings.transpose else planes).float()
    if planes.dtype != torch.uint8 and settings.input_range is not None:
        levels = levels * (255 / settings.input_range)
    if geometry.resize:
        size = _resized(geometry, *levels.shape[2:])
        try:
            levels = F.interpolate(levels, size, mode="bilinear", antialias=geometry.antialias)
        except Unwritable as error:
            raise ConversionError(
                f"{error}, not {graph().opset}; or give transform antialias=False (--no-antialias)"
            ) from None
    for axis, kept in enumerate(geometry.crop or (), 2):
        start = (levels.size(axis) - kept) // 2
        if isinstance(start, Value):  # unlike a Slice, this fails on a picture that is too small
            levels = levels.index_select(axis, start.clamp(min=0) + torch.arange(kept))
        else:
            levels = levels.narrow(axis, start, kept)
    if settings.channels == 3 and settings.channel_order != settings.input_order:
        levels = levels.index_select(1, torch.tensor([2, 1, 0]))
    mean = module.mean if module.mean[0].numel() == 1 else fitted(module.mean, *levels.shape[2:])
    levels = levels - mean if mean.any() else levels
    return levels * module.scale if (module.scale != 1).any() else levels


def _resized(geometry: Geometry, height: Any, width: Any) -> Any:
    if not (geometry.resize and geometry.keeps_aspect and isinstance(height, Value)):
        return geometry.resized_size(height, width)
    rows, columns = geometry.resize
    sizes: Any = [height, width]
    new = [(sizes[0] * columns // width).clamp(rows), (width * rows // height).clamp(columns)]
    if geometry.unless_within:
        shorter, (least, most) = torch.minimum(*sizes), geometry.unless_within
        stays = (shorter >= least) & (shorter <= most)
        return [torch.where(stays, old, other) for old, other in zip(sizes, new, strict=True)]
    return new
