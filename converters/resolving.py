"""Resolves a net by the shapes of its stored weights, in its own phase and in the others."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from torchcaffe.core.shapes import Shape
from torchcaffe.formats import StoredWeights
from torchcaffe.graph import Graph, Node
from torchcaffe.graph.build import StoredShapes
from torchcaffe.graph.state import TEST, TRAIN, State
from torchcaffe.graph.weights import match_weights
from torchcaffe.module.selection import Selection


def resolve_for(
    selection: Selection, source: StoredWeights | Mapping[str, Any]
) -> tuple[Graph, dict[Node, str]]:
    """Where the net declares no input shapes, its parameters get those that they have there."""
    graph, keys = selection.resolve(stored_shapes={})
    if not any(node.guessed for node in graph.nodes):
        return graph, keys
    if isinstance(source, StoredWeights):
        found = {
            (node, index): blob.data.shape
            for node, layer in match_weights(graph, source).offered.items()
            for index, blob in layer.blobs.items()
            if index < len(node.params)
        }
    else:
        places = entries(graph, keys).items()
        found = {place: tuple(np.shape(source[key])) for key, place in places if key in source}
    return selection.resolve(_by_layer(graph, found))


def entries(graph: Graph, keys: Mapping[Node, str]) -> dict[str, tuple[Node, int]]:
    """The layer and index of the blob under each key."""
    return {
        f"{keys[node]}.{spec.name}": (node, index)
        for node in graph.nodes
        for index, spec in enumerate(node.param_specs)
    }


def other_selections(selection: Selection) -> Iterator[Selection]:
    """Nets in other phases, stages and levels, which between them have the layers that it lacks."""
    net = selection.definition.message
    own = State.of(net, selection.phase, selection.level, selection.stages)
    absent = [layer for layer in net.layer if not own.keeps(layer)]
    choices = [(selection.level, selection.stages), (0, [])]
    for rule in (rule for layer in absent for rule in layer.include):
        level = rule.min_level if rule.HasField("min_level") else rule.max_level
        choices.append((level, list(rule.stage)))
    for (level, stages), phase in product(choices, (TRAIN, TEST)):
        state = State.of(net, phase, level, stages)
        if any(map(state.keeps, absent)):
            absent = [layer for layer in absent if not state.keeps(layer)]
            yield replace(
                selection, outputs=None, input_shapes={}, phase=phase, level=level, stages=stages
            )


def _by_layer(graph: Graph, found: Mapping[tuple[Node, int], Shape]) -> StoredShapes:
    """The shapes found for each layer's blobs. A shared one may be stored under one layer only."""
    shared = {node.params[index]: shape for (node, index), shape in found.items()}
    return {
        node.origin: {
            index: found.get((node, index), shared[param])
            for index, param in enumerate(node.params)
            if param in shared
        }
        for node in {*graph.nodes, *(param.owner for param in graph.params)}
    }
