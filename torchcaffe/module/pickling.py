"""How modules pickle: as plain records for `torchcaffe.restore`, and then torch's own state.

A pickle names nothing else of ours, so no change inside can break it. Layers and programs are
built anew from the prototxt's text. Users store these records: add fields, but change none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import text_format
from torch import nn

from ..core.fillers import Filler
from ..core.shapes import Shape
from ..errors import FormatError
from ..formats import Definition, schema
from ..formats.scan import UnknownField
from ..formats.schema import Message
from ..graph import resolve
from ..graph.reports import check_graph
from ..layers import Layer, Param, Source
from ..layers.base import MANY
from ..layers.registry import find_layer_type, find_variant, is_users_type
from ..layers.stock.python import PythonLayer
from ..layers.stock.user_layer import own_state
from ..runtime.site import Site
from .layer import LayerModule, layer_module
from .model import CaffeModule, files_of, selection_of
from .selection import Selection

FORMAT = 2  # that of 0.1 named our classes; see converters/old_pickles.py
Record = dict[str, Any]
LayerKey = tuple[str, ...]

# What a module gets again from its record.
_LAYERS_OWN = (
    *("layer", "name", "site", "net_state", "carried", "_held", "_has_statistics"),
    *("_caller", "_frozen_caller", "_function", "_flaw"),
)
_MODELS_OWN = ("_runner", "_sizes", "_selection", "_net_state", "_source", "_files")
_OPTIONS = ("outputs", "input_shapes", "phase", "level", "stages", "allow_python")
_PLAIN = (bool, int, float, str, bytes, type(None), Filler, torch.Tensor, np.ndarray)


def restore(record: Record) -> nn.Module:
    """What a pickled module calls to be made again. Its tensors and children follow as state."""
    if record["format"] > FORMAT:
        raise FormatError("this module was pickled by a later torchcaffe; install that one")
    try:
        return _restore_model(record) if "definition" in record else _restore_layer(record)
    except text_format.ParseError as error:
        raise FormatError(
            f"{record['source']}: this pickled module has settings that are not known here; "
            f"import the code that registers its layers first ({error})"
        ) from None


# A user's layer may hold the last two.
restore.__module__ = Filler.__module__ = Param.__module__ = "torchcaffe"


def reduce_layer(module: LayerModule) -> tuple[Any, ...]:
    site, state = module.site, _state_without(module, _LAYERS_OWN)
    record = {
        "format": FORMAT,
        "source": site.label.rpartition(": layer ")[0],
        "layer": text_format.MessageToString(site.message),
        "bottom_shapes": [tuple(shape) for shape in site.bottom_shapes],
        # A PERMISSIVE sharer holds its owner's shape.
        "tensor_shapes": [tuple(getattr(module, param.name).shape) for param in site.params],
        "training": site.training,
        "carried": tuple(module.carried),
        "extra": _extra_of(module),
    }
    if isinstance(module.layer, Source):
        record |= take_buffers(state)
    return restore, (record,), state


def reduce_model(model: CaffeModule) -> tuple[Any, ...]:
    selection = selection_of(model)
    definition, maker = selection.definition, selection.make_layer
    extras = dict(maker.extras) if isinstance(maker, _Maker) else {}
    for module in model.modules():
        if isinstance(module, LayerModule) and (extra := _extra_of(module)):
            # The net's graph needs no state of a Python layer's.
            extras[layer_key(module.site.message)] = (
                {"instance": {}} if "instance" in extra else extra
            )
    record = {
        "format": FORMAT,
        "definition": text_format.MessageToString(definition.message),
        "source": definition.source,
        "text": definition.text,
        "origins": definition.origins,
        "unknown": [astuple(field) for field in definition.unknown],
        **{name: getattr(selection, name) for name in _OPTIONS},
        "files": [str(file) for file in files_of(model)],
        "extras": extras,
    }
    return restore, (record,), _state_without(model, _MODELS_OWN)


def layer_key(spec: Message) -> LayerKey:
    """A layer's entry in a model's "extras"."""
    return spec.name, spec.type, *spec.top


def take_buffers(state: Record) -> Record:
    """Moves a source's buffers from its state into fields of its record, as one of them is ours."""
    buffers, passing = dict(state.pop("_buffers")), state.pop("_non_persistent_buffers_set")
    like = buffers.pop("_like")
    return {
        "like": like,
        "buffers": [(name, x, name not in passing) for name, x in buffers.items()],
    }


def users_extra(layer: Layer, params: Sequence[Param]) -> Record:
    """A class of the user's alone is kept whole. Of a subclass of ours, plain values are kept."""
    kind = type(layer)
    if all(getattr(base, "comes_from", "user") == "user" for base in kind.__mro__):
        values = {name: value for name, value in vars(layer).items() if name != "setup"}
        return {"class": kind, "values": values, "params": list(params)}
    values = {n: x for n, x in vars(layer).items() if _is_plain(x) and not hasattr(Layer, n)}
    return {"class": kind, "values": values}


