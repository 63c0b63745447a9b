"""Four views of the schema in proto/, each in a private descriptor pool.

Forks give one field number several meanings, so one numbered schema cannot serve for everything.
"""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from .fork_fields import FLOAT_IN_FORKS

# Message classes are made at run time, so their fields have no static types.
Message = Any

_Field = descriptor_pb2.FieldDescriptorProto
_ARRAY_FIELDS = {"data", "diff", "double_data", "double_diff"}
_WEIGHT_FIELDS = {
    "LayerParameter": {"name", "type", "blobs"},
    "V1LayerParameter": {"name", "blobs", "layer"},
    "V0LayerParameter": {"name", "blobs"},
}
_CUSTOM_TYPES = {
    bool: _Field.TYPE_BOOL,
    int: _Field.TYPE_INT64,
    float: _Field.TYPE_FLOAT,
    str: _Field.TYPE_STRING,
}
_FORK_NUMBERS = 1_000_000  # added to those in proto/forks/, to clear Caffe's
_FIRST_CUSTOM_NUMBER = 100_000_000

_custom_blocks: dict[str, Mapping[str, object]] = {}


class View:
    """Gives message classes by name: `view.NetParameter()`."""

    def __init__(self, file: descriptor_pb2.FileDescriptorProto) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._pool.AddSerializedFile(file.SerializeToString())

    def __getattr__(self, name: str) -> Any:
        try:
            descriptor = self._pool.FindMessageTypeByName(f"caffe.{name}")
        except KeyError:
            raise AttributeError(name) from None
        return message_factory.GetMessageClass(descriptor)


@cache
def bvlc() -> View:
    """BVLC master exactly: what we write."""
    return View(_package("caffe"))


@cache
def scripts() -> View:
    """What `caffe_pb2` offers: BVLC master as it is, and the forks' additions by name.

    Those have numbers that no fork uses, so what a fork wrote stays unknown, and is kept as it is.
    """
    file = _with_forks()
    for message, name in FLOAT_IN_FORKS:
        field = _field(file, message, name)
        field.type, field.number = _Field.TYPE_FLOAT, field.number + _FORK_NUMBERS
    return View(file)


@cache
def text() -> View:
    """Every field that a prototxt may name. Its numbers mean nothing outside this process."""
    file = _with_forks()
    devices = _field(file, "SolverParameter", "device_id")  # yjxiong's has one for each rank
    devices.label = _Field.LABEL_REPEATED
    devices.ClearField("default_value")
    layer = _messages(file)["LayerParameter"]
    for number, (name, fields) in enumerate(_custom_blocks.items(), _FIRST_CUSTOM_NUMBER):
        block = file.message_type.add(name=f"Custom{number}")
        block.field.extend(_custom_fields(fields))
        for index in [i for i, field in enumerate(layer.field) if field.name == name]:
            del layer.field[index]  # a user's block takes the place of a fork's
        layer.field.add(
            name=name,
            number=number,
            label=_Field.LABEL_OPTIONAL,
            type=_Field.TYPE_MESSAGE,
            type_name=f".caffe.{block.name}",
        )
    return View(file)


@cache
def weights(*, buffers: bool = True) -> View:
    """Names and blobs only; whatever else a fork wrote is skipped unparsed.

    A packed array has the wire form of a bytes field. With `buffers` it is declared as one, and
    moves whole; without, its numbers are parsed singly, which also reads unpacked arrays.
    """
    file = _package("caffe")
    kept = [m for m in file.message_type if m.name in {*_WEIGHT_FIELDS, "BlobProto", "BlobShape"}]
    file = descriptor_pb2.FileDescriptorProto(name=file.name, package="caffe", message_type=kept)
    messages = _messages(file)
    for name, wanted in _WEIGHT_FIELDS.items():
        fields = [field for field in messages[name].field if field.name in wanted]
        messages[name].CopyFrom(descriptor_pb2.DescriptorProto(name=name, field=fields))
    messages["BlobProto"].field.extend(_messages(_package("forks"))["BlobProto"].field)
    for message in messages.values():
        for field in message.field:
            # Names are not always UTF-8.
            if field.type == _Field.TYPE_STRING or (buffers and field.name in _ARRAY_FIELDS):
                field.type = _Field.TYPE_BYTES
                field.ClearField("options")
    return View(file)


def add_block(name: str, fields: Mapping[str, object]) -> None:
    """Let layers in a prototxt hold a block `name`. `fields` maps its fields to their defaults."""
    if name not in _custom_blocks and name in bvlc().LayerParameter.DESCRIPTOR.fields_by_name:
        raise ValueError(f"{name!r} is already a field of Caffe's layers")
    if not all(word.isidentifier() and word.isascii() for word in (name, *fields)):
        raise ValueError(f"block {name!r} and its fields need names of letters, digits and '_'")
    _custom_fields(fields)
    _custom_blocks[name] = dict(fields)
    text.cache_clear()


