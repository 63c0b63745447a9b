"""`transform`: from a model and the user's options to a Transform."""

import operator
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.shapes import show
from ..errors import UnsupportedError, UsageError, did_you_mean, quoted
from ..formats.files import FilePath
from ..module import CaffeModule
from ..module.model import files_of, selection_of
from ..module.selection import Selection
from ..module.stock import StockModule, origin_of, selection_of_stock
from ..runtime import OptimizedModule
from .data_layers import DataLayer, first_picture_top, layer_beside, named_layer, own_layer
from .framing import Extent, choose_geometry
from .geometry import Size
from .means import (
    Numbers,
    as_numbers,
    channel_order_of,
    given_mean,
    layers_mean,
    mean_planes,
    unknown_mean,
)
from .module import Settings, Transform

_Shapes = Mapping[str, Sequence[int]]


def transform(
    model: nn.Module | FilePath,
    mean: Numbers | FilePath | None = None,
    scale: Numbers | None = None,
    channel_order: str | None = None,
    resize: Extent = None,
    crop: Extent = None,
    antialias: bool | None = None,
    *,
    train_val: FilePath | bool = True,
    transpose: bool = False,
    input_range: float | None = None,
    input_order: str = "rgb",
    input_name: str | None = None,
) -> Transform:
    """The module that turns pictures into a model's input: `(pixel - mean) * scale`, from 0..255.

    `model` is what `load`, `optimize` or `to_torch` gives, or a prototxt's path. What is not given
    comes from a `transform_param`: that in the file `train_val`, the model's own, or that of a
    prototxt with the same layers in its folder. `train_val=False` reads none.

    - `mean`: numbers in the model's channel order, or a binaryproto or .npy file. `scale`: numbers.
    - `channel_order`: the model's, "bgr" as is usual, or "rgb".
    - `resize`: a height and a width, the shorter side, or False. By default, the input's size.
    - `crop`: the size of the centre to keep, True for the input's, or False.
    - `antialias`: whether to shrink with smoothing. It does, unless the data layer resizes without.
    - `transpose`: swap height and width, for models trained from MATLAB.
    - `input_range`: white in an array or tensor of floats: 255, or 1 after ToTensor.
    - `input_order`: the colours of an array or tensor: "rgb", or "bgr" after cv2.imread.
    - `input_name`: the input to prepare, if the model has several.
    """
    if input_range is not None and not input_range > 0:
        raise UsageError(f"input_range is the value of white, such as 1 or 255: {input_range!r}")
    selection, path, shapes = _described(model)
    name = _picture_input(selection, shapes, input_name)
    layer = data_layer(selection, path, name, train_val)
    shape = shapes.get(name)
    channels = shape[1] if shape else _channels_of(layer)
    if mean is not None or train_val is False:
        chosen = given_mean(0 if mean is None else mean)
    elif layer:
        chosen = layers_mean(layer, channels)
    else:
        chosen = unknown_mean(selection.definition, path, channels, scale is not None)
    planes = mean_planes(chosen, channels)
    mean_size = None if planes.shape[1:] == (1, 1) else (planes.shape[1], planes.shape[2])
    size = (shape[2], shape[3]) if shape else None
    geometry = choose_geometry(size, layer, mean_size, resize, crop, antialias)
    if mean is None and layer and not layer.is_own and not _covers(mean_size, geometry.final_size):
        planes = planes.mean((1, 2), keepdim=True)  # the net runs at another size than it learned
    settings = Settings(
        channels,
        _order(channel_order or channel_order_of(layer), "channel_order"),
        geometry,
        transpose,
        input_range,
        _order(input_order, "input_order"),
        layer.place if layer else "",
        chosen.origin,
        chosen.file,
    )
    factors = _factors((layer.scale if layer else 1) if scale is None else scale, channels)
    return Transform(settings, planes, factors).to(_dtype_of(model))


