"""Modules that came from Caffe go back as the layers that they were."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from torchcaffe.core.shapes import Shape
from torchcaffe.formats import StoredWeights, schema
from torchcaffe.formats.schema import Message
from torchcaffe.graph import Graph, Node
from torchcaffe.graph.weights import to_stored
from torchcaffe.layers import Layer
from torchcaffe.layers.registry import is_users_type
from torchcaffe.layers.stock.activations import Clip, Swish
from torchcaffe.layers.stock.pooling import Pooling
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.module.model import selection_of

from ..running import computes_as, layers_of
from .arithmetic import clamp, swish
from .draft import Blob, Draft, Inexpressible
from .pooling import pool_planes
from .rules import require_constant


def unchanged_net(
    model: nn.Module, shapes: Sequence[Shape]
) -> tuple[Message, StoredWeights] | None:
    """The model's own definition and its present weights, if that is all that it is."""
    if not isinstance(model, CaffeModule) or len(shapes) != len(model.input_names):
        return None
    if any(m._forward_hooks or m._forward_pre_hooks for m in model.modules()):  # noqa: SLF001
        return None
    graph, keys = selection_of(model).resolve()
    if _gives_overwritten_value(graph):
        return None
    # A net that needs a fork goes back in that fork's words.
    forked = any(node.layer.comes_from == "fork" for node in graph.nodes)
    tensors: dict[object, Tensor] = {}
    for node in (node for node in graph.nodes if node in keys):
        module = getattr(model, keys[node])
        if not isinstance(module, LayerModule) or module.site.message != node.message:
            return None
        if not (_in_caffe_1_0(node.layer) or (forked and not is_users_type(node.type))):
            return None
        node.layer = module.layer  # a BN knows the shape that its blobs were loaded in
        for param, spec in zip(node.params, node.param_specs, strict=True):
            tensor = getattr(module, spec.name)
            if tensors.setdefault(param, tensor) is not tensor or tensor.shape != param.spec.shape:
                return None

    source = graph.definition
    net = (schema.text() if forked else schema.bvlc()).NetParameter(name=source.message.name)
    if source.message.force_backward:
        net.force_backward = True
    originals = dict(zip(source.origins, source.message.layer, strict=True))
    by_name = dict(zip(model.input_names, shapes, strict=True))
    for node in graph.nodes:
        if node.is_input:
            _add_input_layer(net, node, by_name)
        elif not node.inserted:
            layer = (schema.to_text if forked else _for_caffe_1_0)(originals[node.origin])
            net.layer.append(_without(layer, "include", "exclude"))
    return net, to_stored(graph, lambda param: tensors[param].float())


def _gives_overwritten_value(graph: Graph) -> bool:
    """An output that names a layer is its top as it leaves it, which Caffe may not keep."""
    tapped = set()
    for node in graph.nodes:
        if any(node.bottoms[index].memory in tapped for index in node.in_place):
            return True
        if node.inserted and node.tops[0] in graph.outputs:
            tapped.add(node.bottoms[0].memory)
    return False


def _add_input_layer(net: Message, node: Node, shapes: Mapping[str, Shape]) -> None:
    tops = [top.name for top in node.tops if top.name in shapes]
    settings = {"shape": [{"dim": shapes[name]} for name in tops]}
    if tops:
        net.layer.add(name=node.name, type="Input", top=tops, input_param=settings)


def _without(message: Message, *fields: str) -> Message:
    for name in ("blobs", *fields):
        message.ClearField(name)
    return message


def _for_caffe_1_0(message: Message) -> Message:
    copy = schema.to_bvlc(message)
    if copy.pooling_param.HasField("round_mode"):  # CEIL here, and unknown to Caffe 1.0
        copy.pooling_param.ClearField("round_mode")
    return copy


def _in_caffe_1_0(layer: Layer) -> bool:
    return layer.comes_from == "stock" and not layer.newer_than_1_0


@torch.library.custom_op("torchcaffe::layer", mutates_args=())
def _stand_in(
    bottoms: list[Tensor], weights: list[Tensor], index: int, ranks: list[int], sizes: list[int]
) -> list[Tensor]:
    """Stands for a Caffe layer while a module is traced. Its tops' shapes are in the last two."""
    return _empty_tops(bottoms, weights, index, ranks, sizes)


@_stand_in.register_fake
def _empty_tops(
    bottoms: list[Tensor], weights: list[Tensor], index: int, ranks: list[int], sizes: list[int]
) -> list[Tensor]:
    like, ends = (bottoms or weights)[0], accumulate(ranks)
    return [like.new_empty(sizes[end - rank : end]) for rank, end in zip(ranks, ends, strict=True)]


@contextmanager
def kept_whole(model: nn.Module) -> Iterator[list[LayerModule]]:
    """While this lasts, each Caffe layer in the model traces as one `torchcaffe::layer` call."""
    layers = [
        m
        for m in layers_of(model)
        if (m.layer.bottom_count[1] or m.site.params) and m.layer.top_count[1]
    ]
    patches = [vars(layer).get("forward") for layer in layers]

    def forward(index: int, *bottoms: Tensor, **unused: object) -> object:
        module = layers[index]
        shapes = module.layer.reshape(*(tuple(bottom.shape) for bottom in bottoms))
        ranks, sizes = [len(s) for s in shapes], [size for shape in shapes for size in shape]
        # Read within the trace, as a hook such as pruning's may have just computed them.
        weights = module.tensors()
        tops = _stand_in(list(bottoms), weights, index, ranks, sizes)
        return tops[0] if len(tops) == 1 else tuple(tops)

    try:
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = partial(forward, index)
        yield layers
    finally:
        for layer, patch in zip(layers, patches, strict=True):
            vars(layer).pop("forward", None)
            vars(layer).update({"forward": patch} if patch else {})


def add_layer(
    net: Draft,
    module: LayerModule,
    bottoms: Sequence[Blob | Tensor],
    weights: Sequence[Tensor],
    for_its_fork: bool,
) -> list[Blob]:
    require_constant(*weights)
    layer, blobs = module.layer, [net.blob(bottom) for bottom in bottoms]
    shapes = layer.reshape(*(blob.shape for blob in blobs))
    if _in_caffe_1_0(layer) or (for_its_fork and not is_users_type(module.site.type)):
        wiring = ("name", "bottom", "top", "include", "exclude", "loss_weight")
        message = module.site.message if for_its_fork else _for_caffe_1_0(module.site.message)
        message = _without(schema.to_text(message), *wiring)
        if module.site.training is None:
            message.ClearField("phase")
        saved = [weight.reshape(layer.saved_shape(tuple(weight.shape))) for weight in weights]
        tops = net.add_message(message, blobs, shapes, saved, main=True)
        net.layers[-1].shares_data = layer.shares_data  # as a Concat of one bottom does, too
        for top in tops:
            top.size_varies = layer.shapes_depend_on_values or any(b.size_varies for b in blobs)
        return tops
    # What came after 1.0 is spelt out.
    if computes_as(layer, Clip):
        return [clamp(net, blobs[0], layer.min, max(layer.min, layer.max))]
    if computes_as(layer, Swish):
        return [swish(net, blobs[0], layer.beta)]
    if computes_as(layer, Pooling) and layer.window and len(shapes) == 1:
        return [pool_planes(net, blobs[0], layer.pool, layer.window, shapes[0][2:])]
    hint = "; pass forks=True to write the net for its fork"
    hint = hint if layer.comes_from == "fork" else ""
    raise Inexpressible(f"this {module.site.type} layer is not in Caffe 1.0{hint}")
