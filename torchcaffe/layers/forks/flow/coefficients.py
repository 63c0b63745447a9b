"""The blob that says how each item of a FlowNet batch is transformed, and how it is drawn.

It has a channel for each coefficient, and holds a factor as its logarithm, so that blobs add up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, given


def _three(*stems: str) -> list[str]:
    return [f"{stem}{index}" for stem in stems for index in range(3)]


SPATIAL = ("mirror", "dx", "dy", "angle", "zoom_x", "zoom_y")
CHROMATIC = ("gamma", "brightness", "contrast", *_three("color"))
EIGEN = (
    *_three("pow_nomean", "add_nomean", "mult_nomean"),
    *_three("pow_withmean", "add_withmean", "mult_withmean"),
    *("lmult_pow", "lmult_add", "lmult_mult", "col_angle"),
)
EFFECTS = (
    *("fog_amount", "fog_size", "motion_blur_angle", "motion_blur_size"),
    *("shadow_angle", "shadow_distance", "shadow_strength", "noise"),
)
NAMES = (*SPATIAL, *CHROMATIC, *EIGEN, *EFFECTS)
_FACTORS = {"lmult_pow", "lmult_mult"} | {
    name for name in NAMES if name.startswith(("zoom", "gamma", "contrast", "color", "pow", "mult"))
}

# For each generator, its draws; and for each of those, the coefficients that take it.
_SPATIAL_DRAWS = {
    "mirror": ["mirror"],
    "translate": ["dx", "dy"],
    "translate_x": ["dx"],
    "translate_y": ["dy"],
    "rotate": ["angle"],
    "zoom": ["zoom_x zoom_y"],
    "squeeze": [],  # it changes both zooms
}
_STEPS = ("pow", "add", "mult")
EIGEN_DRAWS = {
    **{f"ladd_{step}": [f"{step}_nomean0"] for step in _STEPS},
    **{f"col_{step}": [f"{step}_nomean1", f"{step}_nomean2"] for step in _STEPS},
    **{f"sat_{step}": [f"{step}_withmean1 {step}_withmean2"] for step in _STEPS},
    **{f"lmult_{step}": [f"lmult_{step}"] for step in _STEPS},
    "col_rotate": ["col_angle"],
}
COLOUR_DRAWS = {
    **{name: [name] for name in ("gamma", "brightness", "contrast", *EFFECTS)},
    "color": _three("color"),
    **EIGEN_DRAWS,
}
GENERATORS = (*_SPATIAL_DRAWS, *COLOUR_DRAWS)
_KINDS = ("uniform", "gaussian", "bernoulli", "uniform_bernoulli", "gaussian_bernoulli")
_TRIES = 49  # the fork throws its 50th away


def require_coefficients(shape: Shape, items: int) -> None:
    if shape[:2] != (items, len(NAMES)) or count(shape[2:]) != 1:
        raise ShapeError(
            f"it needs coefficients of shape {show((items, len(NAMES), 1, 1))}, not {show(shape)}"
        )


def unpacked(blob: Tensor, snap: bool = False) -> dict[str, Tensor]:
    """From (..., 42) to (..., 1, 1) for each name. `snap` drops changes that are next to none."""
    values = {}
    for name, column in zip(NAMES, blob[..., None, None].unbind(-3), strict=True):
        neutral, value = (1, column.exp()) if name in _FACTORS else (0, column)
        values[name] = value.masked_fill((value - neutral).abs() < 1e-3, neutral) if snap else value
    return values


def to_source(
    c: dict[str, Tensor], x: Tensor, y: Tensor, crop: Shape, size: Shape
) -> tuple[Tensor, Tensor]:
    """Where points of the crop lie in the picture."""
    x, y = torch.where(c["mirror"] != 0, crop[1] / 2 - x, x - crop[1] / 2), y - crop[0] / 2
    cos, sin = c["angle"].cos(), c["angle"].sin()
    x, y = cos * x - sin * y + c["dx"] * crop[1], sin * x + cos * y + c["dy"] * crop[0]
    return x / c["zoom_x"] + size[1] / 2, y / c["zoom_y"] + size[0] / 2


def to_crop(
    c: dict[str, Tensor], x: Tensor, y: Tensor, crop: Shape, size: Shape
) -> tuple[Tensor, Tensor]:
    """The inverse of `to_source`."""
    x = (x - size[1] / 2) * c["zoom_x"] - c["dx"] * crop[1]
    y = (y - size[0] / 2) * c["zoom_y"] - c["dy"] * crop[0]
    cos, sin = c["angle"].cos(), c["angle"].sin()
    x, y = cos * x + sin * y, cos * y - sin * x
    return torch.where(c["mirror"] != 0, -x, x) + crop[1] / 2, y + crop[0] / 2


class _Generator(NamedTuple):
    rand_type: str
    exp: bool
    mean: float
    spread: float
    prob: float
    apply_schedule: bool
    discretize: bool
    multiplier: float

    def draw(self, like: Tensor, strength: Tensor | float, otherwise: float | None) -> Tensor:
        """Where a `prob` fails, the draw is `otherwise`, or else is made from 0."""
        is_on = torch.rand_like(like) < (self.prob if "bernoulli" in self.rand_type else 1)
        if self.rand_type == "bernoulli":
            return is_on.to(like.dtype) * self.multiplier
        is_uniform = self.rand_type.startswith("uniform")
        noise = torch.rand_like(like) * 2 - 1 if is_uniform else torch.randn_like(like)
        spread = max(self.spread, 0) * (strength if self.apply_schedule else 1)
        value = (self.mean + noise * spread) * is_on
        value = value.exp() if self.exp else value
        if self.discretize:
            value = value.sign() * (value.abs() + 0.5).floor()
        value = value * self.multiplier
        return value if otherwise is None else value.where(is_on, otherwise)


class Draws:
    """The generators in an `augmentation_param`."""

    def __init__(self, settings: Message) -> None:
        self.in_test: bool = settings.augment_during_test
        self._generators = {
            name: _Generator(*(getattr(getattr(settings, name), f) for f in _Generator._fields))
            for name in given(settings, *GENERATORS)
        }
        for name, generator in self._generators.items():
            if generator.rand_type not in _KINDS:
                raise DefinitionError(f"the rand_type of {name} must be one of {', '.join(_KINDS)}")

    def onto(
        self, start: Tensor, strength: Tensor | float, crop: Shape, size: Shape, replace: bool
    ) -> Tensor:
        """Draws are added to `start`, which is (N, 42), or `replace` what they would add to."""
        if self._generators.keys() & _SPATIAL_DRAWS.keys():
            if replace:
                start = torch.cat([start[:, : len(SPATIAL)] * 0, start[:, len(SPATIAL) :]], 1)
            start = self._first_inside(start, strength, crop, size)
        return _joined(start, self._drawn(COLOUR_DRAWS, start[:, 0], strength), replace)

    def _drawn(
        self, draws: dict[str, list[str]], like: Tensor, strength: Tensor | float
    ) -> dict[str, Tensor]:
        columns = {}
        for name in (name for name in draws if name in self._generators):
            for targets in map(str.split, draws[name]):
                is_factor = targets[0] in _FACTORS
                keeps_neutral = name in (*_SPATIAL_DRAWS, *EFFECTS[:-1]) and name != "mirror"
                value = self._generators[name].draw(
                    like, 0 if name == "mirror" else strength, is_factor if keeps_neutral else None
                )
                value = (value != 0).to(like.dtype) if name == "mirror" else value
                columns.update(dict.fromkeys(targets, value.log() if is_factor else value))
        return columns

    def _first_inside(
        self, start: Tensor, strength: Tensor | float, crop: Shape, size: Shape
    ) -> Tensor:
        """The first try whose crop lies in the picture. If there is none, nothing is added."""
        tries = start.expand(_TRIES, -1, -1)
        like = torch.zeros_like(tries[..., 0])
        columns = self._drawn(_SPATIAL_DRAWS, like, strength)
        if squeeze := self._generators.get("squeeze"):
            change = squeeze.draw(like, strength, 1).log()
            columns["zoom_x"] = columns.get("zoom_x", like) + change
            columns["zoom_y"] = columns.get("zoom_y", like) - change
        tries = _joined(tries, columns, replace=False)
        ends = torch.arange(2, device=start.device, dtype=start.dtype)
        corners = ends * (crop[1] - 1), ends[:, None] * (crop[0] - 1)
        x, y = to_source(unpacked(tries), *corners, crop, size)
        fits = ((x >= 0) & (y >= 0) & (x < size[1] - 1) & (y < size[0] - 1)).flatten(2).all(2)
        first = fits.int().argmax(0)[None, :, None].expand(1, *start.shape)
        return tries.gather(0, first)[0].where(fits.any(0)[:, None], start)


def _joined(start: Tensor, columns: dict[str, Tensor], replace: bool) -> Tensor:
    joined = dict(zip(NAMES, start.unbind(-1), strict=True))
    for name, column in columns.items():
        joined[name] = column if replace else joined[name] + column
    return torch.stack(list(joined.values()), -1)
