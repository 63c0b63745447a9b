"""How modules pickle: as plain records for `torchcaffe.restore`, and then torch's own state.

A pickle names nothing else of ours, so no change inside can break it. Layers and programs are
built anew from the prototxt's text. Users store these records: add fields, but change none.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any

import torch
from google.protobuf import text_format
from torch import nn

from ..core.fillers import Filler
from ..errors import FormatError
from ..formats import Definition, schema
from ..formats.scan import UnknownField
from ..formats.schema import Message
from ..graph import resolve
from ..graph.reports import check_graph
from ..layers import Layer, Param
from ..layers.registry import find_layer_type, find_variant
from ..layers.stock.python import PythonLayer
from ..layers.stock.user_layer import own_state
from ..runtime.site import Site
from .layer import LayerModule, layer_module
from .model import CaffeModule, selection_of
from .selection import Selection

FORMAT = 2  # that of 0.1 named our classes; see converters/old_pickles.py
Record = dict[str, Any]

# What a module gets again from its record.
_LAYERS_OWN = "layer name site net_state _caller _frozen_caller _function _flaw _has_statistics"
_MODELS_OWN = "_runner _sizes _selection _net_state _source"


def restore(record: Record) -> nn.Module:
    """What a pickled module calls to be made again. Its tensors and children follow as its state."""
    if record["format"] > FORMAT:
        raise FormatError("this module was pickled by a later torchcaffe; install that one")
    return _restore_model(record) if "definition" in record else _restore_layer(record)


# A user's layer may hold the last two.
restore.__module__ = Filler.__module__ = Param.__module__ = "torchcaffe"


def reduce_layer(module: LayerModule) -> tuple[Any, ...]:
    site = module.site
    record = {
        "format": FORMAT,
        "source": site.label.rpartition(": layer ")[0],
        "layer": text_format.MessageToString(site.message),
        "bottom_shapes": list(site.bottom_shapes),
        "training": site.training,
        "extra": extra_of(module.layer),
    }
    return restore, (record,), _state_without(module, _LAYERS_OWN)


def reduce_model(model: CaffeModule) -> tuple[Any, ...]:
    selection = selection_of(model)
    definition = selection.definition
    layers = [module for module in model.modules() if isinstance(module, LayerModule)]
    record = {
        "format": FORMAT,
        "definition": text_format.MessageToString(definition.message),
        "source": definition.source,
        "text": definition.text,
        "origins": definition.origins,
        "unknown": [astuple(field) for field in definition.unknown],
        "outputs": selection.outputs,
        "input_shapes": {name: tuple(shape) for name, shape in selection.input_shapes.items()},
        "phase": selection.phase,
        "level": selection.level,
        "stages": selection.stages,
        "allow_python": selection.allow_python,
        "extras": {(m.name, m.site.type): extra for m in layers if (extra := extra_of(m.layer))},
    }
    return restore, (record,), _state_without(model, _MODELS_OWN)


def extra_of(layer: Layer) -> Record:
    """What a layer's settings do not say: a user's class, and values that were read or changed."""
    if isinstance(layer, PythonLayer):
        return {"instance": own_state(layer.instance)}
    if layer.comes_from != "user":
        kept = {name: getattr(layer, name) for name in layer.kept_in_pickles}
        return {"values": kept} if kept else {}
    extends_ours = any(
        getattr(base, "comes_from", "user") != "user" for base in type(layer).__mro__
    )
    values = {
        name: value
        for name, value in vars(layer).items()
        if not extends_ours or isinstance(value, int | float | str | torch.Tensor)
    }
    return {"class": type(layer), "values": values, "is_whole": not extends_ours}


def _state_without(module: nn.Module, names: str) -> Record:
    derived = names.split()
    return {key: x for key, x in nn.Module.__getstate__(module).items() if key not in derived}


def _made(spec: Message, extra: Record) -> Layer | None:
    if "values" not in extra:
        return None
    kind = extra.get("class") or find_variant(spec) or find_layer_type(spec.type)
    layer: Any = object.__new__(kind)  # type: ignore[arg-type]
    vars(layer).update(extra["values"])
    if not extra.get("is_whole"):
        layer.__init__(spec)
    return layer


class _Maker:
    def __init__(self, extras: Mapping[tuple[str, str], Record]) -> None:
        self._extras = extras

    def __call__(self, spec: Message) -> Layer | None:
        return _made(spec, self._extras.get((spec.name, spec.type), {}))


def _restore_layer(record: Record) -> LayerModule:
    """Sets it up as the only layer of a net."""
    net, source, extra = schema.text().NetParameter(), record["source"], record["extra"]
    spec = text_format.Parse(record["layer"], schema.text().LayerParameter())
    for name, shape in dict(zip(spec.bottom, record["bottom_shapes"], strict=True)).items():
        net.layer.add(type="Input", top=[name]).input_param.shape.add(dim=shape)
    net.layer.append(spec)
    for rules in ("include", "exclude"):
        net.layer[-1].ClearField(rules)
    definition = Definition(net, source, "", [None] * len(net.layer), [])
    maker = _Maker({(spec.name, spec.type): extra})
    selection = Selection(definition, None, {}, "test", 0, [], "instance" in extra, maker)
    graph = resolve(definition, make_layer=selection.layer_for)
    check_graph(graph, quiet=True)
    node = next(node for node in reversed(graph.nodes) if not node.inserted)
    vars(node.layer).update(extra.get("values", {}))
    if isinstance(node.layer, PythonLayer):
        vars(node.layer.instance).update(extra["instance"])
    site = replace(Site.of(node, source), training=record["training"], message=spec)
    blanks = [torch.empty(param.shape, device="meta") for param in site.params]
    return layer_module(node.layer, site, blanks, torch.empty(0))


def _restore_model(record: Record) -> CaffeModule:
    message = text_format.Parse(record["definition"], schema.text().NetParameter())
    unknown = [UnknownField(*field) for field in record["unknown"]]
    definition = Definition(message, record["source"], record["text"], record["origins"], unknown)
    options = ("outputs", "input_shapes", "phase", "level", "stages", "allow_python")
    maker = _Maker(record["extras"]) if record["extras"] else None
    selection = Selection(definition, **{name: record[name] for name in options}, make_layer=maker)
    graph, keys = selection.resolve()
    check_graph(graph, quiet=True)
    return CaffeModule(selection, graph, keys, {})
