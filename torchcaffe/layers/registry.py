"""Layer types by name."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from ..errors import UsageError
from ..formats import schema
from .base import Layer
from .function import LayerFunction

_LayerClass = TypeVar("_LayerClass", bound=type[Layer])

_types: dict[str, type[Layer]] = {}


def register_layer(
    name: str,
    *,
    blocks: Mapping[str, Mapping[str, object]] | None = None,
    replace: bool = False,
) -> Callable[[_LayerClass], _LayerClass]:
    """Class decorator that makes a Layer available as `type: "<name>"`.

    `blocks` declares settings that Caffe's schema lacks, by their defaults:
    `{"gain_param": {"factor": 1.0, "axes": [int]}}`.
    """
    if not isinstance(name, str):
        raise UsageError('register_layer takes the type\'s name: @register_layer("MyLayer")')

    def register(cls: _LayerClass) -> _LayerClass:
        if not (isinstance(cls, type) and issubclass(cls, Layer)):
            raise UsageError(f"layer type {name!r} must be a subclass of torchcaffe.Layer")
        if name in _types and not replace:
            raise UsageError(f"layer type {name!r} is already registered; pass replace=True")
        for block, fields in (blocks or {}).items():
            try:
                schema.add_block(block, fields)
            except ValueError as error:
                raise UsageError(f"layer type {name!r}: {error}") from None
        cls.type = name
        cls.function = type(cls.__name__, (LayerFunction,), {})
        _types[name] = cls
        return cls

    return register


def layer_types() -> dict[str, type[Layer]]:
    """Every registered type, sorted by name."""
    return dict(sorted(_types.items()))


def find_layer_type(name: str) -> type[Layer] | None:
    return _types.get(name)
