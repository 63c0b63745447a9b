"""The order of a module's work, in plain values. Blobs are numbered slots."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..graph import Graph, GraphBlob, Node
from ..layers.function import reads


class Step(NamedTuple):
    key: str | None  # None for an inserted Split
    bottoms: tuple[int, ...]
    tops: tuple[int, ...]
    late: tuple[tuple[int, int], ...]  # position in `reads`, and the slot with its final value
    overwritten: tuple[tuple[int, int], ...]  # another view of an in-place top, and that top
    freed: tuple[int, ...]  # what no later step reads
    spent: tuple[int, ...]  # the positions of the bottoms whose values nothing reads later
    gives_output: bool


def plan_steps(
    graph: Graph, keys: Mapping[Node, str], slots: Mapping[GraphBlob, int]
) -> dict[Node, Step]:
    nodes = [node for node in graph.nodes if not node.is_input]
    last_use: dict[GraphBlob, int] = {}
    last_write: dict[GraphBlob, tuple[int, GraphBlob]] = {}  # by memory
    for position, node in enumerate(nodes):
        last_use.update(dict.fromkeys((*node.bottoms, *node.tops), position))
        last_write.update({node.tops[i].memory: (position, node.tops[i]) for i in node.in_place})
    last_use.update(dict.fromkeys(graph.outputs, len(nodes)))

    views: dict[GraphBlob, dict[GraphBlob, None]] = defaultdict(dict)  # by memory, while needed
    for blob in graph.inputs:
        views[blob.memory][blob] = None
    makers = {top: node for node in nodes for top in node.tops}
    final_makers = {makers.get(blob) for blob in graph.outputs}
    steps = {}
    for position, node in enumerate(nodes):
        freed = [b for b in dict.fromkeys((*node.bottoms, *node.tops)) if last_use[b] == position]
        for top in node.tops:
            views[top.memory][top] = None
        for blob in freed:
            views[blob.memory].pop(blob)
        written = [node.tops[index] for index in node.in_place]
        others = [(b, top) for top in written for b in views[top.memory] if b is not top]
        steps[node] = Step(
            keys.get(node),
            tuple(slots[bottom] for bottom in node.bottoms),
            tuple(slots[top] for top in node.tops),
            tuple((i, slots[final]) for i, final in _late_reads(node, position, last_write)),
            tuple((slots[blob], slots[top]) for blob, top in others),
            tuple(slots[blob] for blob in freed),
            tuple(i for i, b in enumerate(node.bottoms) if i in node.in_place or b in freed),
            node in final_makers,
        )
    return steps


def _late_reads(
    node: Node, position: int, last_write: Mapping[GraphBlob, tuple[int, GraphBlob]]
) -> list[tuple[int, GraphBlob]]:
    """What the layer's backward reads after it was overwritten, and the blob written last."""
    copied = () if node.layer.reads_own_overwrite else node.in_place
    inputs = [None if index in copied else blob for index, blob in enumerate(node.bottoms)]
    late = []
    for index, blob in enumerate(reads(node.layer, inputs + [None] * len(node.params), node.tops)):
        if blob is not None and blob.memory in last_write:
            when, final = last_write[blob.memory]
            if when > position or (when == position and final is not blob):
                late.append((index, final))
    return late
