"""PriorBox."""

from dataclasses import dataclass
from functools import lru_cache
from math import inf, sqrt

import torch
from torch import Tensor

from .....core.shapes import Shape, show
from .....errors import DefinitionError, ShapeError, UnsupportedError
from .....formats.schema import Message
from .....kernels.modes import is_exporting
from ....base import Diffs, Layer
from ....context import Context
from ....registry import fork_layer

Pair = tuple[float, float]  # across, then down


@dataclass(frozen=True)
class Priors:
    """What a PriorBox puts on each cell of a feature map."""

    sizes: tuple[Pair, ...]
    offsets: tuple[Pair, ...]
    variance: tuple[float, ...]
    clip: bool
    step: Pair | None
    image: Pair | None

    def lay_out(
        self, cells: Shape, picture: Shape, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """The top, for a map and a picture of those heights and widths."""
        wide = torch.promote_types(dtype, torch.float32)
        # A row for each of a cell's boxes.
        rows = [(*offset, *size) for size in self.sizes for offset in self.offsets]
        boxes = torch.tensor(rows, dtype=wide, device=device)
        edges = []
        for axis in (0, 1):
            count = cells[1 - axis]
            extent = boxes.new_ones(1) * (self.image[axis] if self.image else picture[1 - axis])
            step = self.step[axis] if self.step else extent / count
            indices = torch.arange(count, dtype=wide, device=device)
            centres = (indices[:, None] + boxes[:, axis]) * step
            for side in (-0.5, 0.5):
                edge = (centres + side * boxes[:, 2 + axis]) / extent
                edges.append(edge.unsqueeze(axis).expand(*cells, -1))
        left, right, top, bottom = edges
        corners = torch.stack([left, top, right, bottom], 3)
        corners = corners.clamp(0, 1) if self.clip else corners
        variances = torch.tensor(self.variance, dtype=wide, device=device).expand_as(corners)
        return torch.stack([corners, variances]).reshape(1, 2, -1).to(dtype)


_laid_out = lru_cache(maxsize=32)(Priors.lay_out)


@fork_layer("PriorBox", block="prior_box_param")
class PriorBox(Layer):
    """SSD's default boxes for each cell of the first bottom, as fractions of the second's size."""

    bottom_count = (2, 2)
    constant_tops = (0,)
    allows_in_place = reads_values = False
    makes_new_top = True

    # OpenCV keeps the fractions of sizes, clips unless told not to, and always measures the image.
    follows_opencv = False

    def __init__(self, spec: Message) -> None:
        settings = spec.prior_box_param
        # A file with these fields runs nowhere else.
        opencv = self.follows_opencv or any(
            getattr(settings, name) for name in ("width", "height", "offset_h", "offset_w")
        )
        image = _pair(settings, "img_size", "img_w", "img_h")
        self.priors = Priors(
            _listed_sizes(settings) or _derived_sizes(settings, whole=not opencv),
            _offsets(settings),
            _variance(settings),
            settings.clip if settings.HasField("clip") else opencv,
            _pair(settings, "step", "step_w", "step_h"),
            None if self.follows_opencv else image,
        )

    def reshape(self, features: Shape, image: Shape) -> list[Shape]:
        if len(features) != 4 or (len(image) != 4 and not self.priors.image):
            raise ShapeError(
                f"the feature map and the image must have 4 axes, but are {show(features)} and "
                f"{show(image)}"
            )
        per_cell = len(self.priors.sizes) * len(self.priors.offsets)
        return [(1, 2, features[2] * features[3] * per_cell * 4)]

    def forward(self, ctx: Context, features: Tensor, image: Tensor) -> Tensor:
        arguments = (features.shape[2:], image.shape[2:], features.dtype, features.device)
        if torch.compiler.is_compiling() or is_exporting() or type(features) is not Tensor:
            return self.priors.lay_out(*arguments)
        return _laid_out(self.priors, *arguments).clone()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return None

    def describe(self) -> dict[str, object]:
        return {name: value for name, value in vars(self.priors).items() if value}


def _derived_sizes(settings: Message, whole: bool) -> tuple[Pair, ...]:
    smallest, largest = list(settings.min_size), list(settings.max_size)
    if not smallest or not all(0 < size < 2**31 for size in (*smallest, *largest)):
        raise DefinitionError("give at least one min_size, and only sizes above 0")
    if len(largest) not in (0, len(smallest)):
        raise DefinitionError("give one max_size for each min_size, or none")
    if any(large <= small for small, large in zip(smallest, largest, strict=False)):
        raise DefinitionError("each max_size must be above its min_size")
    if whole:  # prior_box_layer.cpp holds both in ints
        smallest, largest = list(map(int, smallest)), list(map(int, largest))
    ratios, sizes = _aspect_ratios(settings), []
    for index, side in enumerate(smallest):
        squares = [side, sqrt(side * largest[index])] if largest else [side]
        sizes += [(float(square), float(square)) for square in squares]
        sizes += [(side * sqrt(ratio), side / sqrt(ratio)) for ratio in ratios]
    return tuple(sizes)


def _aspect_ratios(settings: Message) -> list[float]:
    """Those other than 1."""
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        if not 0 < ratio < inf:
            raise DefinitionError("each aspect_ratio must be finite and above 0")
        if all(abs(ratio - earlier) >= 1e-6 for earlier in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    return ratios[1:]


def _listed_sizes(settings: Message) -> tuple[Pair, ...]:
    if len(settings.width) != len(settings.height):
        raise DefinitionError("give one height for each width")
    if settings.width and (settings.min_size or settings.max_size or _aspect_ratios(settings)):
        raise DefinitionError("give width and height, or min_size, max_size and aspect_ratio")
    return tuple(zip(settings.width, settings.height, strict=True))


def _offsets(settings: Message) -> tuple[Pair, ...]:
    across, down = settings.offset_w, settings.offset_h
    if len(across) != len(down) or (across and settings.HasField("offset")):
        raise DefinitionError("give offset, or one offset_h for each offset_w")
    if len(across) > 2:
        raise UnsupportedError(
            "more than two of offset_h and offset_w are not supported: OpenCV, which defines "
            "them, then leaves part of the top unwritten"
        )
    return tuple(zip(across, down, strict=True)) or ((settings.offset, settings.offset),)


def _variance(settings: Message) -> tuple[float, ...]:
    variance = tuple(settings.variance) or (0.1,)
    if len(variance) not in (1, 4) or not all(value > 0 for value in variance):
        raise DefinitionError("give one variance, four or none, all above 0")
    return variance * (4 // len(variance))


def _pair(settings: Message, both: str, across: str, down: str) -> Pair | None:
    apart = settings.HasField(across) or settings.HasField(down)
    if not (apart or settings.HasField(both)):
        return None
    pair = (
        getattr(settings, across if apart else both),
        getattr(settings, down if apart else both),
    )
    if (apart and settings.HasField(both)) or not min(pair) > 0:
        raise DefinitionError(f"give either {both}, or both {down} and {across}, above 0")
    return pair
