"""The definition that a caffemodel holds: Caffe saves each layer's settings beside its blobs.

They are stored by field number, and forks give a number several meanings. So only BVLC's layers
are read, and only where no fork's reading of the same bytes differs.
"""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ..errors import DefinitionError, FormatError
from . import schema
from .files import FilePath, is_binary
from .framing import fields, framed
from .prototxt import Definition, parse_definition
from .scan import UnknownField
from .schema import Message
from .upgrade import upgrade_net

_LAYER_LISTS = {2: "layers", 100: "layer"}  # a net's fields, by number
_WIRING = ("name", "type", "bottom", "top", "layer")
_FIRST_CLASHING_BLOCK = 132


def is_caffemodel(path: FilePath) -> bool:
    """Whether it is a binary net, by its outermost fields."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        if not is_binary(file.read(1024).decode(errors="replace")):
            return False
        try:
            found = {(f.number, f.is_delimited) for f in fields(file, 0, file.seek(0, io.SEEK_END))}
        except DecodeError:
            return False
    is_solver_state = (1, False) in found
    return not is_solver_state and any((number, True) in found for number in _LAYER_LISTS)


def recover_definition(path: FilePath, stock_types: Collection[str]) -> Definition:
    """The net as its prototxt had it. A layer that is not certain is listed in `unknown`.

    BVLC's types are the `stock_types`, and those that its schema names a block after.
    """
    names = schema.bvlc().LayerParameter.DESCRIPTOR.fields_by_name
    blocks = {_stem(name) for name in names if name.endswith("_param")}
    try:
        with Path(path).open("rb") as file:
            net, doubts = _read_net(file)
        strangers = _unknown_numbers(net)
        origins = upgrade_net(net)
    except (DecodeError, DefinitionError) as error:
        raise FormatError(
            f"{path}: its layers cannot be read ({error}); give its prototxt"
        ) from None
    if not any(layer.top for layer in net.layer):
        raise FormatError(f"{path}: this holds weights alone, without the net; give its prototxt")

    reasons: dict[int, str] = {}  # by a layer's identity
    layers = list(net.layer)
    foreign = {n.type for n in layers if n.type not in stock_types and n.type.lower() not in blocks}
    is_forks = bool(doubts or strangers) or bool(foreign)
    for layer, origin in zip(layers, origins, strict=True):
        if layer.type in foreign:
            reasons[id(layer)] = "its type is not BVLC Caffe's, and forks number settings freely"
        elif not (layer.bottom or layer.top):
            reasons[id(layer)] = "only its weights were saved"
        elif reason := doubts.get(origin) or _clash(layer, is_forks):
            reasons[id(layer)] = reason
    _undo_selection(net)
    kept = _without_inserted_splits(layers)
    unknown = [
        UnknownField(0, position, ("type",), _refusal(reasons[id(layer)]))
        for position, layer in enumerate(kept)
        if id(layer) in reasons
    ]
    if strangers:
        unknown.append(UnknownField(0, None, ("net",), _refusal(_forks_field("", strangers[0]))))
    plain = type(net)(name=net.name or None, force_backward=net.force_backward or None, layer=kept)
    plain.DiscardUnknownFields()
    text = text_format.MessageToString(plain)
    return replace(parse_definition(text, str(path)), unknown=unknown)


def _stem(block: str) -> str:
    return block.removesuffix("_param").replace("_", "")


def _refusal(reason: str) -> str:
    return f"the caffemodel does not tell its settings for certain: {reason}; give its prototxt"


def _forks_field(block: str, number: int) -> str:
    return f"field {number}{f' of its {block}' if block else ''} is a fork's"


def _read_net(file: BinaryIO) -> tuple[Message, dict[int | None, str]]:
    """The net without blobs; and by position, why a layer's bytes are not BVLC's."""
    net, doubts = schema.bvlc().NetParameter(), dict[int | None, str]()
    for field in fields(file, 0, file.seek(0, io.SEEK_END)):
        if field.number not in _LAYER_LISTS or not field.is_delimited:
            file.seek(field.tag)
            net.MergeFromString(file.read(field.end - field.tag))
            continue
        layers = getattr(net, _LAYER_LISTS[field.number])
        layer = layers.add()
        try:
            layer.MergeFromString(_settings(file, field.start, field.end, layer))
            doubt = next(_unknown_fields(layer), None)
        except DecodeError:
            layer.ParseFromString(_settings(file, field.start, field.end, layer, _WIRING))
            doubt = "they are in a fork's form"
        if doubt:
            doubts[len(layers) - 1] = doubt
    return net, doubts


def _settings(
    file: BinaryIO, start: int, end: int, like: Message, only: Collection[str] = ()
) -> bytes:
    """A layer's bytes but for its blobs, or `only` those of some fields."""
    known, parts = like.DESCRIPTOR.fields_by_number, list[bytes | memoryview]()
    for field in fields(file, start, end):
        name = known[field.number].name if field.number in known else None
        if name == "layer" and field.is_delimited:  # V0
            parts += framed(
                field.number, [_settings(file, field.start, field.end, like.layer, only)]
            )
        elif name != "blobs" and (not only or name in only):
            file.seek(field.tag)
            parts.append(file.read(field.end - field.tag))
    return b"".join(parts)


