"""caffe-face's CenterLoss."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape, canonical_axis, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Diffs, Param
from ...context import Context
from ...helpers import differ_only_in_ones, shape_from_axis
from ...registry import fork_layer
from ...stock.labels import read_indices, require_label_count
from ...stock.loss import Loss


@fork_layer("CenterLoss", block="center_loss_param")
class CenterLoss(Loss):
    """sum(|x - the centre of its class|²) / 2N, with a learned centre for each class."""

    def __init__(self, spec: Message) -> None:
        settings = spec.center_loss_param
        self.num_output: int = settings.num_output
        self.axis: int = settings.axis
        self._filler = Filler.from_message(settings.center_filler)
        if not self.num_output:
            raise DefinitionError("num_output, the number of classes, must be above 0")

    def setup(self, x: Shape, labels: Shape) -> list[Param]:
        self.features = count(x[canonical_axis(self.axis, x) :])
        return [Param("centers", (self.num_output, self.features), self._filler)]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [shape_from_axis(self.axis, (count(stored.get(0, ())) // self.num_output,)), (1,)]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return differ_only_in_ones(stored, wanted)

    def reshape(self, x: Shape, labels: Shape) -> list[Shape]:
        self._require_same_batch(x, labels)
        require_label_count(x, labels, x[0])
        if count(x[1:]) != self.features:
            raise ShapeError(
                f"the centres have {self.features} values, but the bottom has shape {show(x)}"
            )
        return [()]

    def forward(self, ctx: Context, x: Tensor, labels: Tensor, centers: Tensor) -> Tensor:
        classes = read_indices(labels.flatten(), self.num_output)
        distance = x.reshape(-1, self.features) - centers.index_select(0, classes.safe)
        ctx.save(distance, classes.safe)
        return classes.flag(distance.square().sum() / (2 * x.shape[0]))

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        distance, classes = ctx.saved
        dx = pull = None
        if ctx.needs[0]:
            dx = (distance * (g / distance.shape[0])).reshape(ctx.shapes[0])
        if ctx.needs[2]:
            # Not a gradient: the paper's update of the centres, which no loss weight scales.
            sums = distance.new_zeros(ctx.shapes[2]).index_add(0, classes, -distance)
            ones = distance.new_ones(self.num_output, 1)
            pull = sums / ones.index_add(0, classes, torch.ones_like(distance[:, :1]))
        return dx, None, pull
