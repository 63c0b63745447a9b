"""`torchcaffe upgrade`."""

import argparse

from torchcaffe.core.options import add_output, chosen_output

from ..upgrade import upgrade


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a net, a solver or a caffemodel")
    add_output(parser, "the file to write")


def run(args: argparse.Namespace) -> int:
    output = chosen_output(args)
    print(f"wrote {output}: the {upgrade(args.source, output)} in today's syntax")
    return 0
