"""The offsets that HED's fork gives a Crop layer: those that align its bottoms.

Each blob's cell p lies at `step * p + start` in some earlier blob, on both spatial axes. Like the
fork, we follow only a layer's first bottom.
"""

from fractions import Fraction
from typing import NamedTuple

from ..core.shapes import Shape, show
from ..errors import CaffeError
from ..formats.schema import Message
from ..layers.stock.convolution_geometry import GeometrySettings
from ..layers.stock.pooling import read_window

_KEEP_POSITIONS = frozenset(
    """
    AbsVal BN BNLL BatchNorm Bias Clip Dropout ELU Eltwise Exp LRN Log MVN Mish PReLU Power ReLU
    ReLU6 Scale Sigmoid Softmax Split Swish TanH Threshold
    """.split()  # noqa: SIM905
)
_Axis = tuple[Fraction, Fraction]  # step and start
_SAME: _Axis = (Fraction(1), Fraction(0))


class _Place(NamedTuple):
    origin: str  # the blob that the positions count in
    axes: tuple[_Axis, ...] = (_SAME, _SAME)


def has_implicit_offset(layer: Message) -> bool:
    return layer.type == "Crop" and len(layer.bottom) == 2 and not layer.HasField("crop_param")


def aligning_offsets(net: Message) -> dict[int, tuple[int, ...] | None]:
    """For each Crop without settings, by position: its offsets, or None if none can align it."""
    found: dict[int, tuple[int, ...] | None] = {}
    places: dict[str, _Place] = {}
    for position, layer in enumerate(net.layer if any(map(has_implicit_offset, net.layer)) else ()):
        bottoms = [places.get(name, _Place(name)) for name in layer.bottom]
        if has_implicit_offset(layer):
            offsets = found[position] = _offsets(*bottoms)
            steps = None if offsets is None else [(Fraction(1), Fraction(n)) for n in offsets]
        else:
            steps = _steps(layer) if bottoms else None
        for index, name in enumerate(layer.top):
            place = _Place(f"{position} {name}" if bottoms else name)
            if steps is not None:
                paired = layer.type.endswith("onvolution") and index < len(bottoms)
                place = _after(bottoms[index if paired else 0], steps)
            if name not in layer.bottom and places.get(name, place) != place:
                place = _Place(f"{position} {name}")  # it depends on the phase or the stage
            places[name] = place
    return found


def shifted_crops(net: Message) -> dict[int, Shape]:
    """The Crops that BVLC Caffe and HED's fork cut differently, with the fork's offsets."""
    return {at: cut for at, cut in aligning_offsets(net).items() if cut and any(cut)}


def describe_shift(net: Message, shifted: dict[int, Shape]) -> str:
    cuts = [f"layer {net.layer[at].name!r} (Crop) at {show(cut)}" for at, cut in shifted.items()]
    return (
        "BVLC Caffe and OpenCV cut a Crop without settings at 0, which shifts this net's result. "
        f"HED's fork cuts {', '.join(cuts)}. Choose with fork_options=['hed_crop'] (aligned) or "
        "['bvlc_crop'] (at 0), or on the command line with --fork-option"
    )


def _after(place: _Place, steps: list[_Axis]) -> _Place:
    axes = [
        (step * own_step, step * own_start + start)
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


def _steps(layer: Message) -> list[_Axis] | None:
    """Where a layer's top lies in its bottom; None if that has no answer."""
    if layer.type in _KEEP_POSITIONS or _joins_channels(layer):
        return [_SAME, _SAME]
    try:
        if layer.type in ("Convolution", "Deconvolution"):
            geometry = GeometrySettings(layer.convolution_param).resolve(2)
            axes = [
                _window(geometry.extent(i), geometry.stride[i], geometry.pad[i]) for i in (0, 1)
            ]
            inverses = [(1 / step, -start / step) for step, start in axes]
            return axes if layer.type == "Convolution" else inverses
        if layer.type == "Pooling" and (window := read_window(layer.pooling_param)):
            return [_window(window.kernel[i], window.stride[i], window.pad[i]) for i in (0, 1)]
    except CaffeError:
        return None  # it is reported when the layer is set up
    if layer.type == "Crop" and 0 <= (axis := layer.crop_param.axis) <= 2:
        starts = list(layer.crop_param.offset) or [0]
        starts = starts * 2 if len(starts) == 1 else starts[2 - axis :]
        return [(Fraction(1), Fraction(n)) for n in starts] if len(starts) == 2 else None
    return None


def _joins_channels(layer: Message) -> bool:
    concat, cut = layer.concat_param, layer.slice_param
    axes = {"Concat": (concat.axis, concat.concat_dim), "Slice": (cut.axis, cut.slice_dim)}
    return set(axes.get(layer.type, (2,))) <= {0, 1}


def _window(extent: int, stride: int, pad: int) -> _Axis:
    return Fraction(stride), Fraction(extent - 1, 2) - pad
