"""`torchcaffe upgrade`."""

import argparse

from torchcaffe.core.options import add_output, chosen_output

from ..upgrade import upgrade


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a net, a solver, a caffemodel or a pickled module")
    add_output(parser, "the file to write; a caffemodel gives its net for a name in .prototxt")
    parser.add_argument(
        "--allow-python", action="store_true", help="open a pickle, which can run any code"
    )


def run(args: argparse.Namespace) -> int:
    output = chosen_output(args)
    kind = upgrade(args.source, output, allow_python=args.allow_python)
    print(f"wrote {output}: the {kind} in today's {'form' if kind == 'pickle' else 'syntax'}")
    return 0
