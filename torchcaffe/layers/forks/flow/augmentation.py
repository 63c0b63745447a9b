"""FlowNet's DataAugmentation, as deploy nets use it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats import StoredBlob
from ....formats.schema import Message, given
from ...base import Param, Tops
from ...context import Context
from ...forms import Form, holding
from ...plain import flow as plain
from ...registry import fork_layer
from .no_backward import NoBackward


@fork_layer("DataAugmentation", block="augmentation_param")
class DataAugmentation(NoBackward):
    """Crops the centre, and subtracts `mean`, or that of its first `recompute_mean` batches."""

    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.augmentation_param
        self.crop: Shape = ()
        if len(given(settings, "crop_height", "crop_width")) == 2:
            self.crop = settings.crop_height, settings.crop_width
            if not all(self.crop):
                raise DefinitionError("crop_height and crop_width must be above 0")
        self.recompute_mean: int = settings.recompute_mean
        self.mean_per_pixel: bool = settings.mean_per_pixel
        is_used = len(settings.mean) == 3 and not (self.recompute_mean or self.mean_per_pixel)
        self.mean = tuple(settings.mean) if is_used else ()
        self._ignores_mean = bool(settings.mean) and not is_used

    def setup(self, x: Shape) -> list[Param]:
        require_axes(x, 4)
        self._pixels = (1, x[1], *(self.crop or x[2:]))
        shapes = {
            "iterations": (1, 1, 1, 1),
            "pixel_mean": self._pixels,
            "channel_mean": (1, x[1], 1, 1),
        }
        kept = shapes.items() if self.recompute_mean else ()
        return [Param(name, shape, learned=False, multiplier=0) for name, shape in kept]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [stored[1] if len(stored.get(1, ())) == 4 else (1, 3, 1, 1)]

    def caution(self, x: Shape) -> str | None:
        if not self._ignores_mean:
            return None
        return (
            "as in its fork, it subtracts 'mean' only if that has 3 values, with "
            "mean_per_pixel: false and no recompute_mean"
        )

    def arrange_stored(self, stored: dict[int, StoredBlob]) -> dict[int, StoredBlob]:
        """The fork takes means that were learned at another size."""
        if not self.recompute_mean:
            return {}
        if sorted(stored) != [0, 1, 2] or stored[1].data.shape[:-2] != self._pixels[:2]:
            return stored
        pixels, channels = stored[1].data, stored[2].data
        if not self.mean_per_pixel:
            pixels = np.zeros(self._pixels, pixels.dtype)
        else:
            channels = pixels.mean((2, 3), keepdims=True)
            if pixels.shape != self._pixels:
                pixels = np.broadcast_to(channels, self._pixels).copy()
        return {0: stored[0], 1: StoredBlob(pixels), 2: StoredBlob(channels)}

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        if self.crop and any(n < max(c, 2) for n, c in zip(x[2:], self.crop, strict=True)):
            raise ShapeError(f"shape {show(x)} is too small for a crop of {show(self.crop)}")
        top = (*x[:2], *(self.crop or x[2:]))
        axes = slice(1, 4 if self.mean_per_pixel else 2)
        wanted = self._pixels if self.recompute_mean else (1, len(self.mean)) if self.mean else top
        if top[axes] != wanted[axes] or not count(x):
            raise ShapeError(f"its mean is for {show(wanted[axes])}, but the bottom is {show(x)}")
        return [top]

    def forward(self, ctx: Context, x: Tensor, *learned: Tensor) -> Tops:
        return self._centred(
            ctx, plain.crop_centre(x, list(self.crop)) if self.crop else x, learned
        )

    def _centred(self, ctx: Context, x: Tensor, learned: Sequence[Tensor]) -> Tensor:
        if not learned:
            return x - x.new_tensor(self.mean or (0,)).view(-1, 1, 1)
        # The fork learns in either phase.
        iterations, pixels, channels = learned
        iterations, batch = iterations + 1, x.mean(0, keepdim=True)
        if batch.shape != pixels.shape:
            batch = batch.mean((2, 3), keepdim=True)
        is_learning = iterations <= self.recompute_mean
        pixels = torch.where(is_learning, pixels + (batch - pixels) / iterations, pixels)
        channels = torch.where(is_learning, pixels.mean((2, 3), keepdim=True), channels)
        ctx.new_state = iterations, pixels, channels
        return x - (pixels if self.mean_per_pixel else channels)

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        for kept, new in zip(params, state, strict=True):
            kept.copy_(new)
        return ()

    def as_torch(self, bottoms: Sequence[Shape], *learned: Tensor) -> Form | None:
        crop = self.crop or (0, 0)
        if not learned:
            mean = torch.tensor(self.mean or (0.0,)).view(-1, 1, 1)
        elif learned[0].is_meta or learned[0].item() >= self.recompute_mean:
            mean = learned[1 if self.mean_per_pixel else 2]
        else:
            return None  # it is still learning its mean
        return holding(plain.CropAndCentre((crop[0], crop[1]), tuple(mean.shape)), mean=mean)

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        if not self.recompute_mean:
            return []
        mean = module.get_buffer("mean")
        iterations = mean.new_full((1,), self.recompute_mean)
        return [iterations, mean.expand(self._pixels), mean.mean((2, 3))]
