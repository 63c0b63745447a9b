"""The default boxes of SSDs from TensorFlow and Keras, and heads that are not joined."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .....core.shapes import Shape, count, show
from .....errors import DefinitionError, ShapeError, UnsupportedError
from .....formats.schema import Message, enum_name, given, to_text
from ....base import MANY
from ....context import Context
from ....forms import Form
from ....plain import ssd as plain
from ....plain.vendors import AdjustPriors, adjust_priors
from ....registry import fork_layer
from ...detection.ssd.detection_output import DetectionOutput
from ...detection.ssd.prior_box import Pair, PriorBox

# With `tf`, the square of this size is drawn in on all sides, by this share of the image.
_SHRUNK_SIZE, _INSET = 60, 0.05


def _is_converted(spec: Message) -> bool:
    settings = spec.prior_box_param
    return any(getattr(settings, n) for n in ("tf", "keras", "yx_order", "box_width", "box_height"))


@fork_layer("PriorBox", _is_converted)
class ConvertedPriorBox(PriorBox):
    """Synopsys': the boxes in TensorFlow's or Keras' order, or listed; y may come before x."""

    def __init__(self, spec: Message) -> None:
        spec = to_text(spec)
        settings = spec.prior_box_param
        foreign = ("width", "height", "offset_h", "offset_w", "denser_prior_boxes")
        if any(getattr(settings, n) for n in foreign) or enum_name(settings, "layout") != "SSD":
            raise DefinitionError("it mixes Synopsys' settings with another fork's")
        self.clip: bool = settings.clip
        self.yx_order: bool = settings.yx_order
        settings.clip = False
        if is_listed := bool(settings.box_width or settings.box_height):
            for name in ("min_size", "max_size", "aspect_ratio"):  # which the fork passes over
                settings.ClearField(name)
            settings.width.extend(settings.box_width)
            settings.height.extend(settings.box_height)
        elif settings.keras and settings.flip:  # all the ratios, then all their inverses
            settings.aspect_ratio.extend([1 / ratio for ratio in settings.aspect_ratio if ratio])
            settings.flip = False
        super().__init__(spec)
        boxes = [(size, 0.0) for size in self.priors.sizes]
        boxes = boxes if is_listed else _reordered(self.priors.sizes, settings)
        self.priors = replace(self.priors, sizes=tuple(size for size, _ in boxes))
        self._insets = [inset for _, inset in boxes]

    def forward(self, ctx: Context, features: Tensor, image: Tensor) -> Tensor:
        priors = super().forward(ctx, features, image)
        adjusted: Tensor = adjust_priors(priors, self._insets, self.clip, self.yx_order)
        return adjusted

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        adjust = AdjustPriors(self._insets, self.clip, self.yx_order)
        return [plain.PriorBox(*self.priors.arguments()), adjust]


def _reordered(sizes: Sequence[Pair], settings: Message) -> list[tuple[Pair, float]]:
    """SSD has each min_size's square, then its max_size's, then the other ratios."""
    boxes: list[tuple[Pair, float]] = []
    each, larger = len(sizes) // len(settings.min_size), int(bool(settings.max_size))
    for start in range(0, len(sizes), each):
        square, *others = [(size, 0.0) for size in sizes[start : start + each]]
        if settings.keras:
            boxes += [*others[:larger], square, *others[larger:]]
        elif settings.tf:
            inset = _INSET if square[0][0] == _SHRUNK_SIZE else 0.0
            boxes += [(square[0], inset), *others[larger:], *others[:larger]]
        else:
            boxes += [square, *others]
    return boxes


def _has_heads_apart(spec: Message) -> bool:
    settings = spec.detection_output_param
    return bool(given(settings, "no_permute", "nbottom")) and len(spec.bottom) >= settings.nbottom


@fork_layer("DetectionOutput", _has_heads_apart)
class UnjoinedDetectionOutput(DetectionOutput):
    """Synopsys' `no_permute`: each feature map's scores, then each one's offsets, then the priors.

    Scores are (N, classes, boxes of a cell, cells), and offsets as their Convolution gives them.
    """

    bottom_count = (3, MANY)

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self._maps: int = spec.detection_output_param.nbottom
        self.refused_bottoms = self.unforced_bottoms = tuple(range(len(spec.bottom)))
        if not (spec.detection_output_param.no_permute and len(spec.bottom) == 2 * self._maps + 1):
            raise UnsupportedError(
                "heads that come apart need no_permute and 2 * nbottom + 1 bottoms; or join them "
                "as SSD does, with Permute, Flatten and Concat"
            )
        if not self.share_location or self.outline_values:
            raise UnsupportedError("no_permute needs share_location, and takes no use_polygon")

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        *heads, priors = bottoms
        scores, offsets = heads[: self._maps], heads[self._maps :]
        batch = bottoms[0][:1]
        for conf, loc in zip(scores, offsets, strict=True):
            fits = len(loc) == 4 and loc[:1] == batch and not loc[1] % 4
            if not (fits and conf == (*batch, self.num_classes, loc[1] // 4, loc[2] * loc[3])):
                raise ShapeError(
                    f"offsets of shape (N, 4 * A, H, W) need scores of (N, {self.num_classes}, A, "
                    f"H * W), but they have {show(loc)} and {show(conf)}"
                )
        boxes = sum(count(loc[1:]) for loc in offsets) // 4
        joined = (*batch, 4 * boxes), (*batch, self.num_classes * boxes)
        return super().reshape(*joined, priors)

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        *heads, priors = bottoms
        if priors.is_meta:
            return priors.new_empty(self.reshape(*(x.shape for x in bottoms))[0])
        scores, offsets = heads[: self._maps], heads[self._maps :]
        # The fork goes by a cell's box, then by cell. That order decides between equal scores.
        conf = torch.cat([x.flatten(2).mT for x in scores], 1)
        loc = torch.cat([x.flatten(2).unflatten(1, (-1, 4)).mT.flatten(1) for x in offsets], 1)
        parts = priors[:, :1].flatten(2).split([count(x.shape[1:]) for x in offsets], 2)
        corners = [
            part.unflatten(2, (-1, x.shape[1] // 4, 4)).transpose(2, 3).flatten(2)
            for part, x in zip(parts, offsets, strict=True)
        ]
        priors = torch.cat([torch.cat(corners, 2), priors[:, 1:].flatten(2)], 1)
        return super().forward(ctx, loc, conf.flatten(1), priors)

    def as_torch(self, bottoms: Sequence[Shape]) -> None:
        return None
