"""The offsets that HED's fork gives a Crop layer: those that align its bottoms.

Each blob's cell p lies at `step * p + start` in some earlier blob, on both spatial axes. Like the
fork, we follow only a layer's first bottom.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ..core.shapes import Shape, show
from ..errors import CaffeError
from ..formats.schema import Message
from ..layers.base import Layer, Placement
from ..layers.forks.segmentation.hed import fork_of
from ..layers.registry import find_layer_type, find_variant, is_users_type

_SAME = (Placement(), Placement())


class _Place(NamedTuple):
    origin: str  # the blob that the positions count in
    axes: tuple[Placement, ...] = _SAME


def has_implicit_offset(layer: Message) -> bool:
    is_crop = layer.type == "Crop" or always_aligns(layer)
    return is_crop and len(layer.bottom) == 2 and not layer.HasField("crop_param")


def always_aligns(layer: Message) -> bool:
    """RCF's AutoCrop, and V1's CROP, which only forks that align have."""
    is_forks = layer.type == "AutoCrop" or (layer.type == "Crop" and layer.from_v1)
    return is_forks and not is_users_type(layer.type)


def crops_align(net: Message) -> bool | None:
    """What the other layers tell of a Crop without settings: it aligns, or it cuts at 0."""
    if any(layer.type == "Crop" and layer.HasField("crop_param") for layer in net.layer):
        return False  # the forks that align have no crop_param
    if fork := fork_of(net.layer):
        return fork == "HED"
    return any(layer.type == "MultiStageMeanfield" for layer in net.layer) or None


def aligning_offsets(net: Message, all_align: bool = True) -> dict[int, tuple[int, ...] | None]:
    """For each Crop without settings, by position: its offsets, or None if none can align it.

    Without `all_align`, for those that always align; the others cut at 0.
    """
    found: dict[int, tuple[int, ...] | None] = {}
    places: dict[str, _Place] = {}
    for position, layer in enumerate(net.layer if any(map(has_implicit_offset, net.layer)) else ()):
        bottoms = [places.get(name, _Place(name)) for name in layer.bottom]
        if has_implicit_offset(layer) and (all_align or always_aligns(layer)):
            offsets = found[position] = _offsets(*bottoms)
            steps: Sequence[Placement] | None = (
                None if offsets is None else [Placement(start=Fraction(n)) for n in offsets]
            )
        else:
            steps = _steps(layer) if bottoms else None
        for index, name in enumerate(layer.top):
            place = _Place(f"{position} {name}" if bottoms else name)
            if steps is not None:
                paired = len(layer.top) == len(bottoms)
                place = _after(bottoms[index if paired else 0], steps)
            if name not in layer.bottom and places.get(name, place) != place:
                place = _Place(f"{position} {name}")  # it depends on the phase or the stage
            places[name] = place
    return found


def shifted_crops(net: Message) -> dict[int, Shape]:
    """The Crops that BVLC Caffe and HED's fork cut differently, with the fork's offsets."""
    cuts = {at: cut for at, cut in aligning_offsets(net).items() if cut and any(cut)}
    if cuts and crops_align(net) is False:
        return {}
    return {at: cut for at, cut in cuts.items() if not always_aligns(net.layer[at])}


def describe_shift(net: Message, shifted: dict[int, Shape]) -> str:
    cuts = [f"layer {net.layer[at].name!r} (Crop) at {show(cut)}" for at, cut in shifted.items()]
    return (
        "BVLC Caffe and OpenCV cut a Crop without settings at 0, which is right for DeeperCut and "
        "DSS, but shifts the result of HED and the first FCNs. "
        f"HED's fork cuts {', '.join(cuts)}. Choose with fork_options=['hed_crop'] (aligned) or "
        "['bvlc_crop'] (at 0), or on the command line with --fork-option"
    )


def _after(place: _Place, steps: Sequence[Placement]) -> _Place:
    axes = [
        Placement(step * own_step, step * own_start + start)
        for (step, start), (own_step, own_start) in zip(place.axes, steps, strict=True)
    ]
    return _Place(place.origin, tuple(axes))


def _offsets(cropped: _Place, like: _Place) -> tuple[int, ...] | None:
    offsets = []
    for (step, start), (other_step, other_start) in zip(cropped.axes, like.axes, strict=True):
        offset = (other_start - start) / step
        if cropped.origin != like.origin or step != other_step or offset < 0 or offset % 1:
            return None
        offsets.append(int(offset))
    return tuple(offsets)


def _steps(spec: Message) -> Sequence[Placement] | None:
    """Where a layer's top lies in its bottom; None if that has no answer."""
    kind = find_variant(spec) or find_layer_type(spec.type) or Layer
    if kind.keeps_positions:
        return _SAME
    try:
        return None if kind.placements is Layer.placements else kind(spec).placements()
    except CaffeError:
        return None  # it is reported when the layer is set up
