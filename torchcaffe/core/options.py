"""Options that several commands and functions take."""

import argparse
from collections.abc import Iterable
from typing import Any

from ..errors import UsageError
from .shapes import Shape

ORIGINAL_CROP = "(original crop)"  # bvlc_crop, where the user has not chosen it


def listed(names: str | Iterable[str] | None) -> list[str]:
    """An option that takes several names also takes a bare one."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def with_original_crop(fork_options: str | Iterable[str] | None) -> list[str]:
    """For the drop-ins, which cut where their originals do unless the user chooses."""
    options = listed(fork_options)
    return options if {"hed_crop", "bvlc_crop"} & set(options) else [*options, ORIGINAL_CROP]


def add_net_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choosing the net")
    group.add_argument("--phase", type=str.lower, choices=["train", "test"], default="test")
    group.add_argument("--stage", action="append", default=[], help="repeat, or list with commas")
    group.add_argument("--level", type=int, default=0)
    add_input_shapes(group)


def add_input_shapes(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--input-shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=N,C,H,W",
        help="the shape of an input or of a data layer's top; repeat for several",
    )


def net_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those options, as the keyword arguments of `load`."""
    return {
        "phase": args.phase,
        "stages": [name for names in args.stage for name in names.split(",") if name],
        "level": args.level,
        "input_shapes": dict(args.input_shape),
    }


def add_allow_python(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-python",
        action="store_true",
        help="import and run the Python layers that the prototxt names",
    )


def add_output(parser: argparse.ArgumentParser, what: str) -> None:
    """An output, by position as in Caffe's tools, or after -o."""
    parser.add_argument("destination", nargs="?", metavar="output", help=what)
    parser.add_argument("-o", "--output", help="the same, as an option")


def chosen_output(args: argparse.Namespace) -> str:
    if bool(args.destination) == bool(args.output):
        raise UsageError("give one output file")
    return args.destination or args.output


def _named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=" if "=" in text else ":")
    parts = sizes.replace("x", ",").split(",")
    if not name or not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(
            f"expected NAME=N,C,H,W, such as data=1,3,224,224: {text!r}"
        )
    return name, tuple(map(int, parts))
