"""`torchcaffe compute_image_mean`."""

import argparse
from pathlib import Path

import numpy as np

from ..core.shapes import show
from ..data.databases import BACKENDS, open_database
from ..data.datum import read_record, record_name
from ..errors import FormatError, ShapeError, UsageError
from ..formats import read_blob, write_blob
from ..formats.files import check_destination, refuse_overwriting
from ..log import logger
from .caffe_flags import add_flag

_LARGEST_MEAN = 2**28  # bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input_db", help="an LMDB or LevelDB")
    parser.add_argument("output_file", nargs="?", help="the .binaryproto to write")
    add_flag(parser, "backend", type=str.lower, choices=BACKENDS, help="default: as found")


def run(args: argparse.Namespace) -> int:
    database = open_database(args.input_db, args.backend)
    if args.output_file:
        refuse_overwriting(args.output_file, database.folder.iterdir())
        _check_output(Path(args.output_file))
    total, count = None, 0
    for count, record in enumerate(database.records(), 1):
        pixels, _ = read_record(database, record)
        if total is None:
            total = np.zeros(pixels.shape, np.float64)  # Caffe's float32 sum drifts on large sets
        if pixels.shape != total.shape:
            raise ShapeError(
                f"{record_name(database, record)}: it has shape {show(pixels.shape)}, but the "
                f"first {show(total.shape)}; store the images at one size"
            )
        total += pixels
        if count % 10000 == 0:
            logger.info("Processed %d files.", count)
    if total is None:
        raise FormatError(f"{args.input_db}: this database is empty; make it again")
    if count % 10000:
        logger.info("Processed %d files.", count)
    if args.output_file:
        logger.info("Write to %s", args.output_file)
        write_blob(args.output_file, total[None] / count)
    logger.info("Number of channels: %d", len(total))
    for channel, plane in enumerate(total):
        logger.info("mean_value channel [%d]: %g", channel, plane.mean() / count)
    return 0


def _check_output(path: Path) -> None:
    """An earlier mean may be replaced, but no list, model or other database."""
    check_destination(path)
    size = path.stat().st_size if path.is_file() else 0
    if size and path.suffix != ".binaryproto" and not (size < _LARGEST_MEAN and _is_mean(path)):
        raise UsageError(
            f"{path}: this exists, and is not a mean file; remove it, or choose another name"
        )


def _is_mean(path: Path) -> bool:
    try:
        return read_blob(path).ndim >= 3
    except FormatError:
        return False