def _unknown_numbers(message: Message) -> list[int]:
    unknown: Any = UnknownFieldSet(message)
    return [field.field_number for field in unknown]


def _unknown_fields(message: Message, block: str = "") -> Iterator[str]:
    for number in _unknown_numbers(message):
        yield _forks_field(block, number)
    for field, value in message.ListFields():
        if field.message_type:
            for item in value if hasattr(value, "extend") else [value]:
                yield from _unknown_fields(item, block or field.name)


def _clash(layer: Message, is_forks: bool) -> str | None:
    """A field of BVLC's whose number and form a fork has given another meaning."""
    pooling, convolution = layer.pooling_param, layer.convolution_param
    if pooling.HasField("round_mode"):
        return "field 13 of its pooling_param is round_mode, or a fork's ceil_mode, the opposite"
    if convolution.axis != 1 or (convolution.force_nd_im2col and convolution.dilation):
        return "fields 16 and 17 of its convolution_param are a dilation in a fork"
    own = {layer.type.lower(), "recurrent" if layer.recurrent_param.num_output else ""}
    for field, _ in layer.ListFields():
        if field.number >= _FIRST_CLASHING_BLOCK and _stem(field.name) not in own:
            return _forks_field("", field.number)
    if is_forks and layer.loss_param.HasField("normalization"):
        return "field 3 of its loss_param is normalization, or a fork's weight_by_label_freqs"
    return None


def _undo_selection(net: Message) -> None:
    """Caffe saves the layers of one phase, each stamped with it. Frees them to run in any."""
    phases = Counter(layer.phase if layer.HasField("phase") else None for layer in net.layer)
    saved = max(phases, key=lambda phase: (phases[phase], phase is None))
    named = {rule.phase for n in net.layer for rule in n.include if rule.HasField("phase")}
    is_one_net = len(named | {saved} - {None}) < 2  # a converter may have written both
    for layer in net.layer:
        if is_one_net:
            layer.ClearField("include")
            layer.ClearField("exclude")
        if layer.HasField("phase") and layer.phase == saved:
            norm = layer.batch_norm_param
            is_training = schema.enum_name(layer, "phase") == "TRAIN"
            if is_training and schema.optional(norm, "use_global_stats") is False:
                norm.ClearField("use_global_stats")  # it only repeats that phase's default
            layer.ClearField("phase")


def _without_inserted_splits(layers: list[Message]) -> list[Message]:
    """Readers get the blob's own name back. A Split that carries a loss weight stays."""
    written = Counter(top for layer in layers for top in layer.top)
    kept, originals = [], dict[str, str]()
    for layer in layers:
        copies = [top for top in layer.top if top not in layer.bottom]  # V0 and V1 keep one name
        is_inserted = (
            (layer.type, len(layer.bottom)) == ("Split", 1)
            and re.search(r"_\d+_split$", str(layer.name))
            and all(top.startswith(f"{layer.name}_") and written[top] == 1 for top in copies)
            and not any(layer.loss_weight)
        )
        layer.bottom[:] = [originals.get(name, name) for name in layer.bottom]
        if is_inserted:
            originals.update(dict.fromkeys(copies, layer.bottom[0]))
        else:
            kept.append(layer)
    return kept