def _extra_of(module: LayerModule) -> Record:
    """What a layer's settings do not say: a user's class, and values that were read or changed."""
    layer = module.layer
    if isinstance(layer, PythonLayer):
        return {"instance": own_state(layer.instance)}
    if layer.comes_from == "user":
        return users_extra(layer, module.site.params)
    kept = {name.lstrip("_"): getattr(layer, name) for name in layer.kept_in_pickles}
    # A built-in Python layer stays so, though the project's own module may be there by then.
    return {"kept": kept} if kept or layer.type == PythonLayer.type else {}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return isinstance(value, _PLAIN)


def _state_without(module: nn.Module, names: Sequence[str]) -> Record:
    return {key: x for key, x in nn.Module.__getstate__(module).items() if key not in names}


class _Vacancy(Layer):
    """The place of a user's module in a net, where the layer that it replaced is not known."""

    bottom_count = top_count = (0, MANY)

    def __init__(self, top_shapes: Sequence[Shape]) -> None:
        self._top_shapes = top_shapes

    def reshape(self, *bottoms: Shape) -> Sequence[Shape]:
        return self._top_shapes


@dataclass
class _Maker:
    """Makes the layers that have an extra."""

    extras: Mapping[LayerKey, Record]

    def __call__(self, spec: Message) -> Layer | None:
        extra = self.extras.get(layer_key(spec))
        if not extra:
            return None
        if "instance" in extra:
            return PythonLayer(spec)
        if "top_shapes" in extra:
            return _Vacancy(extra["top_shapes"])
        kind: Any = extra.get("class") or find_variant(spec) or find_layer_type(spec.type)
        layer = object.__new__(kind)
        if "params" in extra:  # it is set up already, and need not bear that twice
            vars(layer).update(extra["values"], setup=lambda *_: extra["params"])
            return layer
        _give_kept(layer, extra)  # which spares it a file that may be gone
        layer.__init__(spec)
        _give_kept(layer, extra)
        return layer


def _give_kept(layer: Layer, extra: Record) -> None:
    stored = extra.get("kept") or {n.lstrip("_"): x for n, x in extra.get("values", {}).items()}
    for name in layer.kept_in_pickles:
        if name.lstrip("_") in stored:
            setattr(layer, name, stored[name.lstrip("_")])


def _restore_layer(record: Record) -> LayerModule:
    """Sets it up as the only layer of a net."""
    net, source, extra = schema.text().NetParameter(), record["source"], record["extra"]
    spec = text_format.Parse(record["layer"], schema.text().LayerParameter())
    if "class" not in extra and is_users_type(spec.type):
        raise FormatError(
            f"{source}: layer {spec.name!r} was pickled as torchcaffe's own {spec.type}, but "
            "register_layer has replaced that type; open the file before registering it"
        )
    for name, shape in dict(zip(spec.bottom, record["bottom_shapes"], strict=True)).items():
        given = net.layer.add(type="Input", top=[name]).input_param.shape.add()
        given.dim.extend(shape)
    net.layer.append(spec)
    for rules in ("include", "exclude"):
        net.layer[-1].ClearField(rules)
    definition = Definition(net, source, "", [None] * len(net.layer), [])
    graph = resolve(definition, make_layer=_Maker({layer_key(spec): extra}))
    check_graph(graph, quiet=True)
    node = next(node for node in reversed(graph.nodes) if not node.inserted)
    layer = node.layer
    vars(layer).pop("setup", None)
    vars(layer).update(extra.get("values", {}))
    if isinstance(layer, PythonLayer):
        wiring = vars(layer.instance).keys() - own_state(layer.instance).keys()
        vars(layer.instance).update({n: x for n, x in extra["instance"].items() if n not in wiring})

    site = replace(Site.of(node, source), training=record["training"], message=spec)
    blanks = [torch.empty(shape, device="meta") for shape in record["tensor_shapes"]]
    module = layer_module(layer, site, blanks, record.get("like", torch.empty(0)))
    module.carried = record["carried"]
    for name, tensor, is_persistent in record.get("buffers", ()):
        module.register_buffer(name, tensor, is_persistent)
    return module


def _restore_model(record: Record) -> CaffeModule:
    message = text_format.Parse(record["definition"], schema.text().NetParameter())
    unknown = [UnknownField(*field) for field in record["unknown"]]
    definition = Definition(message, record["source"], record["text"], record["origins"], unknown)
    maker = _Maker(record["extras"]) if record["extras"] else None
    selection = Selection(definition, **{name: record[name] for name in _OPTIONS}, make_layer=maker)
    graph, keys = selection.resolve()
    check_graph(graph, quiet=True)
    model = CaffeModule(selection, graph, keys, {})
    files_of(model).extend(map(Path, record["files"]))
    return model
