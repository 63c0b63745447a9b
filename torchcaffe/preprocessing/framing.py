"""Chooses the resize and the crop: the user's, or else as the net was trained."""

from collections.abc import Sequence
from numbers import Integral

from ..errors import UnsupportedError, UsageError
from ..formats.schema import enum_name
from .data_layers import DataLayer
from .geometry import Geometry, Size

Extent = bool | int | Sequence[int] | None

_IMAGENET_CROPS, _IMAGENET_SIZE = ((224, 224), (227, 227)), (256, 256)


def choose_geometry(
    size: Size | None,
    layer: DataLayer | None,
    mean_size: Size | None,
    resize: Extent,
    crop: Extent,
    antialias: bool | None,
) -> Geometry:
    """`size` is that of the net's input, if it is known."""
    smooth, keeps_size = antialias is not False, resize is False
    if resize is not None and not isinstance(resize, bool):
        target, keeps_aspect = _size(resize, "resize"), isinstance(resize, Integral)
        window = _window(size, layer, crop, keeps_size) or (
            size if keeps_aspect and crop is None else None
        )
        if window and (target[0] < window[0] or target[1] < window[1]):
            raise UsageError(
                f"resize {resize} is too small for the crop of {window[0]}x{window[1]}; give a "
                "larger one, or turn the crop off"
            )
        return Geometry(target, keeps_aspect, None, window, smooth)
    window = _window(size, layer, crop, keeps_size)
    if keeps_size:
        return Geometry(crop=window)
    if crop is True and not (layer and layer.crop == window):
        return Geometry(window, True, None, window, smooth)
    if layer and layer.resize:
        target = layer.resize if window or not size else size
        return Geometry(target, crop=window, antialias=_smooths(layer, antialias))
    if not window:
        return Geometry(size or mean_size, antialias=smooth)
    if mean_size:  # the database's pictures had the size of their mean
        return Geometry(mean_size, crop=window, antialias=smooth)
    if crop is None and layer and layer.is_own and layer.message.HasField("image_data_param"):
        return Geometry(crop=window)
    if window in _IMAGENET_CROPS:
        return Geometry(_IMAGENET_SIZE, True, None, window, smooth)
    # No file tells how large the stored pictures were. One that could be among them is cropped
    # as Caffe would. Of a larger one, the crop would show a speck.
    within = (0 if layer and layer.is_own else max(window), 2 * max(window))
    target = (window[0] * 8 // 7, window[1] * 8 // 7)
    return Geometry(target, True, None if crop is True else within, window, smooth)


def _window(
    size: Size | None, layer: DataLayer | None, crop: Extent, keeps_size: bool
) -> Size | None:
    if crop is None:
        # A deploy file may declare another size than the net was trained at.
        applies = layer and (layer.is_own or (layer.crop == size and not keeps_size))
        return layer.crop if layer and applies else None
    if crop is True and not size:
        raise UsageError("the input's size is not known, so give the crop's")
    return (size if crop else None) if isinstance(crop, bool) else _size(crop, "crop")


def _smooths(layer: DataLayer, antialias: bool | None) -> bool:
    """A layer that resizes does so without smoothing, and its net has learned on that."""
    settings = layer.message.transform_param.resize_param
    if (mode := enum_name(settings, "resize_mode")) != "WARP":
        layer.complain(
            UnsupportedError(
                f"{layer.place}: its resize_mode {mode} is not followed, since pictures are "
                "warped; choose with resize (--resize or --keep-size)"
            )
        )
    return bool(antialias)


def _size(extent: int | Sequence[int], what: str) -> Size:
    sides = tuple(extent) if isinstance(extent, Sequence) else (extent, extent)
    if len(sides) != 2 or not all(isinstance(side, Integral) and side > 0 for side in sides):
        raise UsageError(f"{what} must be one size above 0, or a height and a width: {extent!r}")
    return int(sides[0]), int(sides[1])
