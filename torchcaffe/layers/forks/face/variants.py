"""Small changes that happynear's fork makes to Caffe's own types."""

from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape, canonical_axis
from ....formats.schema import Message
from ...base import Param, Tops
from ...context import Context
from ...registry import fork_layer
from ...stock.distance_losses import ContrastiveLoss
from ...stock.labels import require_label_count
from ...stock.metrics import Accuracy
from ...stock.sources import Parameter


@fork_layer("Accuracy", lambda spec: spec.accuracy_param.min_is_better)
class NearestAccuracy(Accuracy):
    """happynear's `min_is_better`, for distances. Of equal ones, the first class wins."""

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tops:
        axis = canonical_axis(self.axis, scores.shape)
        ranks = scores.argsort(dim=axis, stable=True).argsort(dim=axis)
        return super().forward(ctx, -ranks.to(scores.dtype), labels)


@fork_layer("Parameter", lambda spec: spec.parameter_param.HasField("blob_filler"))
class ClassWeights(Parameter):
    """happynear's, whose blob starts from a `blob_filler`."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        self._filler = Filler.from_message(spec.parameter_param.blob_filler)

    def setup(self) -> list[Param]:
        return [Param("weight", self.shape, self._filler)]


@fork_layer("ContrastiveLoss", lambda spec: len(spec.bottom) == 4)
class IdentityContrastiveLoss(ContrastiveLoss):
    """happynear's, with a label for each side. A pair is similar where they are equal."""

    bottom_count = (4, 4)
    unforced_bottoms = (2, 3)

    def reshape(self, a: Shape, b: Shape, *others: Shape) -> list[Shape]:
        tops = super().reshape(a, b, *others)
        require_label_count(a, others[1], a[0])
        return tops

    def forward(self, ctx: Context, a: Tensor, b: Tensor, *labels: Tensor) -> Tensor:
        first, second = (values.flatten().long() for values in labels)
        return super().forward(ctx, a, b, first == second)
