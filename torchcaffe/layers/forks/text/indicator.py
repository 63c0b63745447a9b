"""crnn.caffe's ContinuationIndicator."""

from collections.abc import Sequence

from torch import Tensor

from ....core.fillers import Filler
from ....core.shapes import Shape
from ....errors import DefinitionError
from ....formats.schema import Message
from ...base import Source
from ...forms import Form
from ...plain.sources import Filled
from ...registry import fork_layer


class _OneSequence(Filler):
    def fill(self, tensor: Tensor) -> Tensor:
        """0 in the first row, and 1 in the others."""
        tensor.fill_(1)[:1].zero_()
        return tensor


@fork_layer("ContinuationIndicator", block="continuation_indicator_param")
class ContinuationIndicator(Source):
    """crnn.caffe's. The (T, N) markers of an LSTM whose sequences all start at step 0."""

    top_count = (1, 1)
    fillers = (_OneSequence("indicator"),)

    def __init__(self, spec: Message) -> None:
        self.time_step: int = spec.continuation_indicator_param.time_step
        self.batch_size: int = spec.continuation_indicator_param.batch_size
        if not (self.time_step and self.batch_size):
            raise DefinitionError("time_step and batch_size must be above 0")

    def declared_shapes(self) -> Sequence[Shape]:
        return [(self.time_step, self.batch_size)]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        rows = [[float(step > 0)] for step in range(self.time_step)]
        return Filled((self.time_step, self.batch_size), rows)
