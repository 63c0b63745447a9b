"""What is wrong with a resolved net, or worth a warning."""

from ..errors import CaffeError, DefinitionError, UnsupportedError, quoted, warn
from ..layers.registry import readers_of
from ..layers.stock.joining import Crop
from ..layers.stock.python import refusal
from .crop_offsets import describe_shift, shifted_crops
from .nodes import Graph


def problems_of(graph: Graph, need_shapes: bool = True) -> list[CaffeError]:
    """Everything that keeps this net from running, each with its file and line."""
    source = graph.definition.source
    by_origin = {node.origin: node for node in graph.nodes if node.origin is not None}
    found: list[tuple[int, CaffeError]] = []
    for unknown in graph.definition.unknown:
        node = None if unknown.layer is None else by_origin.get(unknown.layer)
        # The settings of a layer that does not run cannot change a result.
        is_setting = unknown.path[0] == "type" or unknown.path[0].endswith("_param")
        if unknown.layer is None or (node and not node.is_replaced) or not is_setting:
            text = f"{node.label}: {unknown.text}" if node else unknown.text
            place = f"{source}:{unknown.line}" if unknown.line else source
            found.append((unknown.line, UnsupportedError(f"{place}: {text}")))
    for node in graph.nodes:
        for error in node.problems:
            line = graph.definition.line(node.origin)
            place = f"{source}:{line}" if line else source
            found.append((line, type(error)(f"{place}: {node.label}: {error}")))
    errors = [error for _, error in sorted(found, key=lambda item: item[0])]
    missing = [blob.name for blob in graph.inputs if blob.name not in graph.input_shapes]
    if missing and (need_shapes or any(node.lacks_params for node in graph.nodes)):
        makers = [n for n in graph.nodes if n.is_input and n.type == "Python" and not n.ready]
        or_else = "".join(f". Or run {n.label}: {refusal(n.message)}" for n in makers[:1])
        if not or_else and any(node.layer.is_loss for node in graph.nodes):
            or_else = ". To do without labels, name in `outputs` a blob before the loss"
        errors.append(
            DefinitionError(
                f"{source}: the file does not declare the shapes of {quoted(missing)}; give "
                f"them as input_shapes={{{missing[0]!r}: (N, C, H, W), ...}}, or on the "
                f"command line as --input-shape {missing[0]}=N,C,H,W{or_else}"
            )
        )
    return errors + _ambiguous_crops(graph) if need_shapes else errors


def check_graph(graph: Graph, need_shapes: bool = True, quiet: bool = False) -> None:
    """Raise one error that lists every problem. If there is none, give any warnings."""
    errors = problems_of(graph, need_shapes)
    if any(isinstance(error, UnsupportedError) for error in errors):
        raise UnsupportedError(
            "this net cannot run:\n  " + "\n  ".join(map(str, errors)) + "\n"
            "Remove what is not supported, stop before it with load(..., outputs=[...]), or "
            "add it with torchcaffe.register_layer."
        )
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
    for caution in () if quiet else cautions_of(graph):
        warn(caution)


def cautions_of(graph: Graph) -> list[str]:
    texts = [
        f"{node.label}: {text}"
        for node in graph.nodes
        if node.ready and (text := node.layer.caution(*node.bottom_shapes))
    ]
    texts += [
        f"{node.label}: its {block.name} has no effect, since only type {quoted(types)} reads that"
        for node in graph.nodes
        if node.layer.comes_from != "user"
        for block, _ in node.message.ListFields()
        if (types := readers_of(block.name)) and node.type not in types and node.ready
    ]
    return [f"{graph.definition.source}: {text}" for text in texts]


def _ambiguous_crops(graph: Graph) -> list[CaffeError]:
    running = {node.origin for node in graph.nodes if type(node.layer) is Crop}
    net, origins = graph.definition.message, graph.definition.origins
    shifted = {at: cut for at, cut in shifted_crops(net).items() if origins[at] in running}
    if not shifted:
        return []
    return [DefinitionError(f"{graph.definition.source}: {describe_shift(net, shifted)}")]
