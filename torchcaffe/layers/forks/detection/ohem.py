"""R-FCN's online hard example mining, and the softmax loss that ranks regions for it."""

import torch
from torch import Tensor

from ....core.shapes import Shape, legacy_shape, show
from ....errors import DefinitionError, ShapeError, UnsupportedError
from ....formats.schema import Message, enum_name
from ...base import Tops
from ...context import Context
from ...registry import fork_layer
from ...stock.class_losses import SoftmaxWithLoss
from .choosing import ChoosesBoxes


def hardest_by_image(images: Tensor, number: int) -> Tensor:
    """Given the images of regions, hardest first: marks the first `number` of each image."""
    by_image, order = images.sort(stable=True)
    rank = torch.arange(len(images), device=images.device) - torch.searchsorted(by_image, by_image)
    return (rank < number)[order.argsort()]


@fork_layer("BoxAnnotatorOHEM", block="box_annotator_ohem_param")
class BoxAnnotatorOHEM(ChoosesBoxes):
    """Keeps the labels and box weights of each image's regions with the largest losses."""

    bottom_count = (4, 4)
    top_count = (2, 2)

    def __init__(self, spec: Message) -> None:
        self.roi_per_img: int = spec.box_annotator_ohem_param.roi_per_img
        self.ignore_label: int = spec.box_annotator_ohem_param.ignore_label
        if not self.roi_per_img:
            raise DefinitionError("give a roi_per_img above 0")

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        rois, losses, labels, weights = map(legacy_shape, bottoms)
        one_each = (rois[0], 1, *rois[2:])
        if not (rois[1] == 5 and losses == labels == (weights[0], 1, *weights[2:]) == one_each):
            raise ShapeError(
                "it needs 5 values, a loss, a label and box weights for each region, but the "
                f"shapes are {', '.join(map(show, bottoms))}"
            )
        return [labels, weights]

    def choose(self, *bottoms: Tensor) -> Tops:
        rois, losses, labels, weights = (x.reshape(legacy_shape(x.shape)) for x in bottoms)
        order = losses.flatten().argsort(descending=True, stable=True)
        is_hard = hardest_by_image(rois[:, 0].flatten().long()[order], self.roi_per_img)
        kept = is_hard[order.argsort()].view(labels.shape)
        return [torch.where(kept, labels, self.ignore_label), torch.where(kept, weights, 0)]


@fork_layer("SoftmaxWithLossOHEM")
class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """SoftmaxWithLoss, with each item's own loss as an optional third top."""

    top_count = (1, 3)
    constant_tops = (1, 2)

    def __init__(self, spec: Message) -> None:
        if _is_pre_fixed(spec):
            raise UnsupportedError("only the smooth L1 losses take PRE_FIXED, as in R-FCN")
        super().__init__(spec)
        self._gives_probabilities, self._gives_terms = len(spec.top) > 1, len(spec.top) > 2

    def reshape(self, scores: Shape, labels: Shape, *others: Shape) -> list[Shape]:
        return [*super().reshape(scores, labels), *[labels] * self._gives_terms]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tops:
        tops = super().forward(ctx, scores, labels)
        if not self._gives_terms:
            return tops
        p, label = self._softmax(scores, labels)
        terms = -p.gather(1, label.safe).clamp(min=torch.finfo(torch.float32).tiny).log()
        return [*tops, label.flag(torch.where(label.used, terms, 0)).reshape(labels.shape)]


def _is_pre_fixed(spec: Message) -> bool:
    return enum_name(spec.loss_param, "normalization") == "PRE_FIXED"


@fork_layer("SoftmaxWithLoss", lambda spec: len(spec.top) == 3 or _is_pre_fixed(spec))
class RankingSoftmaxWithLoss(SoftmaxWithLossOHEM):
    """R-FCN's and Cascade R-CNN's, with each item's own loss as a third top."""
