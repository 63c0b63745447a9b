"""Pictures of any kind, as tensors of channels x height x width."""

import sys
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..core.shapes import show
from ..data.images import read_image
from ..errors import ShapeError, UsageError
from ..formats.arrays import is_npy
from ..kernels.modes import is_tracing, is_transforming

_LUMA = {"r": 0.299, "g": 0.587, "b": 0.114}  # OpenCV's, and so Caffe's
_FAINTEST_PEAK = 3  # pixels from 0 to 1 stay below it, also after torchvision's Normalize


def as_planes(picture: Any, channels: int, input_order: str) -> tuple[Tensor, str]:
    """A picture or a batch, with the channels before the height, and the order of its colours."""
    if isinstance(picture, str | PathLike):
        return _read(fspath(picture), channels), "bgr"
    if isinstance(picture, Tensor):
        return _channels_first(picture, channels, usual_axis=-3), input_order
    if isinstance(picture, np.ndarray):
        return _channels_first(_from_array(picture), channels, usual_axis=-1), input_order
    # Whoever holds one of Pillow's images has imported it.
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(picture, pillow.Image):
        return _channels_first(_from_array(_from_pillow(picture, channels)), channels, -1), "rgb"
    raise UsageError(
        "a picture is a path, a PIL image, an array or a tensor, and a batch is a list of them; "
        f"this is a {type(picture).__name__}"
    )


def as_levels(planes: Tensor, input_range: float | None, dtype: torch.dtype) -> Tensor:
    """Floats from 0 to 255."""
    levels = planes.to(dtype)
    if planes.dtype == torch.uint8:
        return levels
    if planes.dtype == torch.uint16:
        return (levels / 256).floor()  # as OpenCV reads a 16-bit file
    if input_range is not None:
        return levels * (255 / input_range)
    has_values = not (is_tracing() or is_transforming() or levels.is_meta) and levels.numel()
    if has_values and 0 < levels.detach().abs().max() < _FAINTEST_PEAK:
        raise UsageError(
            f"these {planes.dtype} pixels would be all but black on Caffe's scale of 0 to 255; "
            "give transform input_range=1 if they run from 0 to 1, as ToTensor's do, or else "
            "input_range=255"
        )
    return levels


def with_colours(levels: Tensor, order: str, channels: int, wanted: str) -> Tensor:
    """As OpenCV reads a file for a colour or a grey net. Alpha is dropped, not blended."""
    if channels not in (1, 3):
        return levels
    if levels.shape[-3] == 1:
        return levels.expand(*levels.shape[:-3], channels, -1, -1)
    planes = dict(zip(order, levels.unbind(-3), strict=False))
    if channels == 3:
        return torch.stack([planes[colour] for colour in wanted], -3)
    red, green, blue = (planes[colour] * share for colour, share in _LUMA.items())
    return (red + green + blue).unsqueeze(-3)


def _read(path: str, channels: int) -> Tensor:
    if channels not in (1, 3):
        raise UsageError(f"{path}: the input has {channels} channels; give an array or a tensor")
    if is_npy(path):
        raise UsageError(f"{path}: this is an array; open it with numpy.load, and give that")
    return torch.from_numpy(read_image(path, channels == 3))


def _from_array(array: Array) -> Tensor:
    if array.dtype.kind not in "uif":
        raise UsageError(f"a picture holds numbers, not {array.dtype}")
    is_kept = array.dtype.kind == "u" and array.itemsize <= 2
    # A copy, since torch takes neither negative strides nor memory that is read-only.
    return torch.from_numpy(array.astype(array.dtype.type if is_kept else np.float32, order="C"))


def _from_pillow(image: Any, channels: int) -> Array:
    from PIL import ImageOps

    upright: Any = ImageOps.exif_transpose(image)
    if upright.mode == "F":
        return np.atleast_3d(upright)
    if upright.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
        return np.atleast_3d(np.asarray(upright).clip(0, 65535).astype(np.uint16))
    if upright.has_transparency_data:
        upright = upright.convert("RGBA")
    return np.atleast_3d(upright.convert("L" if channels == 1 else "RGB"))


def _channels_first(pixels: Tensor, channels: int, usual_axis: int) -> Tensor:
    """The channels are on the axis whose size allows it; if both do, on the usual one."""
    if pixels.dtype == torch.bool or pixels.is_complex():
        raise UsageError(f"a picture holds numbers, not {pixels.dtype}")
    allowed = (1, 3, 4) if channels in (1, 3) else (channels,)
    planes = pixels[None] if pixels.dim() == 2 else pixels
    if planes.dim() in (3, 4) and 0 not in planes.shape[-3:]:
        for axis in (-3,) if pixels.dim() == 2 else (usual_axis, -4 - usual_axis):
            if planes.shape[axis] in allowed:
                return planes.movedim(axis, -3)
    raise ShapeError(
        f"shape {show(pixels.shape)} is no picture for an input with {channels} channel(s); give "
        "(C, H, W) or (H, W, C), with a batch axis before them or without"
    )
