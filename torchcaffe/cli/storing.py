"""What the commands that put listed images into a database have in common."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from ..core.arrays import Array
from ..core.shapes import Shape, show
from ..data.background import in_parallel
from ..data.databases import BACKENDS, new_database
from ..data.images import read_image
from ..data.shuffling import shuffled
from ..errors import FormatError, ShapeError, UsageError, warn
from ..log import logger
from .caffe_flags import add_flag, add_switch
from .progress import counted

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Entry = TypeVar("_Entry", bound=tuple[str, object])

_AT_A_TIME, _LOG_EVERY, _DOUBTS_SHOWN = 64, 1000, 5


class Converted(NamedTuple):
    shape: Shape
    value: bytes
    doubts: Sequence[tuple[str, str]] = ()  # a file, and what looks wrong in it


def add_storing_flags(parser: argparse.ArgumentParser, listed: str) -> None:
    parser.add_argument("root_folder", help="put in front of each path; end it with a /")
    parser.add_argument("listfile", help=f"an image's path and {listed} on each line")
    parser.add_argument("db_name", help="the folder to make")
    add_flag(parser, "backend", type=str.lower, choices=BACKENDS, default="lmdb")
    add_flag(parser, "resize_height", type=int, default=0)
    add_flag(parser, "resize_width", type=int, default=0)
    add_flag(parser, "encode_type", default="", help="store the images as png, jpg or the like")
    add_switch(parser, "encoded", "store the images in their own file formats")
    add_switch(parser, "gray", "store one channel")
    add_switch(parser, "shuffle", "store the images in a random order")
    add_switch(parser, "check_size", "require one size of all the images")


def stored_size(args: argparse.Namespace) -> tuple[int, int]:
    """(0, 0) for an image's own."""
    if (args.resize_height > 0) != (args.resize_width > 0):
        raise UsageError("give both -resize_height and -resize_width, or neither")
    return max(0, args.resize_height), max(0, args.resize_width)


def read_or_excuse(path: str, color: bool, size: tuple[int, int] = (0, 0)) -> Array | str:
    """An image, or why it cannot be read."""
    try:
        return read_image(path, color, size)
    except OSError as error:
        return f"{path}: {error.strerror}"
    except FormatError as error:
        return str(error)


def extension(path: str) -> str:
    return path.rpartition(".")[2].lower()


def is_of_type(path: str, wanted: str) -> bool:
    return wanted in (extension(path), extension(path).replace("jpeg", "jpg"))


def map_ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[tuple[_Item, _Result]]:
    """Each item with its result, in order, from several threads."""
    rest = iter(items)
    while some := list(islice(rest, _AT_A_TIME)):
        yield from zip(some, in_parallel(function, some), strict=True)


def log_count(done: int, is_last: bool = False) -> None:
    """Caffe's line: after each thousand, and once for the rest."""
    if bool(done % _LOG_EVERY) == is_last:
        logger.info("Processed %d files.", done)


def store(
    args: argparse.Namespace,
    total: int,
    entries: Callable[[Iterable[int]], Iterable[_Entry]],
    convert: Callable[[_Entry], Converted | str],
) -> None:
    """`entries` gives the list's lines by number; `convert` a record, or why there is none."""
    logger.info("A total of %d images.", total)
    order = shuffled(total, np.random.default_rng()) if args.shuffle else range(total)
    stored, skipped, first_shape = 0, 0, None
    doubts: Counter[str] = Counter()
    with (
        new_database(args.db_name, args.backend) as put,
        counted(map_ahead(convert, entries(order)), total) as results,
    ):
        for number, ((path, _), result) in enumerate(results):
            if isinstance(result, str):
                warn(f"skipping an image, as Caffe does: {result}")
                skipped += 1
                if 2 * skipped > total:
                    raise UsageError(
                        f"{args.listfile}: most of its {total} images cannot be read, so no "
                        f"database is made; correct the list. {args.root_folder!r} is put directly "
                        "in front of each path, so a folder must end with a /"
                    )
                continue
            first_shape = first_shape or result.shape
            if args.check_size and result.shape != first_shape:
                raise ShapeError(
                    f"{path}: it has shape {show(result.shape)}, but the first image "
                    f"{show(first_shape)}; give -resize_height and -resize_width"
                )
            for file, doubt in dict.fromkeys(result.doubts):
                doubts[doubt] += 1
                if doubts[doubt] <= _DOUBTS_SHOWN:
                    warn(f"{file}: {doubt}")
            put(f"{number:08d}_{path}".encode(errors="surrogateescape"), result.value)
            stored += 1
            log_count(stored)
    log_count(stored, is_last=True)
    for doubt, count in doubts.items():
        if count > _DOUBTS_SHOWN:
            warn(f"{count} files in all: {doubt}")
    if skipped:
        warn(f"{skipped} of the {total} images were skipped")
