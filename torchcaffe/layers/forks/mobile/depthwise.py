"""The two names under which MobileNet and ShuffleNet ports convolve each channel by itself."""

import copy
from collections.abc import Mapping

from ....core.shapes import Shape, require_axes
from ....formats.schema import Message
from ...base import Param
from ...helpers import differ_only_in_ones
from ...registry import fork_layer
from ...stock.convolution import Convolution


@fork_layer("ConvolutionDepthwise")
class ConvolutionDepthwise(Convolution):
    """One filter for each channel, whatever `num_output` and `group` say."""

    bottom_count = (1, 1)

    def __init__(self, spec: Message) -> None:
        spec = copy.deepcopy(spec)
        settings = spec.convolution_param
        self._stated_outputs: int = settings.num_output
        settings.num_output = settings.group = settings.axis = 1
        super().__init__(spec)

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        require_axes(x, 4)
        self.num_output = self.group = max(x[1], 1)
        return super().setup(x)

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, (*stored.get(0, ()), 1)[0], 1, 1)]

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return len(wanted) == 1 and differ_only_in_ones(stored, wanted)

    def caution(self, x: Shape) -> str | None:
        if self._stated_outputs in (0, self.channels):
            return None
        return f"as in its fork, it has {self.channels} outputs, whatever num_output says"


@fork_layer("DepthwiseConvolution")
class DepthwiseConvolution(Convolution):
    """Convolution under another name. Its files set `group` to the number of channels."""

    def accepts_stored(self, stored: Shape, wanted: Shape) -> bool:
        return len(wanted) == 1 and differ_only_in_ones(stored, wanted)

    def caution(self, *bottoms: Shape) -> str | None:
        if set(self.geometry.dilation) <= {1}:
            return None
        return "dilation counts, as in its fork on a CPU; on a GPU the fork ignores it"
