"""Joins nodes that one operator can stand for."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from .graph import Node, Slot

_FOLDS_INTO = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")
_LOWEST = torch.finfo(torch.float32).min


def fold(nodes: Sequence[Node], kept: Sequence[Slot]) -> list[Node]:
    """The slots in `kept` stay as they are."""
    uses = Counter([*kept, *(slot for node in nodes for slot in node.reads())])
    makers: dict[Slot | None, Node] = {}
    gone = set()
    for node in nodes:
        first = node.inputs[0] if node.inputs else None
        maker = makers.get(first) if first and uses[first] == 1 else None
        if maker and _take_in(maker, node):
            maker.outputs = node.outputs
            gone.add(node)
            node = maker
        elif maker and (_take_padding(maker, node) or _take_slice(maker, node)):
            node.inputs[0] = maker.inputs[0]
            gone.add(maker)
        if len(node.outputs) == 1:
            makers[node.outputs[0]] = node
    return [node for node in nodes if node not in gone]


def _constants(node: Node) -> list[Tensor] | None:
    """Its inputs after the first, if all are constants."""
    found = [slot.constant for slot in node.inputs[1:] if slot and slot.constant is not None]
    return found if len(found) == len(node.inputs) - 1 else None


def _held(tensor: Tensor) -> Slot:
    return Slot(tensor.dtype, tuple(tensor.shape), tensor)


def _affine(node: Node, dims: Sequence[object]) -> tuple[Tensor, Tensor] | None:
    """The factor and the offset that the node applies to each channel, in float64."""
    channels, given = dims[1], _constants(node)
    if not given or not isinstance(channels, int) or len(node.outputs) != 1:
        return None
    if node.kind == "BatchNormalization":
        weight, bias, mean, variance = (x.double() for x in given)
        factor = weight / (variance + node.attributes.get("epsilon", 1e-5)).sqrt()
        return factor, bias - mean * factor
    shape = [*[1] * (len(dims) - given[0].dim()), *given[0].shape]
    if node.kind not in ("Mul", "Add") or len(shape) != len(dims) or shape[1] not in (1, channels):
        return None
    if given[0].numel() != shape[1]:
        return None
    terms = given[0].double().flatten().expand(channels)
    return (terms, terms * 0) if node.kind == "Mul" else (torch.ones_like(terms), terms)


def _take_in(product: Node, follower: Node) -> bool:
    """Puts a BatchNorm, a Scale or a Bias into the weights before it."""
    given = _constants(product) if product.kind in _FOLDS_INTO else None
    if not given or not (dims := product.outputs[0].dims) or not (terms := _affine(follower, dims)):
        return False
    is_ours = product.attributes == {"transB": 1} and all(x.dim() == 1 for x in given[1:])
    if product.kind == "Gemm" and not is_ours:
        return False
    (factor, offset), weight = terms, given[0]
    bias = (given[1] * factor + offset if len(given) > 1 else offset).to(weight.dtype)
    if product.kind == "ConvTranspose":  # whose weight is (in, out / groups, ...)
        groups = product.attributes.get("group", 1)
        factor = factor.reshape(groups, -1).repeat_interleave(len(weight) // groups, 0)
    factor = factor.reshape(*factor.shape, *[1] * (weight.dim() - factor.dim()))
    weight = weight * factor.to(weight.dtype)
    if not (weight.sum() + bias.sum()).isfinite():
        return False
    product.inputs[1:3] = [_held(weight), _held(bias)]
    return True


def _take_padding(pad: Node, window: Node) -> bool:
    given = _constants(pad) if pad.kind == "Pad" else None
    settings = window.attributes
    if not given or len(given) > 2 or pad.attributes.get("mode", "constant") != "constant":
        return False
    if len(window.outputs) != 1 or not {"pads", "kernel_shape"} <= settings.keys():
        return False
    if settings.get("ceil_mode") or settings.get("auto_pad", b"NOTSET") != b"NOTSET":
        return False
    filling, sides = float(given[1]) if len(given) > 1 else 0.0, given[0].reshape(2, -1)
    if sides[:, :2].any() or sides.min() < 0:
        return False
    pads = (sides[:, 2:].flatten() + torch.tensor(settings["pads"])).tolist()
    fits = all(side < size for side, size in zip(pads, settings["kernel_shape"] * 2, strict=True))
    is_maximum = window.kind == "MaxPool" and filling <= _LOWEST and fits
    if not (is_maximum or (window.kind == "Conv" and filling == 0)):
        return False
    settings["pads"] = pads
    return True


def _take_slice(first: Node, second: Node) -> bool:
    """A Crop cuts one axis after the other."""
    if not (first.kind == second.kind == "Slice" and first.layer == second.layer):
        return False
    one, other = _constants(first), _constants(second)
    if not (one and other and len(one) == len(other) == 3):
        return False
    joined = [torch.cat(pair) for pair in zip(one, other, strict=True)]
    if joined[2].min() < 0 or len(joined[2].unique()) < len(joined[2]):
        return False
    second.inputs[1:] = map(_held, joined)
    return True
