"""Means: given, named by a data layer, or usual."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..core.shapes import show
from ..errors import DefinitionError, FormatError, ShapeError, UsageError, warn
from ..formats import Definition
from ..formats.arrays import read_mean
from ..formats.files import FilePath, missing_file
from .data_layers import DataLayer, locate
from .geometry import centre

Numbers = float | Sequence[float] | Array | Tensor


class Mean(NamedTuple):
    values: Array  # one number, one for each channel, or an image
    origin: str = ""
    file: Path | None = None


class DataSet(NamedTuple):
    name: str
    clue: str  # in the names that Caffe's examples give their files
    mean: tuple[float, float, float]
    order: str

    def __str__(self) -> str:
        return f"{self.name}'s, {listing(self.mean)} with the channel order {self.order}"


IMAGENET = DataSet("ImageNet", r"imagenet|ilsvrc", (104, 117, 123), "bgr")
# convert_cifar_data copies CIFAR's own planes, so these nets never saw OpenCV's order.
CIFAR10 = DataSet("CIFAR-10", r"cifar-?10(?!0)", (125.3, 123.0, 113.9), "rgb")


def given_mean(mean: Numbers | FilePath) -> Mean:
    if not isinstance(mean, str | PathLike):
        return Mean(as_numbers(mean, "mean"))
    values = read_mean(mean)
    if not (values.size and np.isfinite(values).all()):
        raise FormatError(f"{mean}: this mean is empty, or not finite; compute it again")
    return Mean(values.ravel() if values.shape[1:] == (1, 1) else values, str(mean), Path(mean))


def layers_mean(layer: DataLayer, channels: int) -> Mean:
    settings = layer.message.transform_param
    if not settings.mean_file:
        if len(settings.mean_value) not in (0, 1, channels):
            raise ShapeError(
                f"{layer.place} has {len(settings.mean_value)} mean values, but the input has "
                f"{channels} channel(s); give --mean or mean="
            )
        return Mean(np.array(settings.mean_value or [0], np.float32))
    if settings.mean_value:
        raise DefinitionError(f"{layer.place}: give mean_file or mean_value, not both")
    if path := locate(settings.mean_file, layer.path):
        return given_mean(path)
    known = _data_set(settings.mean_file) if channels == 3 else None
    if not layer.is_found:
        usual = f": the usual one is {known or IMAGENET}" if channels == 3 else ""
        place = f"the mean_file in the transform_param of {layer.place}; or give --mean or mean="
        raise missing_file(settings.mean_file, place + usual)
    missing = f"{layer.place} subtracts the mean in {settings.mean_file}, which is not here"
    if known:
        warn(f"{missing}, so {known.name}'s usual mean stands in; give --mean or mean= to choose")
        values = known.mean if known.order == channel_order_of(layer) else known.mean[::-1]
        return Mean(np.array(values, np.float32), f"{known.name}'s usual one")
    warn(f"{missing}, so none is subtracted. {_advice(channels, IMAGENET)}")
    return Mean(np.zeros(1, np.float32), "its file is missing")


def unknown_mean(definition: Definition, path: Path, channels: int, is_scaled: bool) -> Mean:
    """Grey nets often have a scale and no mean. Colour nets nearly always have a mean."""
    if channels == 3 or (channels == 1 and not is_scaled):
        known = _data_set(f"{definition.message.name} {path.name}") or IMAGENET
        nearby = sorted(path.parent.glob("*.binaryproto")) if path.is_file() else []
        hint = f". Beside the model lies {nearby[0]}" if nearby else ""
        warn(
            f"{definition.source}: no file tells the mean, so none is subtracted, and the results "
            f"may be wrong. {_advice(channels, known)}{hint}"
        )
    return Mean(np.zeros(1, np.float32), "no file tells it")


def channel_order_of(layer: DataLayer | None) -> str:
    source = Path(layer.message.data_param.source).name if layer else ""
    return CIFAR10.order if re.fullmatch(r"cifar10_(train|test)_l(m|evel)db", source) else "bgr"


def as_numbers(numbers: Numbers, what: str) -> Array:
    try:
        values = np.array(
            numbers.float().numpy(force=True) if isinstance(numbers, Tensor) else numbers,
            np.float32,
            ndmin=1,
        )
    except (TypeError, ValueError):
        values = np.zeros(0, np.float32)
    if not (values.size and np.isfinite(values).all()):
        raise UsageError(f"{what} must be one number, or one for each channel, not {numbers!r}")
    return values


def mean_planes(mean: Mean, channels: int) -> Tensor:
    """As channels x height x width, where a size of 1 stands for any."""
    values = torch.from_numpy(mean.values)
    planes = values[0] if values.dim() == 4 and len(values) == 1 else values
    if planes.dim() < 3:
        planes = planes[:, None, None] if planes.dim() == 1 else torch.atleast_2d(planes)[None]
    if planes.dim() == 3 and len(planes) != channels and planes.shape[2] == channels > 1:
        planes = planes.permute(2, 0, 1)
    if planes.dim() != 3 or (len(planes) != channels and planes.numel() != 1):
        raise ShapeError(
            f"{mean.origin}{': ' * bool(mean.origin)}a mean of shape {show(values.shape)} does not "
            f"fit an input with {channels} channel(s); give one value for each channel"
        )
    return planes.contiguous()


def fitted(mean: Tensor, rows: int, columns: int) -> Tensor:
    """A larger mean image is cropped at its centre, as Caffe crops in TEST."""
    if mean.shape[1:] == (1, 1):
        return mean
    if mean.shape[1] < rows or mean.shape[2] < columns:
        raise ShapeError(
            f"a mean of shape {show(mean.shape)} does not fit a picture of {rows}x{columns}; give "
            "one value for each channel, which for this mean is "
            + listing(mean.mean((1, 2)).tolist())
        )
    return centre(mean, rows, columns)


def listing(numbers: Sequence[float]) -> str:
    return ",".join(f"{number:.6g}" for number in numbers)


def _data_set(names: str) -> DataSet | None:
    return next((x for x in (CIFAR10, IMAGENET) if re.search(x.clue, names, re.IGNORECASE)), None)


def _advice(channels: int, known: DataSet) -> str:
    usual = f"The usual mean is {known}"
    if channels != 3:
        usual = "The usual grey net has no mean, and the scale 1/255"
    return f"{usual}. Give the model's as --mean or mean=, 0 for none, or name its train_val file"
