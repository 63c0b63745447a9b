"""Which layers of forks a written net may have."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn

from torchcaffe.core.options import listed
from torchcaffe.errors import UsageError, quoted
from torchcaffe.layers import Layer
from torchcaffe.layers.forks.detection import ssd
from torchcaffe.layers.forks.mobile.shufflenet import ShuffleChannel
from torchcaffe.layers.forks.segmentation.pspnet import Interp
from torchcaffe.layers.registry import is_users_type
from torchcaffe.module import CaffeModule, LayerModule

from ..running import layers_of

_SHORT = (ssd.Permute, Interp, ShuffleChannel, ssd.Normalize)
_SSDS = (ssd.Permute, ssd.Normalize, ssd.PriorBox, ssd.DetectionOutput)


@dataclass(frozen=True)
class Forks:
    kept: Collection[LayerModule]  # these go back in their own words
    short_types: Collection[str]  # these take the place of stock constructions


def forks_for(model: nn.Module, forks: bool | Iterable[str]) -> Forks:
    """A loaded model that needs a fork goes back to it; inside another module, only on request."""
    names = [kind.type for kind in _SHORT]
    asked = (names if forks else []) if isinstance(forks, bool) else listed(forks)
    if unknown := [name for name in asked if name not in names]:
        raise UsageError(
            f"forks takes True, False or some of {quoted(names)}, not {quoted(unknown)}"
        )
    layers = layers_of(model)
    own = [module.layer for module in layers if module.layer.comes_from == "fork"]
    if own and forks is True:  # no fork has all four
        asked = _beside(own)
    is_kept = own and (forks or isinstance(model, CaffeModule))
    return Forks(set(layers if is_kept else ()), [n for n in asked if not is_users_type(n)])


def _beside(layers: Collection[Layer]) -> list[str]:
    """The short types that the fork of those layers surely has."""
    kinds = {type(layer) for layer in layers}
    if kinds & {ssd.PriorBox, ssd.DetectionOutput}:
        kinds |= set(_SSDS)
    return [kind.type for kind in _SHORT if kind in kinds]
