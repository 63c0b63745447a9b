"""The `torchcaffe` command. A command's module is imported only when it is called."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module

from .. import __version__
from ..core.allocator import tune_allocator
from ..errors import CaffeError, CaffeWarning, printable_lines
from . import gflags
from .glog import caffe_log

# Each module has `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "train": (".train", "train or fine-tune a model"),
    "test": (".test", "score a model on its data"),
    "time": (".time", "time each layer of a model"),
    "device_query": (".device_query", "describe GPUs"),
    "convert_imageset": (".convert_imageset", "store listed images in an LMDB or LevelDB"),
    "convert_annoset": (".convert_annoset", "store listed images with their boxes, for SSD"),
    "create_label_map": (".create_label_map", "write SSD's label map from a list of classes"),
    "get_image_size": (".get_image_size", "list the sizes of images, for scoring a detector"),
    "compute_image_mean": (".compute_image_mean", "average the images of a database"),
    "extract_features": (".extract_features", "store a net's blobs for its data in databases"),
    "inspect": (".inspect", "list a net's layers, shapes, parameters and FLOPs, and its problems"),
    "predict": (".predict", "run a model on images or .npy arrays"),
    "convert": ("..converters.commands.convert", "convert a model or a mean file, and check it"),
    "upgrade": (
        "..converters.commands.upgrade",
        "update an old prototxt, caffemodel or pickle",
    ),
    "draw": ("..converters.commands.draw", "draw a net with its shapes"),
}
_COMPUTING = ("train", "test", "time", "extract_features", "predict")
# Caffe's other programs that take gflags, and so glog's.
_TOOLS = (
    "convert_imageset",
    "convert_annoset",
    "create_label_map",
    "get_image_size",
    "compute_image_mean",
)


def main(argv: Sequence[str] | None = None) -> int:
    """With `argv`, it runs inside another program, whose allocator and stdout it leaves alone."""
    parser = argparse.ArgumentParser(prog="torchcaffe", description="Caffe, on PyTorch.")
    parser.add_argument(
        "--version", "-version", action="version", version=f"torchcaffe {__version__}"
    )
    parser.add_argument("-help", action="help", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    try:
        words = gflags.with_flagfiles(sys.argv[1:] if argv is None else argv)
    except (CaffeError, OSError) as error:
        parser.error(printable_lines(_explain(error)))
    words = gflags.command_first(words, _COMMANDS)
    name = parser.parse_args(words[:1]).command

    module_name, summary = _COMMANDS[name]
    command = import_module(module_name, __name__)
    parser = argparse.ArgumentParser(prog=f"torchcaffe {name}", description=summary)
    command.add_arguments(parser)
    if name in _TOOLS:
        import_module(".caffe_flags", __name__).add_glog_flags(parser)
    args = parser.parse_intermixed_args(words[1:])
    if argv is None and name in _COMPUTING:
        tune_allocator()
    if argv is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that its encoding lacks

    def run() -> int:
        with caffe_log(args, name) if name in _TOOLS else nullcontext():
            return int(command.run(args))

    return run_reporting(name, run)


def run_reporting(name: str, run: Callable[[], int]) -> int:
    """Run a command. Its warnings and its error become lines on stderr."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", CaffeWarning)
        warnings.showwarning = _show_warning
        try:
            return int(run())
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (CaffeError, OSError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _is_lack_of_memory(error):
                raise
            print(f"torchcaffe {name}: error: {printable_lines(_explain(error))}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130


def _is_lack_of_memory(error: Exception) -> bool:
    signs = ("can't allocate memory", "out of memory")  # torch's, on the CPU and on CUDA
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _explain(error: Exception) -> str:
    if not isinstance(error, CaffeError) and _is_lack_of_memory(error):
        return "there is not enough memory; use a smaller batch or input"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print(f"warning: {printable_lines(str(message))}", file=sys.stderr)
