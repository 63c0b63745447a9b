"""`torchcaffe convert_annoset`, from the SSD fork."""

import argparse
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ..core.arrays import Array
from ..data.datum import encoded_datum, named, pixel_datum
from ..data.image_list import ImageList
from ..data.images import bound_image, encode_image, is_turned, resize_image
from ..data.lists import listed_pairs
from ..data.ssd.annotations import KINDS, AnnotationFile
from ..data.ssd.label_maps import read_label_map
from ..data.ssd.records import annotated_datum
from ..errors import FormatError, UsageError
from .caffe_flags import add_flag, add_switch
from .storing import (
    Converted,
    add_storing_flags,
    extension,
    is_of_type,
    read_or_excuse,
    store,
    stored_size,
)

_MISSING = "there is no such file, so as in the SSD fork its image gets no boxes"
_TURNED = (
    "its EXIF tag turns it, which a data layer does only with force_color; set that if the boxes "
    "are for the turned image"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_storing_flags(parser, "its annotation file, or for classification its label,")
    kinds = ("classification", "detection")
    add_flag(parser, "anno_type", choices=kinds, default=kinds[0], help="default: classification")
    add_flag(parser, "label_type", choices=KINDS, default="xml", help="default: xml")
    add_flag(parser, "label_map_file", default="", help="gives each name in xml or json its label")
    add_switch(parser, "check_label", "refuse a label map that repeats a name")
    add_flag(parser, "min_dim", type=int, default=0, help="enlarge the short side to this")
    add_flag(parser, "max_dim", type=int, default=0, help="shrink the long side to this")


def run(args: argparse.Namespace) -> int:
    if not _is_bounded(args):
        stored_size(args)
    if args.anno_type == "classification":
        try:
            images = ImageList(args.listfile)
        except FormatError as error:
            raise FormatError(f"{error}. For boxes, give -anno_type detection") from None
        store(args, len(images), images.entries, partial(_convert, args, {}))
        return 0
    if not args.label_map_file and args.label_type != "txt":
        raise UsageError("give -label_map_file; create_label_map makes one from a list of names")
    labels = read_label_map(args.label_map_file, args.check_label) if args.label_map_file else {}
    pairs = list(listed_pairs(args.listfile, "an image's path and its annotation file's"))
    if not pairs:
        raise FormatError(f"{args.listfile}: this list is empty; write two paths on each line")
    store(args, len(pairs), partial(map, pairs.__getitem__), partial(_convert, args, labels))
    return 0


def _is_bounded(args: argparse.Namespace) -> bool:
    """min_dim and max_dim override resize_height and resize_width."""
    return bool(max(args.min_dim, args.max_dim) > 0)


def _convert(
    args: argparse.Namespace, labels: Mapping[str, int], entry: tuple[str, str | int]
) -> Converted | str:
    path, label = args.root_folder + entry[0], entry[1]
    if isinstance(original := read_or_excuse(path, not args.gray), str):
        return original
    with named(path):
        pixels = _resized(args, original)
    content = _encoded(args, path, pixels)
    number = label if isinstance(label, int) else -1
    datum = encoded_datum(content, number) if content else pixel_datum(pixels, number)
    if isinstance(label, int):
        return Converted(pixels.shape, annotated_datum(datum, pixels.shape, None))
    file, boxes = args.root_folder + label, []
    doubts = [(path, _TURNED)] if content and is_turned(content) else []
    if os.path.exists(file):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        annotation = AnnotationFile(file, args.label_type, labels, original.shape[1:])
        boxes = annotation.boxes
        doubts += [(file, doubt) for doubt in annotation.doubts]
    else:
        doubts.append((file, _MISSING))
    return Converted(pixels.shape, annotated_datum(datum, pixels.shape, boxes), doubts)


def _resized(args: argparse.Namespace, pixels: Array) -> Array:
    if _is_bounded(args):
        return bound_image(pixels, args.min_dim, args.max_dim)
    return resize_image(pixels, *size) if any(size := stored_size(args)) else pixels


def _encoded(args: argparse.Namespace, path: str, pixels: Array) -> bytes | None:
    if not (args.encoded or args.encode_type):
        return None
    # The fork copies a file only if encode_type names its type.
    wanted = args.encode_type.lower()
    if wanted and is_of_type(path, wanted) and not (_is_bounded(args) or any(stored_size(args))):
        return Path(path).read_bytes()
    return encode_image(pixels, wanted or extension(path))
