"""Puts what `torchcaffe.transform` gives before a model, so that its export takes pictures."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from torchcaffe.core.shapes import Shape
from torchcaffe.errors import UsageError, quoted
from torchcaffe.module import CaffeModule
from torchcaffe.preprocessing import Transform, transform
from torchcaffe.runtime.net_module import source_of

from .free_sizes import FreeSizes
from .probing import Shapes
from .running import working_copy

Preprocess = Transform | Mapping[str, Transform] | None


class Prepared(nn.Module):
    """Takes bytes as (N, H, W, C); or with an `input_range`, floats as (N, C, H, W)."""

    def __init__(self, net: nn.Module, names: list[str], transforms: dict[str, Transform]) -> None:
        super().__init__()
        self.net, self.places = net, [names.index(name) for name in transforms]
        self.preprocess = nn.ModuleList(transforms.values())
        self.output_names = getattr(net, "output_names", None)

    def forward(self, *inputs: Tensor) -> Any:
        blobs = list(inputs)
        for place, prepare in zip(self.places, self.preprocess, strict=True):
            is_planar = blobs[place].is_floating_point()
            blobs[place] = prepare(blobs[place] if is_planar else blobs[place].permute(0, 3, 1, 2))
        return self.net(*blobs)


def picture_inputs(shapes: Mapping[str, Shape]) -> list[str]:
    return [name for name, shape in shapes.items() if len(shape) == 4 and shape[2:] != (1, 1)]


def picture_transforms(model: CaffeModule, options: Mapping[str, Any]) -> dict[str, Transform]:
    """One for each input for pictures, unless the options name an input."""
    names = [options["input_name"]] if "input_name" in options else None
    if not (names := names or picture_inputs(model.input_shapes)):
        raise UsageError(f"{source_of(model)}: no input takes pictures, so none is preprocessed")
    return {name: transform(model, **{**options, "input_name": name}) for name in names}


def transforms_for(preprocess: Preprocess, shapes: Shapes, source: str) -> dict[str, Transform]:
    """Working copies, by input."""
    pictures = picture_inputs(shapes)
    if isinstance(preprocess, Transform):
        if len(pictures) != 1:
            raise UsageError(
                f"{source}: the net has {len(pictures)} inputs for pictures; give preprocess as a "
                "dict, from an input's name to its transform"
            )
        preprocess = {pictures[0]: preprocess}
    given = {} if preprocess is None else preprocess
    if not isinstance(given, Mapping) or not all(isinstance(x, Transform) for x in given.values()):
        raise UsageError("preprocess takes what torchcaffe.transform gives")
    for name, prepare in given.items():
        if name not in pictures or shapes[name][1] != prepare.settings.channels:
            raise UsageError(
                f"{source}: {name!r} is no input for pictures of {prepare.settings.channels} "
                f"channel(s); those for pictures are {quoted(pictures)}"
            )
    return {name: working_copy(prepare) for name, prepare in given.items()}


def blob_shapes(shapes: Shapes, transforms: Mapping[str, Transform]) -> Shapes:
    """What the net gets."""
    sizes = {name: prepare.settings.geometry.final_size for name, prepare in transforms.items()}
    return shapes | {name: (*shapes[name][:2], *size) for name, size in sizes.items() if size}


def for_pictures(sizes: FreeSizes, transforms: Mapping[str, Transform], free: bool) -> FreeSizes:
    """From the net's sizes to those of the file's inputs."""

    def pictures(shapes: Shapes, more: tuple[int, int]) -> Shapes:
        shapes = dict(shapes)
        for name, prepare in transforms.items():
            (batch, channels, *own), settings = shapes[name], prepare.settings
            size = list(settings.geometry.resize or own)[:: -1 if settings.transpose else 1]
            if free and (settings.geometry.resize or settings.geometry.crop):
                size = [side + step for side, step in zip(size, more, strict=True)]
            is_planar = settings.input_range is not None
            shapes[name] = (batch, channels, *size) if is_planar else (batch, *size, channels)
        return shapes

    names = {(name, i): word for (name, i), word in sizes.names.items() if name not in transforms}
    for name, prepare in transforms.items():
        first = 1 if prepare.settings.input_range is None else 2
        names |= {(name, 0): "batch"} if (name, 0) in sizes.names else {}
        names |= {(name, first): "height", (name, first + 1): "width"} if free else {}
    checked = [pictures(sizes.checked[0], (0, 0)), pictures(sizes.checked[-1], (13, 30))]
    checked = checked if names else checked[:1]
    return replace(sizes, names=names, traced=pictures(sizes.traced, (64, 128)), checked=checked)
