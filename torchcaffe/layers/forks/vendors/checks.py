"""Vendors' settings that a layer would otherwise pass over in silence."""

from ....errors import UnsupportedError
from ....formats.schema import Message, enum_name
from ...base import Layer
from ..choices import fork_check
from .synopsys.convolution import UnevenConvolution
from .synopsys.pooling import RespelledPooling, UnevenPooling, is_synopsys
from .synopsys.sides import has_sides


@fork_check("convolution_param")
def _check_sides(spec: Message, kind: type[Layer]) -> None:
    if has_sides(spec.convolution_param) and not issubclass(kind, UnevenConvolution):
        raise UnsupportedError(
            "pad_l/r/t/b and pad_type are for Convolution and Deconvolution, without another "
            "fork's settings; pad with a Pad layer instead"
        )


@fork_check("pooling_param")
def _check_pooling(spec: Message, kind: type[Layer]) -> None:
    if is_synopsys(spec) and not issubclass(kind, RespelledPooling | UnevenPooling):
        raise UnsupportedError(
            "pad_l/r/t/b, pad_type and AVE_EXC_PAD are for Pooling over two axes, without another "
            "fork's settings"
        )


@fork_check("connectivity_mode")
def _check_connectivity(spec: Message, kind: type[Layer]) -> None:
    """SkimCaffe applies its mask in the solver's update, so the passes do not change."""
    if enum_name(spec, "connectivity_mode") != "CONNECTED" and enum_name(spec, "phase") == "TRAIN":
        raise UnsupportedError(
            "connectivity_mode is not supported in TRAIN, where SkimCaffe's solver prunes weights "
            "and keeps them at 0. Remove it to train all weights, or load the net in TEST and "
            "prune with torch.nn.utils.prune"
        )
