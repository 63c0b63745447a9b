"""Finds the data layer that fed a net's input: its own, or that of the file that trained it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import CaffeError, DefinitionError, UsageError, quoted, warn
from ..formats import Definition, parse_definition, read_definition
from ..formats.files import FilePath, read_prototxt
from ..formats.scan import UnknownField
from ..formats.schema import Message
from ..graph import State
from ..module.selection import Selection

_PICTURE_BLOCKS = ("transform_param", "data_param", "image_data_param", "window_data_param")


@dataclass(frozen=True)
class DataLayer:
    message: Message
    definition: Definition
    path: Path  # of its prototxt
    is_own: bool = False  # it is in the model's prototxt
    is_found: bool = False  # the user named neither it nor its file

    @property
    def place(self) -> str:
        return f"layer {self.message.name!r} of {self.definition.source}"

    @property
    def scale(self) -> float:
        is_window = self.message.HasField("window_data_param")  # which has a scale of its own
        return (self.message.window_data_param if is_window else self.message.transform_param).scale

    @property
    def crop(self) -> tuple[int, int] | None:
        settings = self.message.transform_param
        size = (settings.crop_size or settings.crop_h, settings.crop_size or settings.crop_w)
        return size if all(size) else None

    @property
    def resize(self) -> tuple[int, int] | None:
        """The size that the layer itself warps pictures to."""
        images, ssd = self.message.image_data_param, self.message.transform_param.resize_param
        if self.message.HasField("window_data_param"):
            return self.crop
        sizes = (images.new_height, images.new_width), (ssd.height, ssd.width)
        return next(filter(all, sizes), None)

    def holds(self, field: UnknownField) -> bool:
        """Whether that is a part of its transform_param."""
        layers = zip(self.definition.origins, self.definition.message.layer, strict=True)
        is_here = any(origin == field.layer and x == self.message for origin, x in layers)
        return is_here and field.path[:1] == ("transform_param",)

    def complain(self, error: Exception) -> None:
        """A file that merely lies beside the model must not keep that from running."""
        if not self.is_found:
            raise error
        warn(str(error))


def own_layer(selection: Selection, path: Path, name: str) -> DataLayer | None:
    definition = selection.definition
    state = State.of(definition.message, selection.phase, selection.level, selection.stages)
    for layer in filter(state.keeps, _picture_layers(definition)):
        if layer.top[0] == name:
            return DataLayer(layer, definition, path, is_own=True)
    return None


def named_layer(train_val: FilePath, deploy: Definition, name: str) -> DataLayer:
    definition = read_definition(train_val)
    layers = _picture_layers(definition)
    feeding = _feeding(definition, deploy, name) or [x for x in layers if x.top[0] == name]
    if not feeding and len({layer.top[0] for layer in layers}) != 1:
        raise DefinitionError(
            f"{train_val}: no data layer with a transform_param feeds {name!r} here; give the "
            "prototxt that trained the model, or the mean and the scale themselves"
        )
    return DataLayer(_for_testing(definition, feeding or layers), definition, Path(train_val))


def layer_beside(deploy: Definition, path: Path, name: str) -> DataLayer | None:
    """From a prototxt in the same folder that has the same layers."""
    found, skeleton = [], None
    for other, definition in _training_files(path):
        # From the text, since the message may have a new head.
        skeleton = skeleton or _skeleton(parse_definition(deploy.text) if deploy.text else deploy)
        if skeleton <= _skeleton(definition) and (feeding := _feeding(definition, deploy, name)):
            layer = _for_testing(definition, feeding)
            found.append(DataLayer(layer, definition, other, is_found=True))
    if len({_arithmetic(layer) for layer in found}) > 1:
        warn(
            f"{deploy.source}: {quoted(layer.path.name for layer in found)} beside it prepare "
            "pictures differently, so none is used; name one as train_val (--train-val)"
        )
        return None
    # A training net may resize at random.
    return min(found, key=lambda layer: layer.message.transform_param.mirror, default=None)


def locate(named: str, prototxt: Path) -> Path | None:
    """A file that a prototxt names. Caffe starts from the working directory; downloads move."""
    name = Path(named.replace("\\", "/"))
    above = [folder / name for folder in prototxt.absolute().parents[:3]]
    for path in Path(named), prototxt.parent / name, *above, prototxt.parent / name.name:
        with suppress(OSError):
            if path.is_file():
                return path
    return None


def first_picture_top(definition: Definition) -> str:
    if not (layers := _picture_layers(definition)):
        raise UsageError(f"{definition.source}: this net has no input that takes pictures")
    return str(layers[0].top[0])


def _picture_layers(definition: Definition) -> list[Message]:
    """Caffe gives a transform_param no effect in an Input or a Python layer."""
    return [
        layer
        for layer in definition.message.layer
        if layer.top
        and not (layer.bottom or layer.type == "Input" or layer.HasField("python_param"))
        and any(map(layer.HasField, _PICTURE_BLOCKS))
    ]


def _for_testing(definition: Definition, layers: list[Message]) -> Message:
    state = State.of(definition.message, "test", 0, None)
    return next(filter(state.keeps, layers), layers[0])


def _feeding(definition: Definition, deploy: Definition, name: str) -> list[Message]:
    """The data layers whose top goes where the input `name` goes in `deploy`."""
    uses = {
        (layer.name, index)
        for layer in deploy.message.layer
        for index, bottom in enumerate(layer.bottom)
        if bottom == name
    }
    tops = {
        bottom
        for layer in definition.message.layer
        for index, bottom in enumerate(layer.bottom)
        if (layer.name, index) in uses
    }
    return [layer for layer in _picture_layers(definition) if layer.top[0] in tops]


def _training_files(path: Path) -> Iterator[tuple[Path, Definition]]:
    for other in sorted(path.parent.glob("*.prototxt")) if path.is_file() else []:
        # The folder's other files may be anything.
        with suppress(CaffeError, OSError):
            if other.is_file() and not other.samefile(path):
                text = read_prototxt(other)
                if "data_param" in text or "transform_param" in text or "source:" in text:
                    yield other, parse_definition(text, str(other))


def _skeleton(definition: Definition) -> set[tuple[object, ...]]:
    """What a deploy file shares with its training file, and with few others."""
    layers = [layer for layer in definition.message.layer if layer.bottom]
    weighted: set[tuple[object, ...]] = {
        (layer.name, width)
        for layer in layers
        if (width := layer.convolution_param.num_output or layer.inner_product_param.num_output)
    }
    return weighted or {(layer.name, layer.type) for layer in layers}


def _arithmetic(layer: DataLayer) -> tuple[object, ...]:
    settings = layer.message.transform_param
    return (*settings.mean_value, Path(settings.mean_file).name, layer.scale, layer.crop)
