"""Layer types by name."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from ..errors import UsageError
from ..formats import schema
from ..formats.schema import Message
from .base import Layer, Origin
from .flags import check_flags

_LayerClass = TypeVar("_LayerClass", bound=type[Layer])

_types: dict[str, type[Layer]] = {}
_variants: dict[str, list[tuple[Callable[[Message], bool], type[Layer]]]] = {}
_block_readers: dict[str, set[str]] = {}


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
        # A user's own type takes the place of a fork's, so that a new one of ours breaks nobody.
        if name in _types and not (replace or _types[name].comes_from == "fork"):
            raise UsageError(f"layer type {name!r} is already registered; pass replace=True")
        try:
            check_flags(cls)
            for block, fields in (blocks or {}).items():
                schema.add_block(block, fields)
        except (UsageError, ValueError) as error:
            raise UsageError(f"layer type {name!r}: {error}") from None
        if "type" not in vars(cls):
            cls.type = name
        _types[name] = cls
        return cls

    return register


def stock_layer(name: str) -> Callable[[_LayerClass], _LayerClass]:
    """Class decorator for a type of BVLC Caffe."""
    return lambda cls: register_layer(name)(_ours(cls, "stock"))


def fork_layer(
    name: str, applies: Callable[[Message], bool] | None = None, *, block: str | None = None
) -> Callable[[_LayerClass], _LayerClass]:
    """Class decorator for a fork's type; or for another meaning of a name, where it `applies`.

    `block` names the settings that the fork added for it.
    """
    if block:
        _block_readers.setdefault(block, set()).add(name)

    def register(cls: _LayerClass) -> _LayerClass:
        if applies is None:
            return register_layer(name)(_ours(cls, "fork"))
        cls.type = name
        _variants.setdefault(name, []).append((applies, _ours(cls, "fork")))
        return cls

    return register


def _ours(cls: _LayerClass, origin: Origin) -> _LayerClass:
    cls.comes_from, cls.takes_any_layout = origin, True
    return cls


def layer_types() -> dict[str, type[Layer]]:
    """Every registered type, sorted by name."""
    return dict(sorted(_types.items()))


def find_layer_type(name: str) -> type[Layer] | None:
    return _types.get(name)


def readers_of(block: str) -> list[str]:
    """The types that read a fork's block of settings."""
    return sorted(_block_readers.get(block, ()))


def layer_variants() -> list[type[Layer]]:
    return [kind for variants in _variants.values() for _, kind in variants]


def find_variant(spec: Message) -> type[Layer] | None:
    """The class for a LayerParameter, if that is not the one which its type usually has."""
    if is_users_type(spec.type):
        return None
    return next((kind for applies, kind in _variants.get(spec.type, ()) if applies(spec)), None)


def is_users_type(name: str) -> bool:
    return name in _types and _types[name].comes_from == "user"
