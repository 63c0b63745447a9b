"""`torchcaffe draw`."""

import argparse

from torchcaffe.core.options import (
    add_net_options,
    add_output,
    chosen_output,
    net_options,
)
from torchcaffe.graph.dialects import add_fork_option

from ..draw import draw


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prototxt")
    add_output(parser, "a .svg, .png, .pdf or .dot file")
    parser.add_argument(
        "--rankdir",
        type=str.upper,
        choices=["TB", "BT", "LR", "RL"],
        default="TB",
        help="the direction, such as LR for left to right (default: TB)",
    )
    add_net_options(parser)
    add_fork_option(parser)


def run(args: argparse.Namespace) -> int:
    output = chosen_output(args)
    draw(
        args.prototxt,
        output,
        rankdir=args.rankdir,
        fork_options=args.fork_options,
        **net_options(args),
    )
    print(f"wrote {output}")
    return 0