def data_layer(
    selection: Selection, path: Path, name: str, train_val: FilePath | bool
) -> DataLayer | None:
    """The layer whose settings count for an input."""
    if train_val is False:
        return None
    if train_val is True:
        layer = own_layer(selection, path, name) or layer_beside(selection.definition, path, name)
    else:
        layer = named_layer(train_val, selection.definition, name)
    if layer:
        for field in filter(layer.holds, layer.definition.unknown):
            layer.complain(
                UnsupportedError(
                    f"{layer.definition.source}:{field.line}: {field.text}; give the mean and the "
                    "scale yourself, with train_val=False (--no-transform)"
                )
            )
    return layer


def _described(model: nn.Module | FilePath) -> tuple[Selection, Path, _Shapes]:
    """The model's definition, the file that this came from, and the inputs' shapes."""
    if isinstance(model, str | PathLike):
        selection = Selection.of(model)
        return selection, Path(model), selection.resolve()[0].input_shapes
    if isinstance(model, OptimizedModule):
        model = model.model
    if isinstance(model, CaffeModule):
        selection, files = selection_of(model), files_of(model)
    elif isinstance(model, StockModule):
        selection, files = selection_of_stock(model), list(map(Path, origin_of(model).files))
    else:
        raise UsageError(
            "transform takes what load, optimize or to_torch gives, or a prototxt's path, not "
            f"{type(model).__name__}"
        )
    path = Path(selection.source)
    # The working directory may have changed since. A link's folder counts, not its target's.
    if files and path.resolve() != files[0]:
        path = files[0]
    return selection, path, model.input_shapes


def _picture_input(selection: Selection, shapes: _Shapes, name: str | None) -> str:
    if not shapes:  # a training file, whose data layers do not tell them
        return name or first_picture_top(selection.definition)
    if name is not None and name not in shapes:
        raise UsageError(
            f"{selection.source}: there is no input {name!r}{did_you_mean(name, shapes)}; the "
            f"inputs are {quoted(shapes)}"
        )
    names = [x for x, shape in shapes.items() if len(shape) == 4 and name in (None, x)]
    if not names:
        found = ", ".join(f"{x!r} {show(shape)}" for x, shape in shapes.items())
        raise UsageError(f"{selection.source}: pictures need an input of four axes, not {found}")
    # Labels may have four axes too.
    return min(names, key=lambda x: tuple(shapes[x][2:]) == (1, 1))


def _channels_of(layer: DataLayer | None) -> int:
    """For a prototxt that declares no input."""
    message = layer.message if layer else None
    if message and (message.transform_param.force_gray or not message.image_data_param.is_color):
        return 1
    if message and (
        message.HasField("image_data_param")
        or message.transform_param.force_color
        or len(message.transform_param.mean_value) == 3
    ):
        return 3
    if layer and layer.message.transform_param.mean_file:
        return len(layers_mean(layer, 3).values)
    raise UsageError(
        "this prototxt does not tell whether its pictures have colour; give transform the loaded "
        "model, and this file as train_val"
    )


def _covers(mean: Size | None, picture: Size | None) -> bool:
    return mean is None or (picture is not None and all(map(operator.ge, mean, picture)))


def _factors(scale: Numbers, channels: int) -> Tensor:
    factors = torch.from_numpy(as_numbers(scale, "scale")).reshape(-1, 1, 1)
    if len(factors) not in (1, channels) or not factors.all():
        raise UsageError(f"scale must be one number, or one for each channel, and not 0: {scale}")
    return factors


def _order(order: str, what: str) -> str:
    if str(order).lower() not in ("bgr", "rgb"):
        raise UsageError(f"{what} must be 'bgr' or 'rgb', not {order!r}")
    return order.lower()


def _dtype_of(model: nn.Module | FilePath) -> torch.dtype:
    held = model.parameters() if isinstance(model, nn.Module) else ()
    return next((x.dtype for x in held if x.is_floating_point()), torch.float32)
