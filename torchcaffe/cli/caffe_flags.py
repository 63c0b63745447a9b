"""The flags of Caffe's commands, in gflags' spellings: `-solver x`, `--solver x`, `--solver=x`."""

import argparse
from typing import Any

import torch

from .. import __version__, log
from ..core.devices import gpu_or_cpu
from ..core.options import add_input_shapes
from ..core.precision import PRECISIONS, chosen_precision
from ..errors import UsageError, quoted, warn
from ..graph.dialects import add_fork_option
from ..net import Net
from ..solvers.starting import initial_weights, weights_files
from .gflags import GLOG_SWITCHES, GLOG_TUNING

_EFFECTS = ("stop", "snapshot", "none")
_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"help": "the solver's prototxt"},
    "model": {"help": "the net's prototxt"},
    "weights": {"help": "a caffemodel; list several with commas"},
    "snapshot": {"help": "a solver state to resume from"},
    "gpu": {"help": "GPU numbers with commas, or 'all'"},
    "iterations": {"type": int, "default": 50, "help": "how many batches to run (default: 50)"},
    "phase": {
        "type": str.upper,
        "choices": ["TRAIN", "TEST", ""],
        "metavar": "{TRAIN,TEST}",
        "help": "default: TRAIN",
    },
    "level": {"type": int, "default": 0, "help": "the net's level"},
    "stage": {"default": "", "help": "the net's stages, with commas"},
    "sigint_effect": {"choices": _EFFECTS, "default": "stop", "help": "default: stop"},
    "sighup_effect": {"choices": _EFFECTS, "default": "snapshot", "help": "default: snapshot"},
}


def add_flag(parser: argparse.ArgumentParser, name: str, **options: Any) -> None:
    """As in gflags, a hyphen may stand for an underscore."""
    action = parser.add_argument(f"-{name}", f"--{name}", **options)
    if (hyphened := name.replace("_", "-")) != name:
        hidden: dict[str, Any] = options | {"dest": action.dest, "help": argparse.SUPPRESS}
        parser.add_argument(f"-{hyphened}", f"--{hyphened}", **hidden)


def add_switch(parser: argparse.ArgumentParser, name: str, summary: str) -> None:
    """`--name`, `--noname`, or `--name=true` and the like. It never takes the next word."""
    add_flag(parser, name, action="store_true", help=summary)
    spellings = {
        True: [f"{name}={word}" for word in ("true", "True", "TRUE", "1", "t", "y", "yes")],
        False: [f"no{name}"]
        + [f"{name}={word}" for word in ("false", "False", "FALSE", "0", "f", "n", "no")],
    }
    for value, words in spellings.items():
        flags = [dashes + word for word in words for dashes in ("-", "--")]
        parser.add_argument(
            *flags, dest=name, action="store_const", const=value, help=argparse.SUPPRESS
        )
    parser.allow_abbrev = False


def add_caffe_flags(parser: argparse.ArgumentParser, required: str, optional: str) -> None:
    """As in Caffe, every command accepts every flag. Its help shows those that it uses."""
    for name, options in _FLAGS.items():
        used = name in f"{required} {optional}".split()
        shown = options if used else options | {"help": argparse.SUPPRESS}
        add_flag(parser, name, required=name in required.split(), **shown)
    add_glog_flags(parser)


def add_glog_flags(parser: argparse.ArgumentParser) -> None:
    """Those that all of Caffe's tools have. `glog.caffe_log` obeys them."""
    add_flag(parser, "log_dir", help="a folder to copy the log into")
    add_flag(parser, "minloglevel", type=int, help="1 or more keeps the log off stderr")
    add_flag(parser, "version", action="version", version=f"torchcaffe {__version__}")
    parser.add_argument("-help", action="help", help=argparse.SUPPRESS)
    for name in ("log_link", *GLOG_TUNING):
        add_flag(parser, name, help=argparse.SUPPRESS)
    for name in GLOG_SWITCHES:
        add_switch(parser, name, argparse.SUPPRESS)
    parser.set_defaults(log_prefix=True)


def add_net_flags(parser: argparse.ArgumentParser) -> None:
    add_input_shapes(parser)
    add_fork_option(parser)
    summary = "fp32 is exact, and the default; the others are faster on a GPU"
    add_flag(parser, "precision", choices=list(PRECISIONS), default="fp32", help=summary)
    parser.add_argument(
        "--mixed-precision", action="store_true", help="the same as -precision bf16"
    )


def net_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `add_net_flags`, as options of a Net or a Solver."""
    return {
        "input_shapes": dict(args.input_shape),
        "fork_options": args.fork_options,
        "allow_python": True,  # as in Caffe
        "precision": chosen_precision(args.precision, args.mixed_precision),
    }


def stages(args: argparse.Namespace) -> list[str]:
    return [name for name in args.stage.split(",") if name]


def chosen_devices(gpu: str | None) -> list[torch.device]:
    """What `-gpu` names; without it, or without any GPU, the CPU alone."""
    if not gpu:
        return [torch.device("cpu")]
    if gpu == "all":
        numbers = list(range(max(1, torch.cuda.device_count())))
    elif all(part.strip().isdecimal() for part in gpu.split(",")):
        numbers = list(map(int, gpu.split(",")))
    else:
        raise UsageError(f"-gpu takes numbers with commas, such as 0,1, or 'all'; not {gpu!r}")
    return list(dict.fromkeys(gpu_or_cpu(number, "-gpu") for number in numbers))


def log_device(device: torch.device) -> None:
    if device.type == "cuda":
        log.logger.info("Use GPU with device ID %d", device.index)
        log.logger.info("GPU device name: %s", torch.cuda.get_device_name(device))
    else:
        log.logger.info("Use CPU.")


def open_net(args: argparse.Namespace, phase: str, strict: bool = False) -> Net:
    """The net of `test` and `time`."""
    if args.iterations < 1:
        raise UsageError("-iterations must be 1 or more")
    device = chosen_devices(args.gpu)[0]
    log_device(device)
    weights = initial_weights(weights_files([args.weights] if args.weights else []), args.model)
    options = {"phase": phase, "level": args.level, "stages": stages(args), **net_flags(args)}
    return Net(args.model, weights, strict=strict, device=device, **options)


def warn_of_inputs(net: Net, source: str) -> None:
    if net.inputs:
        warn(f"{source}: no data layer fills {quoted(net.inputs)}; as in Caffe, they hold zeros")
