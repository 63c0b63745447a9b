"""RCF's AutoCrop and DeeperCut's Crop. graph/crop_offsets.py works out the offsets that align."""

from ....errors import DefinitionError
from ....formats.schema import Message, given
from ...registry import fork_layer
from ...stock.joining import Crop


@fork_layer("AutoCrop")
class AutoCrop(Crop):
    """RCF's: cuts the first bottom to the second's size, where the two align."""


@fork_layer("Crop", lambda spec: bool(given(spec.crop_param, "offset_height", "offset_width")))
class DeeperCutCrop(Crop):
    """DeeperCut's, which starts at `offset_height` and `offset_width`."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        if given(spec.crop_param, "axis", "offset"):
            raise DefinitionError("give either axis and offset, or offset_height and offset_width")
        self.offset = (spec.crop_param.offset_height, spec.crop_param.offset_width)