def to_bvlc(message: Message) -> Message:
    """A copy of a message from any view, without the fields that BVLC Caffe lacks."""
    copy = getattr(bvlc(), message.DESCRIPTOR.name).FromString(message.SerializePartialToString())
    copy.DiscardUnknownFields()
    if message.DESCRIPTOR.name == "LayerParameter" and not getattr(
        message.pooling_param, "ceil_mode", True
    ):
        copy.pooling_param.round_mode = "FLOOR"  # BVLC's word for it
    return copy


def to_text(message: Message) -> Message:
    """A copy of a message from any view, in the one that layers read."""
    kind = getattr(text(), message.DESCRIPTOR.name)
    return kind.FromString(message.SerializePartialToString())


def enum_name(message: Message, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def optional(message: Message, field: str) -> Any:
    """A field's value, or None where the file does not give it."""
    return getattr(message, field) if message.HasField(field) else None


def given(message: Message, *fields: str) -> list[str]:
    """Those of the fields that the file gives."""
    present = {field.name for field, _ in message.ListFields()}
    return [name for name in fields if name in present]


def compiled() -> bytes:
    return files(__package__).joinpath("schema.binpb").read_bytes()


def _package(name: str) -> descriptor_pb2.FileDescriptorProto:
    """A package with those inside it, as one file."""
    merged = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", package=name)
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled()).file:
        if file.package.partition(".")[0] == name:
            _move_to_caffe(file.message_type)
            _merge(merged, file)
    return merged


def _move_to_caffe(messages: Any) -> None:
    for message in messages:
        for field in message.field:
            if field.type_name:
                field.type_name = re.sub(r"^\.forks(\.[a-z_]+)?\.", ".caffe.", field.type_name)
        _move_to_caffe(message.nested_type)


def _merge(file: Any, more: Any) -> None:
    """Messages and enums of one name become one."""
    messages = _messages(file)
    _merge_enums(file, more)
    for message in more.message_type:
        if known := messages.get(message.name):
            _merge_members(known.field, message.field, message.name)
            known.nested_type.extend(message.nested_type)
            _merge_enums(known, message)
        else:
            file.message_type.append(message)


def _merge_enums(scope: Any, more: Any) -> None:
    enums = {enum.name: enum for enum in scope.enum_type}
    for enum in more.enum_type:
        if enum.name in enums:
            _merge_members(enums[enum.name].value, enum.value, enum.name)
        else:
            scope.enum_type.append(enum)


def _merge_members(members: Any, more: Any, owner: str) -> None:
    """Fields, or an enum's values. One that is declared twice keeps its lower number."""
    by_name = {member.name: member for member in members}
    for member in more:
        if known := by_name.get(member.name):
            known.number = member.number = min(known.number, member.number)
            if known != member:
                raise ValueError(f"proto/ declares {owner}.{member.name} in two different ways")
        else:
            members.append(member)


def _with_forks() -> descriptor_pb2.FileDescriptorProto:
    file, forks = _package("caffe"), _package("forks")
    stock, added = _messages(file), _messages(forks)
    (engines,) = (enum for enum in forks.enum_type if enum.name == "Engine")
    for enum in (enum for message in stock.values() for enum in message.enum_type):
        if enum.name == "Engine":
            enum.CopyFrom(engines)
    added["BlobProto"].ClearField("field")  # its additions are for binary files
    for field in (field for name in added.keys() & stock.keys() for field in added[name].field):
        field.number += _FORK_NUMBERS
    _merge(file, forks)
    v1 = stock["V1LayerParameter"].field
    declared = {field.name for field in v1}
    for block in added["LayerParameter"].field:
        if block.type == _Field.TYPE_MESSAGE and block.name not in declared:
            v1.append(block)
            v1[-1].number += _FORK_NUMBERS  # to clear those that a fork declares there
    return file


def _field(file: descriptor_pb2.FileDescriptorProto, message: str, name: str) -> _Field:
    return next(field for field in _messages(file)[message].field if field.name == name)


def _messages(
    file: descriptor_pb2.FileDescriptorProto,
) -> dict[str, descriptor_pb2.DescriptorProto]:
    return {message.name: message for message in file.message_type}


def _custom_fields(defaults: Mapping[str, object]) -> list[_Field]:
    fields = []
    for number, (name, default) in enumerate(defaults.items(), 1):
        field = _Field(name=name, number=number, label=_Field.LABEL_OPTIONAL)
        if isinstance(default, list) and len(default) == 1 and default[0] in _CUSTOM_TYPES:
            field.label, field.type = _Field.LABEL_REPEATED, _CUSTOM_TYPES[default[0]]
        elif type(default) in _CUSTOM_TYPES:
            field.type = _CUSTOM_TYPES[type(default)]
            field.default_value = default if isinstance(default, str) else str(default).lower()
        else:
            raise ValueError(
                f"field {name!r} needs a bool, int, float or str as its default, "
                "or a list of one of these types, such as [float], to repeat"
            )
        fields.append(field)
    return fields
