"""`num_outputs`: gives layers new sizes, and new weights where the stored ones are not theirs."""

import operator
from collections.abc import Mapping
from dataclasses import replace

from ..errors import UsageError, did_you_mean, quoted, warn
from ..formats import Definition
from ..formats.schema import Message
from ..layers.forks.detection.ssd.class_heads import counts_classes, set_class_count
from ..layers.heads import fresh_filler, sizing_block
from .nodes import Graph, GraphBlob, Node
from .weights import Match

Heads = Mapping[str, bool]  # by a layer's name: whether its size differs from the prototxt's


def resize(definition: Definition, num_outputs: Mapping[str, int]) -> Heads:
    """Edits the definition, in all its phases."""
    if not isinstance(num_outputs, Mapping):
        raise UsageError(f"num_outputs maps a layer's name to its size: {{'fc8': {num_outputs!r}}}")
    net, sizes = definition.message, dict[int, int]()
    for name, size in num_outputs.items():
        try:
            sizes |= _sizes_for(net, name, _checked(size))
        except UsageError as error:
            raise UsageError(f"{definition.source}: num_outputs[{name!r}]: {error}") from None
    shared = {_shared_weights(net.layer[at]): size for at, size in sizes.items()}
    heads = {}
    for at, layer in enumerate(net.layer):
        sharing = _shared_weights(layer)
        wanted = sizes.get(at, shared.get(sharing) if sharing else None)
        if wanted and (block := sizing_block(layer)) is not None:
            heads[layer.name] = wanted != block.num_output
            _set_size(layer, block, wanted)
    return heads


def _checked(size: int) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__") or not 0 < size < 2**31:
        raise UsageError(f"the size must be a whole number above 0, not {size!r}")
    return operator.index(size)


def _sizes_for(net: Message, name: str, size: int) -> dict[int, int]:
    sizes: dict[int, int] = {}
    named = {at: layer for at, layer in enumerate(net.layer) if layer.name == name}
    for at, layer in named.items():
        if sizing_block(layer) is not None:
            sizes[at] = size
        elif counts_classes(layer) and not sizes:
            sizes = set_class_count(net, at, size)
    if sizes:
        return sizes
    names = [n.name for n in net.layer if sizing_block(n) is not None or counts_classes(n)]
    fault = "this layer has no num_output" if named else "there is no such layer"
    hint = did_you_mean(str(name), names)
    raise UsageError(f"{fault}{hint}; the last that can be resized are {quoted(names[-3:])}")


def _shared_weights(layer: Message) -> str:
    return str(layer.param[0].name) if layer.param else ""


def _set_size(layer: Message, block: Message, size: int) -> None:
    if getattr(block, "group", 1) == block.num_output > 1:  # a filter a class, as in upsampling
        block.group = size
    block.num_output = size
    layer.ClearField("blobs")
    filler = getattr(block, "weight_filler", None)
    if filler is not None and filler.type != "bilinear" and not filler.value:
        for entry in layer.param:  # frozen, its random weights would stay so
            if entry.lr_mult == 0:
                entry.ClearField("lr_mult")


def renew(graph: Graph, match: Match, heads: Heads, from_torch: bool) -> None:
    """Leaves to their fillers the heads, and the layers after them that no longer fit.

    A head keeps stored weights that are plainly its own, saved after fine-tuning: they fit, and
    are PyTorch's or have another size than the prototxt's.
    """
    reached: set[GraphBlob] = set()
    renewed: list[Node] = []
    for node in graph.nodes if heads else ():
        if node.name in heads:
            is_stored = all(param in match.values for param in node.params)
            if not (is_stored and (from_torch or heads[node.name])):
                renewed.append(node)
            reached.update(node.tops if heads[node.name] else ())
        elif not reached.isdisjoint(node.bottoms):
            if node in match.faults:
                renewed.append(node)
            if sizing_block(node.message) is None:
                reached.update(node.tops)
    for node in renewed:
        match.faults.pop(node, None)
        for param in node.params:
            match.values.pop(param, None)
            filler = fresh_filler(param.owner.layer, param.spec)
            param.owner.param_specs[param.index] = replace(param.spec, filler=filler)
    names = {node.name for node in renewed}
    match.uncovered = [name for name in match.uncovered if name not in names]
    match.zeroed = [name for name in match.zeroed if name not in names]
    if followers := [node.name for node in renewed if node.name not in heads]:
        warn(
            f"{graph.definition.source}: num_outputs also changes the shapes of "
            f"{quoted(followers)}, which start anew"
        )
