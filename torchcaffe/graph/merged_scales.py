"""Weights in which a BatchNorm holds the blobs of the Scale that follows it.

Intel Caffe merges the two layers as it builds a net, and saves them so. SqueezeNext's are such.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from ..errors import WeightsError
from ..formats import Definition, StoredBlob, StoredLayer, StoredWeights
from ..formats.schema import Message
from ..layers.forks.vendors.nvidia import asks_for_nvidias, in_new_order, is_old_order
from ..layers.registry import is_users_type

_STATISTICS = 3  # blobs


def with_scales_apart(
    definition: Definition, weights: StoredWeights, spell: Callable[[str], str]
) -> StoredWeights:
    """Gives each Scale that has no weights the last blobs of the BatchNorm before it."""
    merged = {layer.name: layer for layer in weights.layers if len(layer.blobs) > _STATISTICS}
    if not merged or is_users_type("BatchNorm") or is_users_type("Scale"):
        return weights
    filled = [layer.name for layer in weights.layers if layer.blobs]
    from_digits = any(is_old_order(x.blobs) and x.blobs[0].data.size > 1 for x in merged.values())
    parts: dict[str, list[StoredLayer]] = {}
    for norm, scale in pairwise(definition.message.layer):
        follows = (norm.type, scale.type) == ("BatchNorm", "Scale") and scale.bottom == norm.top
        stored = merged.get(spell(norm.name)) if follows else None
        if not stored or spell(scale.name) in filled or asks_for_nvidias(norm.batch_norm_param):
            continue
        is_old = from_digits and is_old_order(stored.blobs)
        blobs = in_new_order(stored.blobs) if is_old else stored.blobs
        if sorted(blobs) != list(range(_STATISTICS + _blobs_of(scale))) or (
            filled.count(stored.name) > 1
        ):
            raise WeightsError(
                f"{weights.source}: layer {norm.name!r} (BatchNorm) has {len(blobs)} blobs, as in "
                f"NVCaffe or Intel Caffe, but those after the third cannot be given to the Scale "
                f"layer {scale.name!r} of {definition.source}; use the prototxt that the weights "
                "were trained with, or remove the Scale layers"
            )
        ordered = [StoredBlob(blobs[index].data.ravel()) for index in sorted(blobs)]
        parts[stored.name] = [
            StoredLayer(stored.name, dict(enumerate(ordered[:_STATISTICS]))),
            StoredLayer(spell(scale.name), dict(enumerate(ordered[_STATISTICS:]))),
        ]
    layers = [x for one in weights.layers for x in (one.blobs and parts.get(one.name)) or [one]]
    return replace(weights, layers=layers) if parts else weights


def _blobs_of(scale: Message) -> int:
    """How many a Scale has, if it goes by channel; else 0."""
    settings = scale.scale_param
    return 1 + int(settings.bias_term) if (settings.axis, settings.num_axes) == (1, 1) else 0
