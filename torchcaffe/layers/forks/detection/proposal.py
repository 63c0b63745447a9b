"""Faster R-CNN's region proposals, as PVANet's layer type and as the original Python layer."""

import math
import re
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder

import torch
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError, UnsupportedError
from ....formats.schema import Message, enum_name
from ...base import Tops
from ...registry import fork_layer
from .choosing import ChoosesBoxes
from .nms import suppress

_Box = tuple[float, float, float, float]


@fork_layer("Proposal", block="proposal_param")
class Proposal(ChoosesBoxes):
    """Moves anchors by their deltas, and keeps the best that do not overlap. For one image."""

    bottom_count = (3, 3)
    top_count = (1, 2)

    def __init__(self, spec: Message) -> None:
        settings = spec.proposal_param
        self.feat_stride: int = settings.feat_stride
        self.min_size: int = settings.min_size
        self.pre_nms_topn: int = settings.pre_nms_topn
        self.post_nms_topn: int = settings.post_nms_topn
        self.nms_thresh: float = settings.nms_thresh
        if not (self.pre_nms_topn and self.post_nms_topn):
            raise DefinitionError("pre_nms_topn and post_nms_topn must be above 0")
        self._tops, self._first_rows = len(spec.top), self.post_nms_topn
        self._anchors = _anchors(
            settings.base_size, settings.ratio, settings.scale, lambda x: math.floor(x + 0.5)
        )

    def reshape(self, scores: Shape, deltas: Shape, info: Shape) -> list[Shape]:
        require_axes(scores, 4)
        anchors = len(self._anchors)
        if scores[0] != 1:
            raise ShapeError(f"it takes one image at a time, but the scores are {show(scores)}")
        if scores[1] != 2 * anchors or deltas != (1, 4 * anchors, *scores[2:]):
            raise ShapeError(
                f"{anchors} anchors need {2 * anchors} scores and {4 * anchors} deltas in each "
                f"cell, but the shapes are {show(scores)} and {show(deltas)}"
            )
        if count(info) < 3:
            raise ShapeError(f"im_info must hold height, width and scale, but is {show(info)}")
        return [(self._first_rows, columns) for columns in (5, 1)[: self._tops]]

    def choose(self, scores: Tensor, deltas: Tensor, info: Tensor) -> Tops:
        info = info.flatten()
        boxes = self._decode(deltas[0], info[:2].flip(0))
        foreground = scores[0, len(self._anchors) :].permute(1, 2, 0).flatten()
        boxes, foreground = self._without_small(boxes, foreground, info)
        order = foreground.argsort(descending=True, stable=True)[: self.pre_nms_topn]
        order = order[suppress(boxes[order], self.nms_thresh, offset=1, limit=self.post_nms_topn)]
        rois = torch.cat([boxes.new_zeros(len(order), 1), boxes[order]], 1)
        return [rois, foreground[order, None]][: self._tops]

    def _decode(self, deltas: Tensor, image_size: Tensor) -> Tensor:
        """Corners in the order of row, column and anchor. Sizes count both end pixels."""
        height, width = deltas.shape[1:]
        deltas = deltas.permute(1, 2, 0).unflatten(2, (-1, 4))
        steps = [torch.arange(n).to(deltas) * self.feat_stride for n in (width, height)]
        shifts = torch.stack(torch.meshgrid(*steps, indexing="xy"), 2)[:, :, None]
        anchors = deltas.new_tensor(self._anchors)
        size = anchors[:, 2:] - anchors[:, :2] + 1
        centre = deltas[..., :2] * size + (anchors[:, :2] + shifts + size / 2)
        half = deltas[..., 2:].exp() * size / 2
        corners = torch.stack([centre - half, centre + half], 3)
        return corners.minimum(image_size - 1).clamp(min=0).view(-1, 4)

    def _without_small(self, boxes: Tensor, scores: Tensor, info: Tensor) -> tuple[Tensor, Tensor]:
        scale = info[2:4].flip(0)  # of the height, then of the width unless one serves for both
        return boxes, scores * self._is_large(boxes, scale)

    def _is_large(self, boxes: Tensor, scale: Tensor) -> Tensor:
        return (boxes[:, 2:] - boxes[:, :2] + 1 >= self.min_size * scale).all(1)


