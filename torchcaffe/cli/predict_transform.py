"""How `predict` prepares each input: as the options say, or else as its data layer would."""

import argparse
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.arrays import Array
from ..core.options import net_options
from ..core.shapes import Shape, show
from ..errors import DefinitionError, ShapeError
from ..formats import Definition
from ..formats.files import require_file
from ..graph import Node, resolve
from ..layers.stock.sources import DataStandIn
from ..runtime.net_module import NetModule
from .predict_inputs import parse_mean, read_mean_image, subtract_mean


@dataclass(frozen=True)
class Preparation:
    size: Shape | None  # the height and width that an image is first resized to
    crop: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(1, np.float32))
    scale: float = 1.0
    mean_file: str | None = None
    from_layer: bool = False

    def apply(self, batch: Array) -> Array:
        """The crop is at the centre, as in TEST. Caffe's mirroring is random, so it is left out."""
        if self.crop:
            if batch.ndim != 4 or min(batch.shape[2:]) < self.crop:
                raise ShapeError(
                    f"its shape {show(batch.shape)} is too small for the data layer's crop_size "
                    f"{self.crop}; give a larger one, or --no-transform"
                )
            top, left = ((side - self.crop) // 2 for side in batch.shape[2:])
            batch = batch[:, :, top : top + self.crop, left : left + self.crop]
        return subtract_mean(batch, self.mean) * np.float32(self.scale)


def preparations(
    definition: Definition, model: NetModule, args: argparse.Namespace
) -> dict[str, Preparation]:
    found = {name: Preparation(tuple(model.input_shapes[name][2:])) for name in model.input_names}
    for node in [] if args.no_transform else _transforming_layers(definition, args):
        if (name := node.tops[0].name) in found:
            place = f"{node.label} of {definition.source}"
            found[name] = _as_layer(node, found[name], place, needs_mean=not args.mean)
    for name, preparation in found.items():
        mean = parse_mean(args.mean) if args.mean else preparation.mean
        scale = preparation.scale if args.scale is None else args.scale
        # The database's images had the size of their mean.
        is_sized_by_mean = preparation.size is None and mean.ndim > 1
        size = mean.shape[-2:] if is_sized_by_mean else preparation.size
        found[name] = replace(preparation, size=size, mean=mean, scale=scale)
    return found


def _transforming_layers(definition: Definition, args: argparse.Namespace) -> list[Node]:
    """Caffe gives a transform_param no effect in an Input or a Python layer."""
    if not any(layer.HasField("transform_param") for layer in definition.message.layer):
        return []
    return [
        node
        for node in resolve(definition, **net_options(args)).nodes
        if isinstance(node.layer, DataStandIn)
        and node.tops
        and node.message.HasField("transform_param")
        and not node.message.HasField("python_param")
    ]


def _as_layer(node: Node, plain: Preparation, place: str, needs_mean: bool) -> Preparation:
    message, settings = node.message, node.message.transform_param
    size, scale = (None if settings.crop_size else plain.size), settings.scale
    images = message.image_data_param
    if settings.crop_size and images.new_height and images.new_width:
        size = (images.new_height, images.new_width)
    if message.HasField("window_data_param"):  # it warps to the crop, and has its own scale
        size, scale = (settings.crop_size,) * 2, message.window_data_param.scale
    mean = np.array(settings.mean_value or [0], np.float32)
    if settings.mean_file and needs_mean:
        if settings.mean_value:
            raise DefinitionError(f"{place}: give mean_file or mean_value, not both")
        require_file(
            settings.mean_file, f"the mean_file in the transform_param of {place}; or give --mean"
        )
        mean = read_mean_image(settings.mean_file)
    return Preparation(size, settings.crop_size, mean, scale, settings.mean_file, from_layer=True)
