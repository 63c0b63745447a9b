"""Turns the files given to `predict` into input blobs."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from ..core.picture_options import mean_option, transform_options
from ..core.shapes import Shape, show
from ..errors import FormatError, ShapeError, UsageError, printable
from ..formats.arrays import is_npy, read_npy
from ..module import CaffeModule
from ..module.model import selection_of
from ..preprocessing import transform
from ..preprocessing.data_layers import named_layer, own_layer
from ..preprocessing.geometry import Geometry
from ..preprocessing.means import fitted, given_mean, layers_mean, listing


class PictureReader:
    """Prepares images by `transform`."""

    def __init__(self, model: CaffeModule, name: str, path: str, args: argparse.Namespace) -> None:
        shape = model.input_shapes[name]
        if len(shape) != 4 or shape[1] not in (1, 3):
            raise UsageError(
                f"{path}: an input of shape {show(shape)} is no image; give a .npy file"
            )
        self.prepare = transform(model, input_name=name, **transform_options(args))
        self.device = args.device
        self.mean_file = self.prepare.settings.mean_file
        self.description = f"images for {name!r}: {self.prepare.describe()}"

    def read(self, path: str) -> Tensor:
        try:
            return self.prepare(path)[None].to(self.device)
        except FormatError:
            raise FormatError(f"{path}: this is neither an image nor a .npy file") from None


class ArrayReader:
    """Arrays are in the blob's layout, and may be prepared already. So they are never resized,
    and no file that the user did not name applies to them."""

    def __init__(self, model: CaffeModule, name: str, args: argparse.Namespace) -> None:
        selection, self.shape = selection_of(model), model.input_shapes[name]
        layer = None if args.no_transform else own_layer(selection, Path(args.prototxt), name)
        is_picture = name in _picture_inputs(model.input_shapes)  # labels stay as they are
        if args.train_val and is_picture:
            layer = named_layer(args.train_val, selection.definition, name)
        mean, scale = (mean_option(args.mean), args.scale) if layer or is_picture else (None, None)
        if mean is None and layer:
            chosen = layers_mean(layer, self.shape[1] if len(self.shape) > 1 else 1)
        else:
            chosen = given_mean(0 if mean is None else mean)
        self.mean, self.mean_file = torch.from_numpy(chosen.values), chosen.file
        self.scale = (layer.scale if layer else 1) if scale is None else scale
        self.geometry, self.device = Geometry(crop=layer.crop if layer else None), args.device
        mean_words = str(chosen.file or listing(chosen.values.tolist()))
        self.description = printable(
            f"arrays for {name!r}: {self.geometry}, mean {mean_words}, scale {self.scale:.6g}"
            + (f"; by {layer.place}" if layer else "")
        )

    def read(self, path: str) -> Tensor:
        batch = torch.from_numpy(read_npy(path))
        batch = batch[None] if batch.dim() == len(self.shape) - 1 else batch
        try:
            if self.geometry.crop and batch.dim() != 4:
                raise ShapeError(f"its shape {show(batch.shape)} has no centre to crop")
            batch = self.geometry.cropped(batch)
            return ((batch - self._mean_for(batch)) * self.scale).to(self.device)
        except ShapeError as error:
            raise ShapeError(f"{path}: {error}") from None

    def _mean_for(self, batch: Tensor) -> Tensor:
        mean = self.mean
        if mean.numel() == 1:
            return mean.reshape(())
        if mean.shape == batch.shape[1:2]:
            return mean.reshape(-1, *[1] * (batch.dim() - 2))
        if batch.dim() == 4 and mean.dim() in (2, 3):
            mean = fitted(mean.reshape(-1, *mean.shape[-2:]), *batch.shape[2:])
        if mean.shape != batch.shape[1:]:
            raise ShapeError(
                f"a mean of shape {show(self.mean.shape)} does not fit an input of shape "
                f"{show(batch.shape)}; give --mean one value for each channel"
            )
        return mean


Reader = PictureReader | ArrayReader


def readers(
    model: CaffeModule, runs: list[dict[str, str]], args: argparse.Namespace
) -> dict[tuple[str, str], Reader]:
    """By an input's name and a file for it."""
    made: dict[tuple[str, bool], Reader] = {}
    found = {}
    for name, path in (pair for files in runs for pair in files.items()):
        if (key := (name, is_array := is_npy(path))) not in made:
            made[key] = (
                ArrayReader(model, name, args)
                if is_array
                else PictureReader(model, name, path, args)
            )
        found[name, path] = made[key]
    return found


def _picture_inputs(shapes: dict[str, Shape]) -> list[str]:
    sized = [name for name, shape in shapes.items() if len(shape) == 4 and shape[2:] != (1, 1)]
    return sized or list(shapes)[:1]
