"""Writing a net in Python: `layers.ReLU(top)` makes a layer, and a `NetSpec` names the tops."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from torchcaffe.errors import did_you_mean
from torchcaffe.formats import schema
from torchcaffe.formats.schema import Message
from torchcaffe.layers.registry import readers_of

from ._fields import assign_proto
from .proto import caffe_pb2

__all__ = [
    "Function",
    "Layers",
    "NetSpec",
    "Parameters",
    "Top",
    "assign_proto",
    "layers",
    "param_name_dict",
    "params",
    "to_proto",
]


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> Message:
        return to_proto(self)


class Function:
    """A layer. Besides its fields, `params` may hold `ntop` and `in_place`."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for index, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):  # Caffe's tests pin this wording
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.type_name, self.inputs, self.params = type_name, inputs, dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class _NoSuchTopError(KeyError, AttributeError):
    """Scripts expect KeyError; `hasattr`, `copy` and `pickle` expect AttributeError."""


class NetSpec:
    """Names tops, as attributes or items. `tops` holds them in the order given."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top
        if name in ("keys", "vals", "update"):  # the SSD fork's methods, but free names in BVLC's
            vars(self)[name] = top

    def __delitem__(self, name: str) -> None:
        del self.tops[name]
        if name != "tops":
            vars(self).pop(name, None)

    def __getitem__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})  # missing while being copied
        if name not in tops:
            raise _NoSuchTopError(name)
        return tops[name]

    __setattr__ = __setitem__
    __getattr__ = __getitem__

    def keys(self) -> list[str]:
        """The tops' names, in the order given."""
        return list(self.tops)

    def vals(self) -> list[Any]:
        """The tops, in the order given."""
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, Any]) -> None:
        """Add or replace arguments of the layer that makes that top."""
        _maker(self[name], f"the NetSpec's {name!r}").params.update(params)

    def to_proto(self) -> Message:
        """A NetParameter with the named tops, and every layer that they need."""
        targets = [_maker(top, f"the NetSpec's {name!r}") for name, top in self.tops.items()]
        return _write_net(targets, {top: name for name, top in self.tops.items()})


class Layers:
    """Any attribute makes a layer of that type, and returns its top.

    With `ntop=2` or more it returns a tuple of tops, and with `ntop=0` the layer itself.
    """

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)

        def make_layer(*bottoms: Top, **settings: Any) -> Any:
            layer = Function(type_name, bottoms, settings)
            return layer.tops[0] if layer.ntop == 1 else layer.tops or layer

        return make_layer


class Parameters:
    """Enum values by layer type: `params.Pooling.MAX`."""

    def __getattr__(self, name: str) -> Any:
        if not hasattr(caffe_pb2, f"{name}Parameter"):
            raise AttributeError(f"caffe_pb2 has no {name}Parameter")
        return getattr(caffe_pb2, f"{name}Parameter")


layers = Layers()
params = Parameters()


def to_proto(*tops: Top) -> Message:
    """A NetParameter with every layer that the tops need, named `<Type><number>`."""
    return _write_net([_maker(top, "an argument of to_proto") for top in tops], {})


def param_name_dict() -> dict[str, str]:
    """The stem of each layer type's block: "InnerProduct" gives "inner_product"."""
    return {name: blocks[0].name.removesuffix("_param") for name, blocks in _blocks().items()}


@cache
def _blocks() -> dict[str, list[Any]]:
    """By layer type: LayerParameter's fields of type `<Type>Parameter`, then others it reads."""
    fields = [
        field
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.message_type and field.name.endswith("_param")
    ]
    blocks: dict[str, list[Any]] = {}
    for field in fields:
        blocks.setdefault(field.message_type.name.removesuffix("Parameter"), []).append(field)
    for field in fields:
        for type_name in readers_of(field.name):
            blocks.setdefault(type_name, []).append(field)
    blocks["Deconvolution"] = blocks["Convolution"]  # as in RefineDet's NetSpec
    return blocks


def _maker(value: object, what: str) -> Function:
    if isinstance(value, Top):
        return value.fn
    if isinstance(value, Function):
        return value
    advice = "; unpack the tops of a layer that has several" if isinstance(value, tuple) else ""
    raise AttributeError(f"{what} is a {type(value).__name__}, not a Top{advice}")


def _in_order(targets: Iterable[Function]) -> Iterator[Function]:
    """Each layer once, after the makers of its bottoms. A deep net would overflow a recursion."""
    done: set[Function] = set()
    stack = list(targets)[::-1]
    while stack:
        layer = stack.pop()
        if waiting := [bottom.fn for bottom in layer.inputs if bottom.fn not in done]:
            stack += [layer, *reversed(waiting)]
        elif layer not in done:
            done.add(layer)
            yield layer


def _write_net(targets: Iterable[Function], names: dict[Top | Function, str]) -> Message:
    unnamed: Counter[str] = Counter()

    def name_of(item: Top | Function, type_name: str) -> str:
        if item not in names:
            unnamed[type_name] += 1
            names[item] = f"{type_name}{unnamed[type_name]}"
        return names[item]

    net = caffe_pb2.NetParameter()
    written: dict[Function, Message] = {}
    for layer in _in_order(targets):
        kind = layer.type_name
        bottoms = [written[bottom.fn].top[bottom.n] for bottom in layer.inputs]
        tops = bottoms if layer.in_place else [name_of(top, kind) for top in layer.tops]
        name = name_of(layer.tops[0] if layer.tops else layer, kind)
        written[layer] = net.layer.add(name=name, type=kind, bottom=bottoms, top=tops)
        for key, value in layer.params.items():
            try:
                assign_proto(_holder(written[layer], kind, key, layer.params), key, value)
            except (AttributeError, TypeError, ValueError) as error:
                error.args = (f"layer {name!r} ({kind}), argument {key!r}: {error}",)
                raise
    return net


def _holder(layer: Message, type_name: str, key: str, keys: Iterable[str]) -> Message:
    """The message that has the field `key`: a block of the layer's type, or else the layer.

    Where forks give one type several blocks, the one that has most of the `keys` comes first.
    """
    blocks = _blocks().get(type_name, [])
    common_fields = layer.DESCRIPTOR.fields_by_name
    if key.endswith("param") and key in schema.bvlc().LayerParameter.DESCRIPTOR.fields_by_name:
        return layer
    owners = [block for block in blocks if key in block.message_type.fields_by_name]
    if owners:
        best = max(owners, key=lambda block: len({*block.message_type.fields_by_name} & {*keys}))
        return getattr(layer, best.name)
    if key in common_fields:
        return layer
    own_fields = [name for block in blocks for name in block.message_type.fields_by_name]
    hint = "; put it in its block, as in convolution_param=dict(...)"
    if blocks:
        hint = did_you_mean(key, [*own_fields, *common_fields])
    raise AttributeError(f"caffe_pb2 has no such field for this type{hint}")
