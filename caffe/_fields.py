"""Filling messages from plain Python values."""

from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from torchcaffe.errors import did_you_mean
from torchcaffe.formats.schema import Message


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field. A dict fills a message; a list, or a single item, extends a repeated field."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        hint = did_you_mean(name, fields)
        raise AttributeError(f"{proto.DESCRIPTOR.name} has no field {name!r}{hint}")
    field, target = fields[name], getattr(proto, name)
    if not hasattr(target, "extend"):
        if isinstance(val, list):
            raise AttributeError(f"{name!r} takes one value, not a list")
        if isinstance(val, dict):
            _fill(target, name, val)
        else:
            setattr(proto, name, _scalar(field, val))
        return
    for item in val if isinstance(val, list) else [val]:
        if isinstance(item, dict):
            _fill(target.add() if field.message_type else None, name, item)
        elif isinstance(item, tuple):
            raise TypeError(f"{name!r} takes a list, not a tuple")
        else:
            target.append(_scalar(field, item))


def _fill(message: Message, name: str, values: dict[str, Any]) -> None:
    if not hasattr(message, "DESCRIPTOR"):
        raise AttributeError(f"{name!r} takes plain values, not a dict")
    for key, value in values.items():
        assign_proto(message, key, value)


def _scalar(field: FieldDescriptor, value: Any) -> Any:
    """Protobuf took True for 1 when these scripts were written, and no longer does."""
    if isinstance(value, bool | np.bool_):
        return bool(value) if field.type == FieldDescriptor.TYPE_BOOL else int(value)
    return value
