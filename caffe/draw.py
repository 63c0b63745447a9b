"""Draws a NetParameter with pydot and Graphviz: boxes for layers, octagons for blobs."""

import os
import re
from typing import Any

from google.protobuf import text_format

from torchcaffe.core.extras import require
from torchcaffe.formats import parse_definition
from torchcaffe.formats.dot import dot_string
from torchcaffe.formats.files import FilePath, replacing
from torchcaffe.formats.schema import Message

from .proto import caffe_pb2

__all__ = [
    "BLOB_STYLE",
    "LAYER_STYLE_DEFAULT",
    "NEURON_LAYER_STYLE",
    "choose_color_by_layertype",
    "draw_net",
    "draw_net_to_file",
    "get_edge_label",
    "get_layer_label",
    "get_layer_lr_mult",
    "get_pooling_types_dict",
    "get_pydot_graph",
]

# A box looks like the record that Caffe draws, but takes no character of its label for syntax.
LAYER_STYLE_DEFAULT = {"shape": "box", "style": "filled", "fillcolor": "#6495ED"}
NEURON_LAYER_STYLE = {"shape": "box", "style": "filled", "fillcolor": "#90EE90"}
BLOB_STYLE = {"shape": "octagon", "style": "filled", "fillcolor": "#E0E0E0"}

_COLOURS = {
    "Convolution": "#FF5050",
    "Deconvolution": "#FF5050",
    "InnerProduct": "#CC33FF",
    "Pooling": "#FF9900",
}
_LEARNED_BLOCKS = {
    "Convolution": "convolution_param",
    "Deconvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
}
_NO_LABEL = '""'
_DOT_KEYWORDS = {"digraph", "edge", "graph", "node", "strict", "subgraph"}


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in caffe_pb2.PoolingParameter.PoolMethod.items()}


def choose_color_by_layertype(layertype: str) -> str:
    return _COLOURS.get(layertype, LAYER_STYLE_DEFAULT["fillcolor"])


def get_edge_label(layer: Message) -> str:
    """The caption of the arrows that leave a layer: its batch size, or its number of outputs."""
    if layer.type in _LEARNED_BLOCKS:
        return str(getattr(layer, _LEARNED_BLOCKS[layer.type]).num_output)
    return f"Batch {layer.data_param.batch_size}" if layer.type == "Data" else _NO_LABEL


def get_layer_lr_mult(layer: Message) -> tuple[float, float]:
    """The `lr_mult` of the weights and of the bias."""
    if layer.type not in _LEARNED_BLOCKS:
        raise ValueError(f"only {', '.join(_LEARNED_BLOCKS)} show an lr_mult, not {layer.type}")
    if len(layer.param) > 2:
        raise ValueError(f"layer {layer.name!r} has more param blocks than weights and a bias")
    weights, bias, *_ = *(spec.lr_mult for spec in layer.param), 1.0, 1.0
    return weights, bias


def get_layer_label(layer: Message, rankdir: str, display_lrm: bool = False) -> str:
    """A quoted dot string: on one line if the layout is vertical, otherwise on several."""
    if layer.type == "Pooling":
        method = get_pooling_types_dict()[layer.pooling_param.pool]
        parts = [layer.name, f"(Pooling {method})", *_window(layer.pooling_param)]
    else:
        parts = [layer.name, f"({layer.type})"]
    if layer.type in ("Convolution", "Deconvolution"):
        parts += _window(layer.convolution_param)
    if display_lrm and layer.type in _LEARNED_BLOCKS and any(rates := get_layer_lr_mult(layer)):
        parts.append("lr mult: {:.1f}, {:.1f}".format(*rates))
    return dot_string(" ".join(parts)) if rankdir in ("TB", "BT") else dot_string(*parts)


def get_pydot_graph(
    caffe_net: Message,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """A `pydot.Dot` of the layers of `phase`, or of all. `rankdir` is LR, RL, TB or BT."""
    pydot = require("pydot", "pycaffe")
    if caffe_net.layers:  # the old syntax
        caffe_net = parse_definition(text_format.MessageToString(caffe_net), "the net").message
    graph = pydot.Dot(_node_id(caffe_net.name or "Net"), graph_type="digraph", rankdir=rankdir)
    nodes: dict[str, dict[str, str]] = {}
    edges: list[tuple[str, str, str]] = []
    for layer in caffe_net.layer:
        if phase is None or _in_phase(layer, phase):
            box = get_layer_label(layer, rankdir, display_lrm)
            caption = get_edge_label(layer) if label_edges else _NO_LABEL
            nodes[box] = _layer_style(layer)
            # A blob stays plain if nothing reads it after it is last written.
            for blob in map(_node_id, layer.bottom):
                nodes[blob] = BLOB_STYLE
                edges.append((blob, box, _NO_LABEL))
            for blob in map(_node_id, layer.top):
                nodes[blob] = {}
                edges.append((box, blob, caption))
    for name, style in nodes.items():
        graph.add_node(pydot.Node(name, label=name, **style))
    for source, target, caption in edges:
        graph.add_edge(pydot.Edge(source, target, label=caption))
    return graph


def draw_net(
    caffe_net: Message,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """A picture in one of Graphviz's formats; or, for "raw", the text that Graphviz would get."""
    graph = get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm)
    if ext == "raw":
        return graph.to_string().encode()
    return graph.create(format=ext, encoding="utf-8")


def draw_net_to_file(
    caffe_net: Message,
    filename: FilePath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Write the picture in the format that the extension names."""
    picture = draw_net(
        caffe_net, rankdir, os.fspath(filename).rpartition(".")[2], phase, display_lrm
    )
    with replacing(filename) as temporary:
        temporary.write_bytes(picture)


def _window(block: Message) -> list[str]:
    lines = []
    for field, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        per_axis = [field.removesuffix("_size") + axis for axis in ("_h", "_w")]
        value = getattr(block, field)
        if any(map(block.HasField, per_axis)):
            sizes = [getattr(block, name) for name in per_axis]
        else:
            sizes = [value] if isinstance(value, int) else list(value) or [default]
        shown = sizes if len(set(sizes)) > 1 else sizes[:1]
        lines.append(f"{field.replace('_', ' ')}: {'x'.join(map(str, shown))}")
    return lines


def _in_phase(layer: Message, phase: int) -> bool:
    """Stages and levels are not looked at, and a rule without a phase counts as TRAIN."""
    if layer.include and layer.exclude:
        raise ValueError(f"layer {layer.name!r} may have include rules or exclude rules, not both")
    if layer.include:
        return phase in (rule.phase for rule in layer.include)
    return phase not in (rule.phase for rule in layer.exclude)


def _layer_style(layer: Message) -> dict[str, str]:
    if len(layer.top) == 1 and list(layer.top) == list(layer.bottom):
        return NEURON_LAYER_STYLE
    return {**LAYER_STYLE_DEFAULT, "fillcolor": choose_color_by_layertype(layer.type)}


def _node_id(name: str) -> str:
    """A plain word stays bare, so that `graph.get_node("data")` finds it."""
    is_word = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name.lower() not in _DOT_KEYWORDS
    return name if is_word else dot_string(name)
