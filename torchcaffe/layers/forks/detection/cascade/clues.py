"""Both forks changed types that others have too. Their proposal layers tell whose a net is."""

from .....formats.schema import Message
from ...choices import StoredBlobs, fork_clue


@fork_clue("BoxGroupOutput", "BoxOutput")
def _mark_shared_types(net: Message, stored: StoredBlobs) -> None:
    is_ms_cnn = any(layer.type == "BoxOutput" for layer in net.layer)
    for layer in net.layer:
        if layer.HasField("roi_pooling_param"):
            settings = layer.roi_pooling_param
            settings.pad_ratio = settings.pad_ratio  # only these two forks have it
            settings.ms_cnn |= is_ms_cnn
        elif is_ms_cnn and layer.type in ("ProposalTarget", "BboxAccuracy"):
            layer.bbox_reg_param.ms_cnn = True
