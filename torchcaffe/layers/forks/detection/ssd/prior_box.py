"""PriorBox and PriorBoxClustered."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf, sqrt
from typing import Any

import torch
from torch import Tensor

from .....core.shapes import Shape, show
from .....errors import DefinitionError, ShapeError, UnsupportedError
from .....formats.schema import Message, enum_name
from .....kernels.modes import is_exporting
from ....base import Diffs, Layer
from ....context import Context
from ....forms import Form
from ....plain import ssd as plain
from ....registry import fork_layer

Pair = tuple[float, float]  # across, then down

# FaceBoxes repeats the squares of these two sizes, moved by so many pixels along each axis.
_FACEBOXES_MOVES = {32: [-16.0, -8.0, 0.0, 8.0], 64: [-16.0, 0.0]}


@dataclass(frozen=True)
class Priors:
    """What a PriorBox puts on each cell of a feature map."""

    sizes: tuple[Pair, ...]
    offsets: tuple[Pair, ...]
    variance: tuple[float, ...]
    clip: bool
    step: Pair | None
    image: Pair | None
    shifts: tuple[Pair, ...] = ()  # in pixels, for each size

    def arguments(self) -> tuple[Any, ...]:
        """Those of the plain module, which are also its function's."""
        lists = map(list, (self.sizes, self.offsets, self.variance))
        return *lists, self.clip, self.step, self.image, list(self.shifts) or None


@lru_cache(maxsize=32)
def _laid_out(
    priors: Priors, cells: Shape, picture: Shape, dtype: torch.dtype, device: torch.device
) -> Tensor:
    features, image = (
        torch.empty(0, 0, *sides, dtype=dtype, device=device) for sides in (cells, picture)
    )
    boxes: Tensor = plain.prior_boxes(features, image, *priors.arguments())
    return boxes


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
        layout = enum_name(settings, "layout")
        image = _pair(settings, "img_size", "img_w", "img_h")
        shifts: tuple[Pair, ...] = ()
        sizes = _listed_sizes(settings)
        if not sizes:
            sizes, shifts = _derived_sizes(settings, whole=not opencv and layout != "TEXTBOXES")
        self.priors = Priors(
            sizes,
            _offsets(settings),
            _variance(settings),
            settings.clip if settings.HasField("clip") else opencv or layout == "TEXTBOXES",
            _pair(settings, "step", "step_w", "step_h"),
            None if self.follows_opencv else image,
            shifts,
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
        if torch.compiler.is_compiling() or is_exporting() or type(features) is not Tensor:
            boxes: Tensor = plain.prior_boxes(features, image, *self.priors.arguments())
            return boxes
        arguments = (features.shape[2:], image.shape[2:], features.dtype, features.device)
        return _laid_out(self.priors, *arguments).clone()

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return None

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.PriorBox(*self.priors.arguments())

    def describe(self) -> dict[str, object]:
        return {name: value for name, value in vars(self.priors).items() if value}


@fork_layer("PriorBoxClustered", block="prior_box_param")
class PriorBoxClustered(PriorBox):
    """Intel's default boxes, whose widths and heights are listed."""

    def __init__(self, spec: Message) -> None:
        settings = spec.prior_box_param
        if not settings.width or not all(side > 0 for side in (*settings.width, *settings.height)):
            raise DefinitionError("give at least one width, and only widths and heights above 0")
        self.priors = Priors(
            _paired_sizes(settings),
            _offsets(settings),
            _variance(settings),
            settings.clip,
            _pair(settings, "step", "step_w", "step_h"),
            _pair(settings, "img_size", "img_w", "img_h"),
        )


def _derived_sizes(settings: Message, whole: bool) -> tuple[tuple[Pair, ...], tuple[Pair, ...]]:
    """The sizes of a cell's boxes, and their shifts if any has one."""
    smallest, largest = list(settings.min_size), list(settings.max_size)
    if not smallest or not all(0 < size < 2**31 for size in (*smallest, *largest)):
        raise DefinitionError("give at least one min_size, and only sizes above 0")
    if len(largest) not in (0, len(smallest)):
        raise DefinitionError("give one max_size for each min_size, or none")
    if any(large <= small for small, large in zip(smallest, largest, strict=False)):
        raise DefinitionError("each max_size must be above its min_size")
    if whole:  # prior_box_layer.cpp holds both in ints
        smallest, largest = list(map(int, smallest)), list(map(int, largest))
    ratios, is_dense = _aspect_ratios(settings), enum_name(settings, "layout") == "FACEBOXES"
    sizes: list[Pair] = []
    shifts: list[Pair] = []
    for index, side in enumerate(smallest):
        moves = _FACEBOXES_MOVES.get(side, [0.0]) if is_dense else [0.0]
        square = float(side - 1 if is_dense else side)
        others = [(sqrt(side * largest[index]),) * 2] if largest else []
        others += [(side * sqrt(ratio), side / sqrt(ratio)) for ratio in ratios]
        sizes += [(square, square)] * len(moves) ** 2 + others
        shifts += [(across, down) for down in moves for across in moves]
        shifts += [(0.0, 0.0)] * len(others)
    return tuple(sizes), tuple(shifts) if any(map(any, shifts)) else ()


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
    sizes = _paired_sizes(settings)
    if sizes and (settings.min_size or settings.max_size or _aspect_ratios(settings)):
        raise DefinitionError("give width and height, or min_size, max_size and aspect_ratio")
    return sizes


def _paired_sizes(settings: Message) -> tuple[Pair, ...]:
    if len(settings.width) != len(settings.height):
        raise DefinitionError("give one height for each width")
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
    offsets = tuple(zip(across, down, strict=True)) or ((settings.offset, settings.offset),)
    if settings.denser_prior_boxes or enum_name(settings, "layout") == "TEXTBOXES":
        return (*offsets, (offsets[0][0], 1.0))  # each box again, on its cell's lower edge
    return offsets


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
        float(getattr(settings, across if apart else both)),
        float(getattr(settings, down if apart else both)),
    )
    if (apart and settings.HasField(both)) or not min(pair) > 0:
        raise DefinitionError(f"give either {both}, or both {down} and {across}, above 0")
    return pair
