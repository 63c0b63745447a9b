"""`torchcaffe inspect`."""

import argparse
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.options import add_net_options, net_options
from ..core.shapes import brief, count
from ..errors import printable, printable_lines, quoted
from ..graph import Graph, Node, resolve
from ..graph.dialects import add_fork_option, settle
from ..graph.reports import cautions_of, problems_of
from ..graph.weights import match_weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prototxt")
    parser.add_argument("weights", nargs="?", help="a caffemodel or HDF5 file to check against it")
    parser.add_argument("--splits", action="store_true", help="list inserted Split layers too")
    add_net_options(parser)
    add_fork_option(parser)
    parser.epilog = "Exits with 1 if the model cannot be loaded as it is."


def run(args: argparse.Namespace) -> int:
    definition, weights = settle(args.prototxt, args.weights or None, args.fork_options)
    graph = resolve(definition, **net_options(args))
    problems, notes = [str(error) for error in problems_of(graph)], cautions_of(graph)
    if weights:
        match = match_weights(graph, weights)
        problems += [f"{args.weights}: {misfit}" for misfit in match.misfits]
        if match.uncovered:
            text = f"{args.weights}: layers left without weights: {quoted(match.uncovered)}"
            (notes if match.values and args.phase == "train" else problems).append(text)
        if match.unused:
            notes.append(f"{args.weights}: weights for no layer here: {quoted(match.unused)}")
        if match.namesakes:
            notes.append(
                f"{args.weights}: matched in order: {quoted(dict.fromkeys(match.namesakes))}"
            )

    # Wide enough that no name is ever cut short.
    Console(width=10_000).print(
        _table(node for node in graph.nodes if args.splits or not node.inserted)
    )
    _print_totals(graph)
    for title, lines in (("Notes", notes), ("Problems", problems)):
        if lines:
            print(f"\n{title}:", *map(printable_lines, lines), sep="\n  ")
    return 1 if problems else 0


def _table(nodes: Iterable[Node]) -> Table:
    table = Table(
        "Layer", "Type", "Tops", "Weights", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    table.add_column("Parameters", justify="right")
    table.add_column("FLOPs", justify="right")
    for node in nodes:
        shapes = node.top_shapes if node.ready else [None] * len(node.tops)
        numbers = sum(count(spec.shape) for spec in node.param_specs), _flops(node)
        cells = [
            node.name,
            node.type,
            ", ".join(
                f"{top.name} {brief(shape)}" for top, shape in zip(node.tops, shapes, strict=True)
            ),
            ", ".join(brief(spec.shape) for spec in node.param_specs),
            *(f"{number:,}" if number else "" for number in numbers),
        ]
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table


def _print_totals(graph: Graph) -> None:
    inputs = [f"{b.name} {brief(graph.input_shapes.get(b.name))}" for b in graph.inputs]
    outputs = [f"{blob.name} {brief(blob.shape)}" for blob in graph.outputs]
    floor = "" if all(node.ready for node in graph.nodes) else "at least "
    print(f"\nInputs:     {printable(', '.join(inputs)) or 'none'}")
    print(f"Outputs:    {printable(', '.join(outputs)) or 'none'}")
    print(f"Parameters: {floor}{sum(count(param.spec.shape) for param in graph.params):,}")
    print(f"FLOPs:      {floor}{sum(map(_flops, graph.nodes)):,} (2 for each multiply-add)")


def _flops(node: Node) -> int:
    return node.layer.flops(node.bottom_shapes, node.top_shapes) if node.ready else 0
