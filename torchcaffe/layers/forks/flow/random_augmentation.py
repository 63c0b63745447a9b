"""The layers with which FlowNet's training nets transform two pictures and their flow at random."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, given
from ...base import Param, Tops
from ...context import Context
from ...plain import flow as plain
from ...registry import fork_layer
from .augmentation import DataAugmentation
from .coefficients import (
    COLOUR_DRAWS,
    EIGEN_DRAWS,
    GENERATORS,
    NAMES,
    Draws,
    require_coefficients,
    to_crop,
    to_source,
    unpacked,
)
from .colours import recoloured
from .no_backward import NoBackward


def _read_schedule(spec: Message) -> tuple[float, float, float]:
    settings = spec.coeff_schedule_param
    if not settings.half_life > 0 or min(settings.initial_coeff, settings.final_coeff) < 0:
        raise DefinitionError("half_life must be above 0, and the schedule's coeffs not below")
    return settings.initial_coeff, settings.final_coeff, settings.half_life


def _strength(schedule: tuple[float, float, float], forwards: Tensor) -> Tensor:
    """What multiplies the spreads, in the forward of that number."""
    first, last, half_life = schedule
    return first + (last - first) * (2 * torch.sigmoid(1.0986 * forwards / half_life) - 1)


def _pixels(crop: Shape, like: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(size, device=like.device).to(like.dtype) for size in crop)
    return columns, rows[:, None]


def _is_random(spec: Message) -> bool:
    return (
        len(spec.bottom) > 1
        or len(spec.top) > 1
        or bool(given(spec.augmentation_param, *GENERATORS))
    )


@fork_layer("DataAugmentation", _is_random, block="coeff_schedule_param")
class RandomAugmentation(DataAugmentation):
    """With random geometry and colours. A second bottom gives the draws; a second top has them."""

    bottom_count = top_count = (1, 2)

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        settings = spec.augmentation_param
        self._draws, self._schedule = Draws(settings), _read_schedule(spec)
        self._bottoms, self._tops = len(spec.bottom), len(spec.top)
        self.max_multiplier: float = settings.max_multiplier
        self.chromatic_eigvec = tuple(settings.chromatic_eigvec)
        self._needs_colours = bool(given(settings, *COLOUR_DRAWS))
        if len(self.chromatic_eigvec) != 9 and given(settings, "chromatic_eigvec", *EIGEN_DRAWS):
            raise DefinitionError("give 9 values of chromatic_eigvec")
        if self._schedule[0] != self._schedule[1] and not self.recompute_mean:
            raise DefinitionError("its schedule needs recompute_mean, which counts the iterations")

    def setup(self, x: Shape, *blob: Shape) -> list[Param]:
        return super().setup(x)

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [*super().guess_bottoms(stored), (1, len(NAMES), 1, 1)][: self._bottoms]

    def caution(self, x: Shape, *blob: Shape) -> str | None:
        if not self.crop:
            return "as in its fork, it transforms nothing without crop_height and crop_width"
        return super().caution(x)

    def reshape(self, x: Shape, *blob: Shape) -> list[Shape]:
        (top,) = super().reshape(x)
        if self._needs_colours and x[1] != 3:
            raise ShapeError(f"changes of colour need 3 channels, but the bottom is {show(x)}")
        for shape in blob:
            require_coefficients(shape, x[0])
        return [top, *(blob or [(x[0], len(NAMES), 1, 1)])][: self._tops]

    def forward(self, ctx: Context, x: Tensor, *others: Tensor) -> Tops:
        learned, size = others[self._bottoms - 1 :], tuple(x.shape[2:])
        blob = others[0].clone() if self._bottoms > 1 else x.new_zeros(len(x), len(NAMES), 1, 1)
        if self.crop:
            if self._bottoms == 1 and (ctx.training or self._draws.in_test):
                forwards = learned[0].flatten() + 1 if learned else x.new_ones(1)
                strength = _strength(self._schedule, forwards)
                blob = self._draws.onto(blob.flatten(1), strength, self.crop, size, False)
                blob = blob[:, :, None, None]
            x = self._transformed(x, blob.flatten(1), size)
        return [self._centred(ctx, x, learned), blob][: self._tops]

    def _transformed(self, x: Tensor, blob: Tensor, size: Shape) -> Tensor:
        at = to_source(unpacked(blob, snap=True), *_pixels(self.crop, x), self.crop, size)
        inside = [p.nan_to_num().clamp(0, n - 1.05) for p, n in zip(at, size[::-1], strict=True)]
        crop = plain.warp(x, torch.stack(inside, 1), "fade", False)
        if x.shape[1] != 3:
            return crop
        return recoloured(crop, x, blob, self.chromatic_eigvec, self.max_multiplier)


@fork_layer("GenerateAugmentationParameters", block="augmentation_param")
class GenerateAugmentationParameters(NoBackward):
    """FlowNet's: draws the second picture's transformation, by `mode` on top of the first's."""

    bottom_count = (1, 3)
    allows_in_place = False

    def __init__(self, spec: Message) -> None:
        settings = spec.augmentation_param
        self._draws, self._schedule = Draws(settings), _read_schedule(spec)
        self.carries_state = self._schedule[0] != self._schedule[1]
        self.mode: str = settings.mode
        self._crop = settings.crop_height, settings.crop_width
        self._size = settings.bottomheight, settings.bottomwidth
        if self.mode not in ("add", "replace", "regenerate"):
            raise DefinitionError('its mode must be "add", "replace" or "regenerate"')
        if len(spec.bottom) == 2:
            raise DefinitionError("give one bottom, or the draws, a picture and its crop")

    def _sizes(self, first: Shape, *pictures: Shape) -> tuple[Shape, Shape]:
        if pictures:
            return pictures[1][2:], pictures[0][2:]
        return self._crop, first[2:] if count(first[2:]) > 1 else self._size

    def _starts_anew(self, first: Shape, *pictures: Shape) -> bool:
        return self.mode == "regenerate" or (not pictures and count(first[2:]) > 1)

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        for shape in bottoms:
            require_axes(shape, 4)
        if not all(map(count, self._sizes(*bottoms))):
            raise ShapeError("give crop_height and crop_width, and bottomheight and bottomwidth")
        if not self._starts_anew(*bottoms):
            require_coefficients(bottoms[0], bottoms[0][0])
        return [(bottoms[0][0], len(NAMES), 1, 1)]

    def forward(self, ctx: Context, first: Tensor, *pictures: Tensor) -> Tensor:
        is_new = self._starts_anew(*ctx.shapes)
        blob = first.new_zeros(len(first), len(NAMES)) if is_new else first.flatten(1).clone()
        forwards = ctx.state[0].to(first) + 1 if ctx.state else first.new_ones(1)
        if self.carries_state:
            ctx.new_state = (forwards,)
        if ctx.training or self._draws.in_test:
            strength, replace = _strength(self._schedule, forwards), self.mode == "replace"
            blob = self._draws.onto(blob, strength, *self._sizes(*ctx.shapes), replace)
        return blob[:, :, None, None]


