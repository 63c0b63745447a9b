"""Options that several commands and functions take."""

import argparse
from collections.abc import Iterable
from typing import Any

from ..errors import UsageError
from .shapes import Shape

FORK_OPTIONS = {
    "hed_crop": "a Crop without settings aligns its bottoms, as in HED and the first FCNs",
    "bvlc_crop": "a Crop without settings cuts at 0, as in BVLC Caffe and OpenCV",
    "bn_inverse_std": "a BN's last blob is 1/sqrt(variance + eps), as in early yjxiong weights",
    "hed_loss": "SigmoidCrossEntropyLoss balances its two classes, as in HED",
    "fast_rcnn_loss": "SmoothL1Loss divides by N, as in Fast R-CNN and SSD",
    "rfcn_loss": "SmoothL1Loss obeys loss_param and by default divides by N*H*W, as in R-FCN",
}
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


def add_fork_option(parser: argparse.ArgumentParser) -> None:
    """Gives `args.fork_options`, for the argument of that name."""
    parser.add_argument(
        "--fork-option",
        dest="fork_options",
        action="append",
        default=[],
        choices=list(FORK_OPTIONS),
        help="what a fork's files cannot tell; repeat for several. "
        + ". ".join(f"{name}: {meaning}" for name, meaning in FORK_OPTIONS.items()),
    )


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
