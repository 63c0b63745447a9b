"""Layer types by name."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from ..errors import UsageError
from ..formats import schema
from ..formats.schema import Message
from .base import Layer
from .function import LayerFunction

_LayerClass = TypeVar("_LayerClass", bound=type[Layer])

_types: dict[str, type[Layer]] = {}
_variants: list[tuple[Callable[[Message], bool], type[Layer]]] = []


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
        if name in _types and not (replace or is_from_fork(_types[name])):
            raise UsageError(f"layer type {name!r} is already registered; pass replace=True")
        for block, fields in (blocks or {}).items():
            try:
                schema.add_block(block, fields)
            except ValueError as error:
                raise UsageError(f"layer type {name!r}: {error}") from None
        _types[name] = _named(cls, name)
        return cls

    return register


def register_variant(
    name: str, applies: Callable[[Message], bool]
) -> Callable[[_LayerClass], _LayerClass]:
    """Class decorator for another meaning of `type: "<name>"`, in the layers that it applies to."""

    def register(cls: _LayerClass) -> _LayerClass:
        _variants.append((applies, _named(cls, name)))
        return cls

    return register


def layer_types() -> dict[str, type[Layer]]:
    """Every registered type, sorted by name."""
    return dict(sorted(_types.items()))


def find_layer_type(name: str) -> type[Layer] | None:
    return _types.get(name)


def layer_variants() -> list[type[Layer]]:
    return [kind for _, kind in _variants]


def find_variant(spec: Message) -> type[Layer] | None:
    """The class for a LayerParameter, if that is not the one which its type usually has."""
    if is_users_type(spec.type):
        return None
    return next((k for applies, k in _variants if k.type == spec.type and applies(spec)), None)


def is_users_type(name: str) -> bool:
    return name in _types and not is_built_in(_types[name])


def is_built_in(kind: type[Layer]) -> bool:
    return kind.__module__.startswith("torchcaffe.")


def is_from_fork(kind: type[Layer]) -> bool:
    return kind.__module__.startswith(f"{__package__}.forks.")


def _named(cls: _LayerClass, name: str) -> _LayerClass:
    cls.type, cls.takes_any_layout = name, is_built_in(cls)
    if not is_built_in(cls):  # a user's forward may not keep what its base class promised
        cls.makes_new_top = vars(cls).get("makes_new_top", False)
    cls.function = type(cls.__name__, (LayerFunction,), {})
    return cls
