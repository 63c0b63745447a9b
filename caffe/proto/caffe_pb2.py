"""BVLC master's messages and enums, under the names that protoc would give them.

They live in a private descriptor pool, so another `caffe_pb2` can be loaded beside this one.
"""

from typing import TYPE_CHECKING, Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from torchcaffe.formats import schema

DESCRIPTOR = schema.bvlc().NetParameter.DESCRIPTOR.file


def _members() -> dict[str, Any]:
    members = {name: getattr(schema.bvlc(), name) for name in DESCRIPTOR.message_types_by_name}
    for message_class in members.values():
        message_class.__module__ = __name__  # where pickle looks for it
    for name, enum in DESCRIPTOR.enum_types_by_name.items():
        members[name] = EnumTypeWrapper(enum)
        members.update(members[name].items())
    return members


_MEMBERS = _members()
globals().update(_MEMBERS)
__all__ = ["DESCRIPTOR"]
__all__.extend(_MEMBERS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
