"""Layers without bottoms, and stand-ins for those that touch files."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ...core.fillers import Filler
from ...core.shapes import Shape, legacy_shape, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ..base import MANY, Layer, Param, Source
from ..context import Context
from ..forms import Branches, Form, holding
from ..plain.sources import Filled, Learned
from ..registry import stock_layer

_Item = TypeVar("_Item")


@stock_layer("Input")
class Input(Source):
    """The net's inputs. Top-level `input` fields become one."""

    def __init__(self, spec: Message) -> None:
        shapes = [tuple(shape.dim) for shape in spec.input_param.shape]
        self._shapes = _one_for_each_top(shapes, spec, "shape") if shapes else None

    def declared_shapes(self) -> Sequence[Shape] | None:
        return self._shapes


@stock_layer("DummyData")
class DummyData(Source):
    """Tops from fillers. Constant ones are filled once, the others on every forward."""

    def __init__(self, spec: Message) -> None:
        settings = spec.dummy_data_param
        shapes = [tuple(shape.dim) for shape in settings.shape]
        legacy = {axis: getattr(settings, axis) for axis in ("num", "channels", "height", "width")}
        if any(legacy.values()):
            if shapes:
                raise DefinitionError("give either shape, or num, channels, height and width")
            axes = [_one_for_each_top(sizes, spec, axis) for axis, sizes in legacy.items()]
            shapes = list(zip(*axes, strict=True))
        self.shapes = tuple(_one_for_each_top(shapes, spec, "shape"))
        fillers = [Filler.from_message(filler) for filler in settings.data_filler]
        self.fillers = _one_for_each_top(fillers or [Filler()], spec, "data_filler")
        for filler, shape in zip(self.fillers, self.shapes, strict=True):
            filler.check(shape)

    def declared_shapes(self) -> Sequence[Shape]:
        return self.shapes

    def as_torch(self, bottoms: Sequence[Shape]) -> Form | None:
        forms = list(map(_filled, self.fillers, self.shapes))
        return Branches(*filter(None, forms)) if all(forms) else None


def _filled(filler: Filler, shape: Shape) -> Form | None:
    if filler.type == "constant":
        return Filled(shape, filler.value)
    if filler.type == "uniform":
        return Filled(shape, filler.min, span=filler.max - filler.min)
    if filler.type == "gaussian" and filler.sparse < 0:
        return Filled(shape, filler.mean, filler.std)
    if filler.type == "bilinear":
        plane = filler.fill(torch.empty(1, 1, *shape[2:]))[0, 0].tolist()
        return Filled(shape, plane)
    return None


class DataStandIn(Source):
    """Takes the place of a data layer. Its tops become inputs, and its source stays closed."""

    def __init__(self, spec: Message) -> None:
        memory = spec.memory_data_param
        shape = (memory.batch_size, memory.channels, memory.height, memory.width)
        self._shapes = [shape, shape[:1]] if all(shape) and len(spec.top) == 2 else None
        if spec.type == "AnnotatedData":
            self._shapes = _annotated_shapes(spec)

    def declared_shapes(self) -> Sequence[Shape] | None:
        return self._shapes


def _annotated_shapes(spec: Message) -> list[Shape] | None:
    """Images at their final size, in colour unless forced to grey, and a truth of one box."""
    settings, resizing = spec.transform_param, spec.transform_param.resize_param
    height = settings.crop_size or settings.crop_h or resizing.height
    width = settings.crop_size or settings.crop_w or resizing.width
    channels = 1 if settings.force_gray else max(3, len(settings.mean_value))
    images: Shape = (spec.data_param.batch_size, channels, height, width)
    shapes = [images, (1, 1, 1, 8)]
    return shapes[: len(spec.top)] if all(images) and len(spec.top) <= 2 else None


@stock_layer("HDF5Output")
class HDF5OutputStandIn(Layer):
    """Writes its first two bottoms to a file, in a Net. The module writes nothing."""

    bottom_count = (2, MANY)
    top_count = (0, 0)

    def __init__(self, spec: Message) -> None:
        self.file_name: str = spec.hdf5_output_param.file_name

    def reshape(self, data: Shape, label: Shape, *others: Shape) -> list[Shape]:
        if legacy_shape(data)[0] != legacy_shape(label)[0]:
            raise ShapeError(f"its bottoms {show(data)} and {show(label)} differ in batch size")
        return []

    def caution(self, *bottoms: Shape) -> str | None:
        return f"only a torchcaffe.Net writes {self.file_name!r}"

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        return []

    def backward(self, ctx: Context) -> None:
        return None


@stock_layer("Parameter")
class Parameter(Layer):
    """Offers a learned blob as its top."""

    bottom_count = (0, 0)
    shares_data = True

    def __init__(self, spec: Message) -> None:
        self.shape: Shape = tuple(spec.parameter_param.shape.dim)

    def setup(self) -> list[Param]:
        return [Param("weight", self.shape)]

    def reshape(self) -> list[Shape]:
        return [self.shape]

    def forward(self, ctx: Context, weight: Tensor) -> Tensor:
        return weight.clone()  # nobody may write into the parameter through its top

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        # Caffe shares this diff too, so that a reader overwrites it. Ours accumulates.
        return g

    def as_torch(self, bottoms: Sequence[Shape], weight: Tensor) -> Form:
        return holding(Learned(self.shape), weight=weight)


def _one_for_each_top(items: Sequence[_Item], spec: Message, field: str) -> list[_Item]:
    if len(items) not in (1, len(spec.top)):
        raise DefinitionError(f"give one {field}, or one for each of the {len(spec.top)} tops")
    return list(items) * (len(spec.top) // len(items))
