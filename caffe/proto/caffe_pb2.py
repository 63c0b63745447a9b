"""BVLC master's messages and enums and the forks', under the names that protoc would give them.

They live in a private descriptor pool, so another `caffe_pb2` can be loaded beside this one.
"""

from typing import TYPE_CHECKING, Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from torchcaffe.formats import schema

DESCRIPTOR = schema.scripts().NetParameter.DESCRIPTOR.file


def _members() -> dict[str, Any]:
    members = {name: getattr(schema.scripts(), name) for name in DESCRIPTOR.message_types_by_name}
    for message_class in members.values():
        message_class.__module__ = __name__  # where pickle looks for it
    for name, enum in DESCRIPTOR.enum_types_by_name.items():
        members[name] = EnumTypeWrapper(enum)
        members.update(members[name].items())
    for name, message in DESCRIPTOR.message_types_by_name.items():
        # A fork declares an Engine in each message that has one; the schema shares them.
        if any(field.enum_type is members["Engine"].DESCRIPTOR for field in message.fields):
            for key, value in [("Engine", members["Engine"]), *members["Engine"].items()]:
                setattr(members[name], key, value)
    return members


_MEMBERS = _members()
globals().update(_MEMBERS)
__all__ = ["DESCRIPTOR"]
__all__.extend(_MEMBERS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
