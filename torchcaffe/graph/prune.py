"""Cuts a graph down to what some of its blobs need."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import UsageError, did_you_mean
from .nodes import Graph, GraphBlob


def prune(graph: Graph, names: Sequence[str]) -> Graph:
    """The graph with the named blobs as outputs. Each has the value that a whole pass leaves."""
    by_name = {blob.name: blob for blob in graph.blobs}
    if not names:
        raise UsageError("outputs must name at least one blob")
    for name in names:
        if name not in by_name:
            raise UsageError(f"{graph.definition.source}: {_no_such_blob(graph, name)}")
    outputs = [by_name[name] for name in dict.fromkeys(names)]

    needed: set[GraphBlob] = set(outputs)
    memories = {blob.memory for blob in outputs}
    kept = []
    for node in reversed(graph.nodes):
        overwrites = any(node.bottoms[index].memory in memories for index in node.in_place)
        if overwrites or not needed.isdisjoint(node.tops):
            kept.append(node)
            needed.update(node.bottoms)
            memories.update(bottom.memory for bottom in node.bottoms)
    made = {top for node in kept for top in node.tops}
    return replace(
        graph,
        nodes=kept[::-1],
        blobs=[blob for blob in graph.blobs if blob in made],
        inputs=[blob for blob in graph.inputs if blob in needed],
        outputs=outputs,
    )


def _no_such_blob(graph: Graph, name: str) -> str:
    for node in graph.nodes:
        if node.name == name and node.tops:
            return f"{name!r} is a layer, not a blob; its top is {node.tops[0].name!r}"
    hint = did_you_mean(name, [blob.name for blob in graph.blobs])
    return f"there is no blob {name!r}{hint}; `torchcaffe inspect` lists them"
