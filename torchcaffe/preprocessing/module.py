"""The module that `transform` returns."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.shapes import show
from ..errors import ShapeError, printable
from .geometry import Geometry
from .means import fitted, listing
from .pictures import as_levels, as_planes, with_colours


@dataclass(frozen=True)
class Settings:
    """All of a Transform but its tensors."""

    channels: int
    channel_order: str
    geometry: Geometry
    transpose: bool
    input_range: float | None
    input_order: str
    origin: str  # the data layer that gave the defaults
    mean_origin: str
    mean_file: Path | None


class Transform(nn.Module):
    """Turns pictures into a net's input. `torchcaffe.transform` makes one.

    A path, a PIL image, an array or a tensor gives (C, H, W). A list of them, or an array or a
    tensor with a batch axis, gives (N, C, H, W).
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, settings: Settings, mean: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, pictures: Any) -> Tensor:
        """Resize, crop, order the colours, and give `(pixel - mean) * scale`."""
        if not isinstance(pictures, list | tuple):
            return self._prepare(pictures)
        parts = [self._prepare(picture) for picture in pictures]
        if len(shapes := {part.shape[-3:] for part in parts}) != 1:
            raise ShapeError(
                "a batch needs pictures of one size, but has "
                f"{', '.join(map(show, sorted(shapes))) or 'none'}; resize or crop them"
            )
        return torch.cat([part if part.dim() == 4 else part[None] for part in parts])

    def inverse(self, blob: Tensor) -> Tensor:
        """The picture that a blob stands for, as floats with the channels first.

        It has `input_order` and `input_range`, so by default RGB from 0 to 255. It keeps the blob's
        size, and is neither rounded nor clipped.
        """
        settings = self.settings
        if blob.dim() not in (3, 4) or blob.shape[-3] != settings.channels:
            raise ShapeError(
                f"shape {show(blob.shape)} is not that of an input with {settings.channels} "
                "channel(s), before its height and width"
            )
        blob = blob.to(torch.promote_types(blob.dtype, torch.float32))
        levels = blob / self.scale.to(blob) + fitted(self.mean, *blob.shape[-2:]).to(blob)
        levels = with_colours(
            levels, settings.channel_order, settings.channels, settings.input_order
        )
        levels = levels.mT if settings.transpose else levels
        return levels if settings.input_range is None else levels * (settings.input_range / 255)

    def describe(self) -> str:
        """Its settings for pictures, on one line."""
        settings = self.settings
        colours = {1: "grey", 3: settings.channel_order}
        parts = [colours.get(settings.channels, f"{settings.channels} channels"), "0 to 255"]
        parts += ["transposed"] * settings.transpose + [str(settings.geometry)]
        parts.append(describe_arithmetic(self.mean, settings.mean_origin, self.scale))
        return printable(", ".join(parts) + (f"; by {settings.origin}" if settings.origin else ""))

    def extra_repr(self) -> str:
        white, order = self.settings.input_range or 255, self.settings.input_order
        takes = f"arrays and tensors in {order}, floats from 0 to {white:g}"
        return f"takes: {takes}\ngives: {self.describe()}"

    def _prepare(self, picture: Any) -> Tensor:
        try:
            return self._compute(picture)
        except ShapeError as error:
            if isinstance(picture, str | PathLike):
                raise ShapeError(f"{picture}: {error}") from None
            raise

    def _compute(self, picture: Any) -> Tensor:
        settings, geometry = self.settings, self.settings.geometry
        planes, order = as_planes(picture, settings.channels, settings.input_order)
        dtype = torch.float64 if planes.dtype == torch.float64 else self.mean.dtype
        as_caffe = geometry.resize is not None and not geometry.antialias
        as_caffe = as_caffe and planes.dtype == torch.uint8 and not isinstance(picture, Tensor)
        planes = planes.mT if settings.transpose else planes
        if as_caffe:
            planes = geometry.resized_bytes(planes, settings.transpose)
        if planes.is_cpu:
            planes = planes.to(self.mean.device)
        levels = as_levels(planes, settings.input_range, torch.promote_types(dtype, torch.float32))
        levels = geometry.cropped(levels if as_caffe else geometry.resized(levels))
        levels = with_colours(levels, order, settings.channels, settings.channel_order)
        mean = fitted(self.mean, *levels.shape[-2:]).to(levels)
        return ((levels - mean) * self.scale.to(levels)).to(dtype).contiguous()


def describe_arithmetic(mean: Tensor, origin: str, scale: Tensor) -> str:
    if mean.is_meta:
        return f"mean {show(mean.shape)}"
    words = listing(mean.flatten(1).mean(1).tolist())
    if mean.shape[1:] != (1, 1):
        words = "image {}x{} around {}".format(*mean.shape[1:], words)
    words += f" ({origin})" if origin else ""
    return f"mean {words}, scale {listing(scale.flatten().tolist())}"
