"""`torchcaffe convert_imageset`."""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from ..core.shapes import Shape, show
from ..data.background import in_parallel
from ..data.databases import BACKENDS, new_database
from ..data.datum import encoded_datum, pixel_datum
from ..data.image_list import Entry, ImageList
from ..data.images import encode_image, read_image
from ..data.shuffling import shuffled
from ..errors import FormatError, ShapeError, UsageError, warn
from ..log import logger
from .caffe_flags import add_flag, add_switch

_AT_A_TIME = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root_folder", help="put in front of each path; end it with a /")
    parser.add_argument("listfile", help="an image's path and its label on each line")
    parser.add_argument("db_name", help="the folder to make")
    add_flag(parser, "backend", type=str.lower, choices=BACKENDS, default="lmdb")
    add_flag(parser, "resize_height", type=int, default=0)
    add_flag(parser, "resize_width", type=int, default=0)
    add_flag(parser, "encode_type", default="", help="store the images as png, jpg or the like")
    add_switch(parser, "encoded", "store the images in their own file formats")
    add_switch(parser, "gray", "store one channel")
    add_switch(parser, "shuffle", "store the images in a random order")
    add_switch(parser, "check_size", "require one size of all the images")


def run(args: argparse.Namespace) -> int:
    if (args.resize_height > 0) != (args.resize_width > 0):
        raise UsageError("give both -resize_height and -resize_width, or neither")
    images = ImageList(args.listfile)
    logger.info("A total of %d images.", len(images))
    stored, skipped, first_shape = 0, 0, None
    with new_database(args.db_name, args.backend) as put:
        for number, (entry, result) in enumerate(_convert_all(images, args)):
            if isinstance(result, str):
                warn(f"skipping an image, as Caffe does: {result}")
                skipped += 1
                if 2 * skipped > len(images):
                    raise UsageError(
                        f"{args.listfile}: most of its {len(images)} images cannot be read, so no "
                        f"database is made; correct the list. {args.root_folder!r} is put directly "
                        "in front of each path, so a folder must end with a /"
                    )
                continue
            shape, value = result
            first_shape = first_shape or shape
            if args.check_size and shape != first_shape:
                raise ShapeError(
                    f"{entry.path}: it has shape {show(shape)}, but the first image "
                    f"{show(first_shape)}; give -resize_height and -resize_width"
                )
            put(f"{number:08d}_{entry.path}".encode(errors="surrogateescape"), value)
            stored += 1
            if stored % 1000 == 0:
                logger.info("Processed %d files.", stored)
    if stored % 1000:
        logger.info("Processed %d files.", stored)
    if skipped:
        warn(f"{skipped} of the {len(images)} images were skipped")
    return 0


def _convert_all(
    images: ImageList, args: argparse.Namespace
) -> Iterator[tuple[Entry, tuple[Shape, bytes] | str]]:
    order = shuffled(len(images), np.random.default_rng()) if args.shuffle else range(len(images))
    entries = images.entries(order)
    while some := list(islice(entries, _AT_A_TIME)):
        yield from zip(some, in_parallel(partial(_convert, args), some), strict=True)


def _convert(args: argparse.Namespace, entry: Entry) -> tuple[Shape, bytes] | str:
    """An image's shape and its Datum, or why it cannot be read."""
    path, size = args.root_folder + entry.path, (args.resize_height, args.resize_width)
    try:
        pixels = read_image(path, not args.gray, size)
    except OSError as error:
        return f"{path}: {error.strerror}"
    except FormatError as error:
        return str(error)
    if not (args.encoded or args.encode_type):
        return pixels.shape, pixel_datum(pixels, entry.label)
    own_type = path.rpartition(".")[2].lower()
    wanted = args.encode_type.lower() or own_type
    # As in Caffe, a file that needs no resizing is stored as it is, whatever its colours.
    if max(size) <= 0 and wanted in (own_type, own_type.replace("jpeg", "jpg")):
        return pixels.shape, encoded_datum(Path(path).read_bytes(), entry.label)
    return pixels.shape, encoded_datum(encode_image(pixels, wanted), entry.label)
