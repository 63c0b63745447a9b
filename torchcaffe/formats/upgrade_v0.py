"""Rewrites V0 layers, `layers { layer { ... } }`, as V1 layers."""

from typing import Any

from ..errors import DefinitionError, warn
from .schema import Message

# V0 type: V1 type, and the block that takes its settings.
_TYPES = {
    "concat": ("CONCAT", "concat_param"),
    "conv": ("CONVOLUTION", "convolution_param"),
    "data": ("DATA", "data_param"),
    "dropout": ("DROPOUT", "dropout_param"),
    "hdf5_data": ("HDF5_DATA", "hdf5_data_param"),
    "images": ("IMAGE_DATA", "image_data_param"),
    "infogain_loss": ("INFOGAIN_LOSS", "infogain_loss_param"),
    "innerproduct": ("INNER_PRODUCT", "inner_product_param"),
    "lrn": ("LRN", "lrn_param"),
    "pool": ("POOLING", "pooling_param"),
    "window_data": ("WINDOW_DATA", "window_data_param"),
}
_TYPES_WITHOUT_SETTINGS = {
    "accuracy",
    "bnll",
    "euclidean_loss",
    "flatten",
    "hdf5_output",
    "im2col",
    "multinomial_logistic_loss",
    "relu",
    "sigmoid",
    "softmax",
    "softmax_loss",
    "split",
    "tanh",
}
_RENAMED = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_LAYER_FIELDS = {"name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param"}
_TRANSFORM_FIELDS = {"scale", "mean_file", "crop_size", "mirror"}


def upgrade_v0(net: Message) -> list[int]:
    """Upgrade `net.layers` in place. Return the position that each layer had before.

    A layer of an unknown type is left without one.
    """
    upgraded = type(net)().layers
    origins = []
    paddings: dict[str, Message] = {}
    for origin, outer in enumerate(net.layers):
        if not outer.HasField("layer"):
            raise DefinitionError(f"layer {outer.name!r} is in V1 syntax among V0 layers")
        _fold_padding(outer, paddings)
        for top in outer.top:
            paddings.pop(top, None)
        if outer.layer.type == "padding":
            paddings.update(dict.fromkeys(outer.top, outer))
        else:
            _upgrade_layer(outer.layer, upgraded.add(bottom=outer.bottom, top=outer.top))
            origins.append(origin)
    net.ClearField("layers")
    net.layers.extend(upgraded)
    return origins


def copy_field(target: Message, name: str, value: Any) -> None:
    """Set a field of any kind. A single value goes into a repeated field as its one item."""
    current = getattr(target, name)
    if hasattr(current, "extend"):
        current.extend(value if hasattr(value, "extend") else [value])
    elif hasattr(current, "CopyFrom"):
        current.CopyFrom(value)
    else:
        setattr(target, name, value)


def _fold_padding(outer: Message, paddings: dict[str, Message]) -> None:
    padding = next((paddings[name] for name in outer.bottom if name in paddings), None)
    if padding is None:
        return
    if outer.layer.type not in ("conv", "pool") or len(outer.bottom) * len(padding.bottom) != 1:
        raise DefinitionError(
            f"padding layer {padding.layer.name!r} must have one bottom and feed a conv or pool "
            f"layer, but feeds {outer.layer.name!r}"
        )
    outer.layer.pad = padding.layer.pad
    outer.bottom[0] = padding.bottom[0]


def _upgrade_layer(old: Message, new: Message) -> None:
    if old.type not in _TYPES and old.type not in _TYPES_WITHOUT_SETTINGS:
        new.name = old.name
        return
    kind, block_name = _TYPES.get(old.type, (old.type.upper(), None))
    kinds = new.DESCRIPTOR.fields_by_name["type"].enum_type.values_by_name
    new.type = kinds[kind].number
    block = getattr(new, block_name) if block_name else None
    for field, value in old.ListFields():
        name = _RENAMED.get(field.name, field.name.removeprefix("det_"))
        if name in _LAYER_FIELDS:
            copy_field(new, name, value)
        elif name in _TRANSFORM_FIELDS:
            copy_field(new.transform_param, name, value)
        elif block is not None and name in block.DESCRIPTOR.fields_by_name:
            copy_field(block, name, value)
        elif name != "type":
            warn(f"layer {old.name!r}: a V0 {old.type} layer ignores {field.name!r}, as in Caffe")