def is_proposal_layer(spec: Message) -> bool:
    """FPN and others keep the name for a layer of their own, with other bottoms."""
    named = spec.python_param.module, spec.python_param.layer
    return named == ("rpn.proposal_layer", "ProposalLayer") and len(spec.bottom) == 3


@fork_layer("Python", is_proposal_layer)
class PythonProposal(Proposal):
    """Faster R-CNN's `rpn.proposal_layer`, with its defaults, unless the project's own may run."""

    def __init__(self, spec: Message) -> None:
        settings = _read_param_str(spec.python_param.param_str)
        # These are in the project's Python configuration, not in its prototxt files.
        training = enum_name(spec, "phase") == "TRAIN"
        self.pre_nms_topn, self.post_nms_topn = (12000, 2000) if training else (6000, 300)
        self.min_size, self.nms_thresh = 16, 0.7
        self.feat_stride = int(settings["feat_stride"][0])
        self._tops, self._first_rows = len(spec.top), 1
        ratios, scales = settings.get("ratios", (0.5, 1, 2)), settings.get("scales", (8, 16, 32))
        self._anchors = _anchors(16, ratios, scales, round)  # NumPy's halves go to even too

    def caution(self, *bottoms: Shape) -> str | None:
        package = PathFinder.find_spec("rpn")  # which imports nothing
        folders = list(package.submodule_search_locations or ()) if package else []
        if (own := PathFinder.find_spec("proposal_layer", folders)) is None:
            return None
        return (
            "the built-in layer runs, with Faster R-CNN's default settings. To run "
            f"{own.origin} instead, pass allow_python=True, or --allow-python"
        )

    def _without_small(self, boxes: Tensor, scores: Tensor, info: Tensor) -> tuple[Tensor, Tensor]:
        large = self._is_large(boxes, info[2])
        return boxes[large], scores[large]


def _anchors(
    base: int, ratios: Sequence[float], scales: Sequence[float], rounded: Callable[[float], int]
) -> list[_Box]:
    if not (ratios and scales and all(0 < n < math.inf for n in (base, *ratios, *scales))):
        raise DefinitionError("it needs at least one ratio and one scale, and all above 0")
    centre, boxes = (base - 1) / 2, []
    for ratio in ratios:
        width = rounded(math.sqrt(base * base / ratio))
        height = rounded(width * ratio)
        for scale in scales:
            x, y = (width * scale - 1) / 2, (height * scale - 1) / 2
            boxes.append((centre - x, centre - y, centre + x, centre + y))
    return boxes


_NUMBER = r"\d+\.?\d*"
_ENTRY = re.compile(
    rf"""["']?(?:(feat_stride)["']?\s*:\s*(\d+)(?:\.0*)?(?![\d.])"""
    rf"""|(scales|ratios)["']?\s*:\s*(?:!!python/tuple\s*)?\[\s*({_NUMBER}(?:\s*,\s*{_NUMBER})*)[\s,]*\])"""
)


def _read_param_str(text: str) -> dict[str, Sequence[float]]:
    """The little of YAML that this layer's settings use."""
    settings: dict[str, Sequence[float]] = {
        entry[1] or entry[3]: [float(n) for n in re.findall(_NUMBER, entry[2] or entry[4])]
        for entry in _ENTRY.finditer(text)
    }
    if rest := _ENTRY.sub("", text).strip("{}, \t\r\n"):
        raise UnsupportedError(
            f"{rest!r} in param_str is not supported; it may hold feat_stride, and scales and "
            "ratios in square brackets. Type 'Proposal' has more settings. To run the project's "
            "own module, put it on PYTHONPATH and pass allow_python=True, or --allow-python"
        )
    if "feat_stride" not in settings:
        raise DefinitionError("param_str must give feat_stride")
    return settings
