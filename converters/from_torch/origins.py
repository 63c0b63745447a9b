"""Marks in a trace where a loaded model's layers end, whatever has since been put in their place.

Caffe finds weights by layer name, and deployed code reads blobs by name, so both must be kept.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from torch import Tensor, nn

from torchcaffe.graph import Node
from torchcaffe.layers.helpers import as_tuple
from torchcaffe.module import CaffeModule
from torchcaffe.module.model import selection_of

from .draft import Blob, DraftLayer


@dataclass
class Origin:
    node: Node  # the layer in the definition
    module: nn.Module  # what runs in its place


@torch.library.custom_op("torchcaffe::tops", mutates_args=())
def _mark(tops: list[Tensor], index: int) -> list[Tensor]:
    return [top.clone() for top in tops]


@_mark.register_fake
def _like(tops: list[Tensor], index: int) -> list[Tensor]:
    return [torch.empty_like(top) for top in tops]


@contextmanager
def marked(model: nn.Module) -> Iterator[list[Origin]]:
    """While this lasts, each origin's tops pass through a `torchcaffe::tops` call."""
    origins: list[Origin] = []
    with ExitStack() as hooks:
        for net in (module for module in model.modules() if isinstance(module, CaffeModule)):
            graph, keys = selection_of(net).resolve()
            places = defaultdict(list)  # one module may stand in several
            for node in (node for node in graph.nodes if node in keys and node.tops):
                module = getattr(net, keys[node])
                places[module].append(len(origins))
                origins.append(Origin(node, module))
            for module, indices in places.items():
                hooks.enter_context(module.register_forward_hook(partial(_hook, cycle(indices))))
        yield origins


def _hook(indices: Iterator[int], module: nn.Module, bottoms: object, result: object) -> object:
    tops = _mark(list(as_tuple(result)), next(indices))
    return tops[0] if isinstance(result, Tensor) else tuple(tops)


def inherit(origin: Origin, layers: Sequence[DraftLayer], tops: Sequence[object]) -> None:
    """Give the origin's names to the layers that its module became, and to their tops."""
    node = origin.node
    if not layers and isinstance(tops[0], Blob) and (maker := tops[0].maker) and not maker.main:
        # An Identity, after a module that does its work too, as BatchNorm2d does a Scale's.
        layers = [maker] if maker.message.type == node.type else []
    alike = [layer for layer in layers if layer.message.type == node.type and layer.weights]
    if len(alike) == 1:  # such as the Linear in a head of Dropout and Linear
        alike[0].wanted_name, alike[0].main = node.name, True
        settings = alike[0].message.inner_product_param
        if node.message.inner_product_param.transpose and not settings.transpose:
            weight, *bias = alike[0].weights
            settings.transpose, alike[0].weights = True, [weight.T, *bias]
    for layer in layers:
        layer.inherits_name = layer.wanted_name == node.name
    for index, (top, original) in enumerate(zip(tops, node.tops, strict=True)):
        if isinstance(top, Blob) and top.maker in layers:
            assert top.maker is not None
            top.original_name = original.name
            top.was_in_place = index in node.in_place and top.maker.message.type == node.type
        elif isinstance(top, Blob):  # an Identity took the layer's place
            top.original_name = top.original_name or original.name
