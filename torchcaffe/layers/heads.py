"""What a layer needs to start anew: the setting that sizes it, and fillers that let it learn."""

from ..core.fillers import Filler
from ..formats.schema import Message
from .base import Layer, Param


def sizing_block(spec: Message) -> Message | None:
    """The block of a LayerParameter that gives its `num_output`."""
    for field, block in spec.ListFields():
        if field.name.endswith("_param") and getattr(block, "num_output", 0):
            return block
    return None


def fresh_filler(layer: Layer, param: Param) -> Filler:
    """Its own filler, but xavier for weights that would be zero, as in a deploy prototxt."""
    is_zero = param.filler.type == "constant" and param.filler.value == 0
    if not (is_zero and param.learned and param.name != "bias" and len(param.shape) > 1):
        return param.filler
    product = layer.as_product()
    # Fillers take axis 0 for the top's.
    return Filler("xavier", variance_norm="FAN_OUT" if product and product.transposed else "FAN_IN")
