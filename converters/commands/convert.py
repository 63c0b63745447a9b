"""`torchcaffe convert`."""

import argparse
from pathlib import Path
from typing import Any

from torchcaffe.core.options import add_allow_python, add_net_options, net_options
from torchcaffe.core.picture_options import add_input_options, transform_options
from torchcaffe.errors import UsageError, printable, quoted, warn
from torchcaffe.graph.dialects import add_fork_option

from .. import files, mean
from ..check import Check
from ..exports import OLDEST_OPSET, OPSET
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
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="fail if a layer gets no weights; with --no-strict it starts from its fillers",
    )
    parser.add_argument("--no-verify", action="store_true", help="skip the check of the result")
    add_fork_option(parser)
    add_allow_python(parser)
    add_net_options(parser)
    _add_export_options(parser)
    folder.add_arguments(parser)
    parser.set_defaults(phase=None)  # weights then keep the layers of every phase


def _add_export_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for .onnx and .pt2")
    flags = {
        "--fixed-batch": "give every axis its declared size, as many compilers need",
        "--free-size": "leave height and width free",
        "--no-nms": "end an SSD at its decoded boxes and scores",
        "--zero-state": "start an LSTM or RNN from a zero state in each call",
        "--whole-sequences": "the same, and read no cont, which leaves a bare LSTM (.onnx)",
        "--float16": "store the weights as float16 (.onnx)",
        "--preprocess": "take RGB bytes as (N, H, W, C), and prepare them by the options below",
    }
    group.add_argument("--opset", type=int, help=f"{OLDEST_OPSET} or later (default: {OPSET})")
    for flag, words in flags.items():
        group.add_argument(flag, action="store_true", help=words)
    add_input_options(parser)


def _preprocess(args: argparse.Namespace) -> dict[str, Any] | None:
    options = transform_options(args)
    if args.preprocess:
        return options
    defaults = dict.fromkeys(options) | {"train_val": True, "transpose": False}
    if given := [name for name, value in options.items() if value is not defaults[name]]:
        raise UsageError(f"{args.output}: the options for {quoted(given)} need --preprocess")
    return None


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
            opset=args.opset,
            free_batch=not args.fixed_batch,
            free_size=args.free_size,
            float16=args.float16,
            preprocess=_preprocess(args),
            nms=not args.no_nms,
            zero_state=args.zero_state,
            whole_sequences=args.whole_sequences,
            fork_options=args.fork_options,
            allow_python=args.allow_python,
            strict=args.strict,
            verify=verify,
            **options,
        )
        if not args.weights:
            warn(f"{args.prototxt}: no weights were given, so the layers start from their fillers")
    return check
