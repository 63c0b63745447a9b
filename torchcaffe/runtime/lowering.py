"""Turns a graph, whose blobs change in place, into a Program, whose values do not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from ..graph import Graph, GraphBlob, Node
from ..layers.zeros import is_plain_relu, zero_rule
from .overwrites import LateReads, overwritten_view
from .program import Overwrite, Program, Step
from .unit import NetState


def lower(graph: Graph, keys: Mapping[Node, str], net_state: NetState) -> Program:
    """A step for each layer that has a key. The others are inputs and inserted Splits."""
    nodes = [node for node in graph.nodes if not node.is_input]
    last_use = {blob: i for i, node in enumerate(nodes) for blob in (*node.bottoms, *node.tops)}
    last_use.update(dict.fromkeys(graph.outputs, len(nodes)))
    stops = _stopped_bottoms(graph)

    numbers, late_reads = count(), LateReads()
    values = {blob: next(numbers) for blob in graph.inputs}
    inputs = tuple(values.values())
    views: dict[GraphBlob, dict[GraphBlob, None]] = defaultdict(dict)  # by memory, while needed
    for blob in graph.inputs:
        views[blob.memory][blob] = None
    steps: dict[object, Step] = {}
    for position, node in enumerate(nodes):
        bottoms, in_place = tuple(values[blob] for blob in node.bottoms), node.in_place
        for blob in node.tops:
            values[blob] = next(numbers) if node in keys else bottoms[0]
            views[blob.memory][blob] = None
        for blob in (*node.bottoms, *node.tops):
            if last_use[blob] == position:
                views[blob.memory].pop(blob, None)
        tops = tuple(values[blob] for blob in node.tops)
        late_reads.add(node, keys.get(node, ""), tops)
        if node in keys:
            steps[node] = Step(keys[node], bottoms, tops, stopped=stops.get(node, ()))
        for index in in_place:
            written = node.tops[index]
            for view in [blob for blob in views[written.memory] if blob is not written]:
                operands, values[view] = (values[view], tops[index]), next(numbers)
                unit = overwritten_view(view.name, graph.definition.source, net_state)
                steps[node, view] = Step(
                    keys[node], operands, (values[view],), unit, (), Overwrite((keys[node],))
                )
    for node, overwrite in late_reads.found():
        steps[node] = replace(steps[node], overwrite=overwrite)
    outputs = tuple(values[blob] for blob in graph.outputs)
    return Program(_with_any_zeros(steps, outputs), inputs, outputs)


def _with_any_zeros(steps: Mapping[object, Step], outputs: Sequence[int]) -> tuple[Step, ...]:
    """Marks the steps whose readers cannot tell -0 from 0. A ReLU then needs no second pass."""
    telling, marked = set(outputs), []
    for node, step in reversed(list(steps.items())):
        layer = node.layer if isinstance(node, Node) else None
        gains = layer is not None and (is_plain_relu(layer) or layer.passes_zeros)
        marked.append(
            replace(step, any_zero=True) if gains and telling.isdisjoint(step.tops) else step
        )
        rule = "tells" if layer is None else zero_rule(layer)
        if rule == "tells" or (rule != "forgets" and not telling.isdisjoint(step.tops)):
            telling.update(step.bottoms)
    return tuple(reversed(marked))


def _stopped_bottoms(graph: Graph) -> dict[Node, tuple[int, ...]]:
    """The bottoms to which `propagate_down: false` lets no gradient through.

    Some layers write their bottom's diff all the same. Caffe then skips the layer that made it,
    unless that has another top which is not refused.
    """
    forced = graph.definition.message.force_backward
    refusals = {
        node: [i for i, flag in enumerate(node.message.propagate_down) if not flag]
        for node in graph.nodes
        if node.message.propagate_down
    }
    refused = {node.bottoms[i] for node, indices in refusals.items() for i in indices}
    read = {blob for node in graph.nodes for blob in node.bottoms} if refusals else set()
    shared = {
        top
        for node in (graph.nodes if refusals else ())
        if not node.is_input and not refused.issuperset(read.intersection(node.tops))
        for top in node.tops
    }

    def stops(node: Node, index: int) -> bool:
        if forced and index not in node.layer.unforced_bottoms:
            return False
        writes_anyway = node.layer.writes_all_diffs or node.layer.shares_diff == "from reshape"
        return not (writes_anyway and node.bottoms[index] in shared)

    return {node: tuple(i for i in found if stops(node, i)) for node, found in refusals.items()}
