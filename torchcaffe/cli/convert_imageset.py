"""`torchcaffe convert_imageset`."""

import argparse
from functools import partial
from pathlib import Path

from ..data.datum import encoded_datum, pixel_datum
from ..data.image_list import Entry, ImageList
from ..data.images import encode_image
from .storing import (
    Converted,
    add_storing_flags,
    extension,
    is_of_type,
    read_or_excuse,
    store,
    stored_size,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_storing_flags(parser, "its label")


def run(args: argparse.Namespace) -> int:
    size, images = stored_size(args), ImageList(args.listfile)
    store(args, len(images), images.entries, partial(_convert, args, size))
    return 0


def _convert(args: argparse.Namespace, size: tuple[int, int], entry: Entry) -> Converted | str:
    path = args.root_folder + entry.path
    if isinstance(pixels := read_or_excuse(path, not args.gray, size), str):
        return pixels
    if not (args.encoded or args.encode_type):
        return Converted(pixels.shape, pixel_datum(pixels, entry.label))
    wanted = args.encode_type.lower() or extension(path)
    # As in Caffe, a file that needs no resizing is stored as it is, whatever its colours.
    is_kept = not any(size) and is_of_type(path, wanted)
    content = Path(path).read_bytes() if is_kept else encode_image(pixels, wanted)
    return Converted(pixels.shape, encoded_datum(content, entry.label))
