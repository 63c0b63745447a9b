"""Cuts a graph down to what some of its blobs or layers need."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import UsageError, did_you_mean, quoted
from ..layers.stock.views import Split
from .nodes import Graph, GraphBlob, Node

_LAYER = "layer:"  # before a name that a blob has too


def prune(graph: Graph, names: Sequence[str]) -> Graph:
    """The graph with those outputs.

    A blob has the value that a whole pass leaves. A name that no blob has is a layer's, and gives
    its top as that layer leaves it.
    """
    by_name = {blob.name: blob for blob in graph.blobs}
    if not names:
        raise UsageError("outputs must name at least one blob or layer")
    nodes = list(graph.nodes)
    for name in names:
        if name not in by_name:
            node = _layer_named(graph, name)
            tap = _tap(node, name)
            nodes.insert(nodes.index(node) + 1, tap)
            by_name[name] = tap.tops[0]
    outputs = [by_name[name] for name in dict.fromkeys(names)]

    needed: set[GraphBlob] = set(outputs)
    memories = {blob.memory for blob in outputs}
    kept = []
    for node in reversed(nodes):
        overwrites = any(node.bottoms[index].memory in memories for index in node.in_place)
        if overwrites or not needed.isdisjoint(node.tops):
            kept.append(node)
            needed.update(node.bottoms)
            memories.update(bottom.memory for bottom in node.bottoms)
    made = {top for node in kept for top in node.tops}
    return replace(
        graph,
        nodes=kept[::-1],
        blobs=[blob for blob in dict.fromkeys([*graph.blobs, *outputs]) if blob in made],
        inputs=[blob for blob in graph.inputs if blob in needed],
        outputs=outputs,
    )


def _layer_named(graph: Graph, name: str) -> Node:
    layers = [node for node in graph.nodes if not node.inserted]
    found = [node for node in layers if name in (node.name, _LAYER + node.name)]
    if len(found) == 1 and len(found[0].tops) == 1:
        return found[0]
    if found:
        tops = quoted(dict.fromkeys(top.name for node in found for top in node.tops))
        what = "several layers" if len(found) > 1 else f"a layer with {len(found[0].tops)} tops"
        text = f"{name!r} names {what}; name a blob instead (tops: {tops})"
    else:
        known = [item.name for items in (layers, graph.blobs) for item in items]
        hint = did_you_mean(str(name).removeprefix(_LAYER), known)
        text = f"there is no blob {name!r}{hint}, nor such a layer; `torchcaffe inspect` lists them"
    raise UsageError(f"{graph.definition.source}: {text}")


def _tap(node: Node, name: str) -> Node:
    """A Split whose top is no view, so that later layers do not overwrite it."""
    (top,) = node.tops
    split = f"{top.name}_{node.name}_0_split"
    message = type(node.message)(name=split, type="Split", phase=node.message.phase)
    message.bottom.append(top.name)
    message.top.append(f"{split}_tap")
    tap = Node(message, None, inserted=True, layer=Split(message), ready=node.ready)
    tap.bottom_shapes, tap.top_shapes = list(node.top_shapes), list(node.top_shapes)
    shape, weight = next(iter(node.top_shapes), None), next(iter(node.loss_weights), 0.0)
    tap.bottoms, tap.tops, tap.loss_weights = [top], [GraphBlob(name, shape, weight)], [0.0]
    return tap
