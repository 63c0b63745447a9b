"""`torchcaffe convert`."""

import argparse
from pathlib import Path

from torchcaffe.core.options import add_allow_python, add_net_options, net_options
from torchcaffe.errors import UsageError, printable, warn
from torchcaffe.graph.dialects import add_fork_option

from .. import files, mean
from ..check import Check
from . import folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prototxt", help="a net's definition, a mean file, or a folder of models")
    parser.add_argument(
        "weights", nargs="?", help="a caffemodel, HDF5, .pt, .ckpt or .safetensors file"
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        help="its extension picks the format: .pt, .safetensors, .caffemodel, .h5, .onnx, .pt2, or "
        ".py with a .pt beside it; for a mean file, .npy or .binaryproto",
    )
    parser.add_argument(
        "--blob",
        action="append",
        metavar="NAME",
        help="convert only what this blob needs, and make it an output; repeat for several",
    )
    parser.add_argument(
        "--free-size", action="store_true", help="leave height and width free in .onnx and .pt2"
    )
    parser.add_argument(
        "--no-nms",
        action="store_true",
        help="end an SSD's .onnx or .pt2 at its decoded boxes and scores",
    )
    parser.add_argument(
        "--zero-state",
        action="store_true",
        help="export an LSTM or RNN for whole sequences: each call starts from a zero state",
    )
    parser.add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="fail if a layer gets no weights; with --no-strict it starts from its fillers",
    )
    parser.add_argument("--no-verify", action="store_true", help="skip the check of the result")
    add_fork_option(parser)
    add_allow_python(parser)
    add_net_options(parser)
    folder.add_arguments(parser)
    parser.set_defaults(phase=None)  # weights then keep the layers of every phase


def run(args: argparse.Namespace) -> int:
    if folder.is_asked_for(args):
        return folder.run(args, _convert)
    check = _convert(args)
    print(printable(f"wrote {args.output}; {check or 'not checked'}"))
    return 0


def _convert(args: argparse.Namespace) -> Check | None:
    verify = not args.no_verify
    if Path(args.output).suffix.lower() in mean.SUFFIXES:
        if args.weights:
            raise UsageError(f"{args.output}: only a mean file converts to this; give it alone")
        check = mean.convert_mean(args.prototxt, args.output, verify=verify)
    else:
        options = {name: value for name, value in net_options(args).items() if value is not None}
        check = files.convert(
            args.prototxt,
            args.weights,
            args.output,
            outputs=args.blob,
            free_size=args.free_size,
            nms=not args.no_nms,
            zero_state=args.zero_state,
            fork_options=args.fork_options,
            allow_python=args.allow_python,
            strict=args.strict,
            verify=verify,
            **options,
        )
        if not args.weights:
            warn(f"{args.prototxt}: no weights were given, so the layers start from their fillers")
    return check
