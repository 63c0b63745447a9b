"""The options of the commands that prepare pictures."""

import argparse
from typing import Any


def add_input_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "preparing the input",
        "An input becomes (value - mean) * scale. Pixels start as 0 to 255. "
        "The defaults come from a transform_param: the net's own, or for images that of a "
        "prototxt with the same layers in its folder.",
    )
    group.add_argument(
        "--mean",
        help="one number, one for each channel (104,117,123), or a .binaryproto or .npy file",
    )
    group.add_argument("--scale", type=_fraction, help="a number, or such as 1/255")
    group.add_argument(
        "--channel-order",
        type=str.lower,
        choices=["bgr", "rgb"],
        help="in which the model takes an image's colours (default: bgr, as Caffe reads them)",
    )
    group.add_argument(
        "--transpose",
        action="store_true",
        help="swap an image's height and width, for models trained from MATLAB",
    )
    sizing = group.add_mutually_exclusive_group()
    sizing.add_argument(
        "--resize",
        type=_extent,
        metavar="SIZE",
        help="an image's shorter side, after which its centre is cropped, or HEIGHT,WIDTH",
    )
    sizing.add_argument(
        "--keep-size",
        action="store_const",
        const=False,
        dest="resize",
        help="run images at their own size, rather than resized to the input's",
    )
    group.add_argument(
        "--crop",
        action=argparse.BooleanOptionalAction,
        help="keep an image's proportions and crop its centre, rather than warp all of it",
    )
    group.add_argument(
        "--antialias",
        action=argparse.BooleanOptionalAction,
        help="shrink with smoothing (default, unless the data layer resizes without)",
    )
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--train-val", metavar="FILE", help="the prototxt whose transform_param to follow"
    )
    source.add_argument(
        "--no-transform",
        action="store_true",
        help="ignore transform_param, for arrays that are already prepared",
    )


def transform_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those options, as the keyword arguments of `transform`."""
    plain = ("scale", "channel_order", "resize", "crop", "antialias", "transpose")
    return {
        "mean": mean_option(args.mean),
        "train_val": args.train_val or not args.no_transform,
        **{name: getattr(args, name) for name in plain},
    }


def mean_option(text: str | None) -> list[float] | str | None:
    """Numbers, or else a path."""
    try:
        return [float(part) for part in text.split(",")] if text else None
    except ValueError:
        return text


def _extent(text: str) -> int | tuple[int, int]:
    sides = text.replace("x", ",").split(",")
    if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"expected a size such as 256, or 240,320: {text!r}")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def _fraction(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"expected a number or a fraction: {text!r}") from None