@fork_layer("FlowAugmentation", block="augmentation_param")
class FlowAugmentation(NoBackward):
    """FlowNet's: the flow between two crops, from that between the pictures and both draws."""

    bottom_count = (3, 3)
    allows_in_place = False
    discrete_tops = (0,)

    def __init__(self, spec: Message) -> None:
        self.crop: Shape = spec.augmentation_param.crop_height, spec.augmentation_param.crop_width
        if not all(self.crop):
            raise DefinitionError("give crop_height and crop_width")

    def reshape(self, flow: Shape, first: Shape, second: Shape) -> list[Shape]:
        if len(flow) != 4 or flow[1] != 2 or not count(flow[2:]):
            raise ShapeError(f"a flow has the shape (N, 2, H, W), but the bottom has {show(flow)}")
        for shape in (first, second):
            require_coefficients(shape, flow[0])
        return [(*flow[:2], *self.crop)]

    def forward(self, ctx: Context, flow: Tensor, first: Tensor, second: Tensor) -> Tensor:
        size, (columns, rows) = tuple(flow.shape[2:]), _pixels(self.crop, flow)
        x, y = to_source(unpacked(first.flatten(1)), columns, rows, self.crop, size)
        nearest = ((y + 0.5).long() * size[1] + (x + 0.5).long()).clamp(0, count(size) - 1)
        u, v = (part.flatten(1).gather(1, nearest.flatten(1)).view_as(x) for part in flow.unbind(1))
        x, y = to_crop(unpacked(second.flatten(1)), x + u, y + v, self.crop, size)
        return torch.stack([x - columns, y - rows], 1)
