"""`torchcaffe get_image_size`, from the SSD fork."""

import argparse
from pathlib import Path

from ..core.shapes import Shape
from ..data.images import read_image
from ..data.lists import KEEP_BYTES, as_integer, listed_pairs, words
from ..errors import FormatError
from ..formats.files import refuse_overwriting, replacing
from ..log import logger
from .caffe_flags import add_flag
from .progress import counted
from .storing import log_count, map_ahead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root_folder", help="the folder that the paths start from")
    parser.add_argument("listfile", help="the list that convert_annoset was given")
    parser.add_argument("outfile", help="gets an image's name, height and width on each line")
    add_flag(
        parser, "name_id_file", default="", help="a name, and the id to write for it, on each line"
    )


def run(args: argparse.Namespace) -> int:
    pairs = listed_pairs(args.listfile, "an image's path, and its annotation file's or its label")
    # Unlike Python, the fork puts the folder in front of a path that starts with a /.
    folder = args.root_folder and args.root_folder.removesuffix("/") + "/"
    paths = [folder + path for path, _ in pairs]
    if not paths:
        raise FormatError(f"{args.listfile}: this list is empty; write two paths on each line")
    refuse_overwriting(args.outfile, [args.listfile, args.name_id_file, *paths])
    logger.info("A total of %d images.", len(paths))
    names = [Path(path).stem for path in paths]
    if args.name_id_file:
        names = _ids(args.name_id_file, names)
    if spaced := next((name for name in names if len(words(name)) != 1), None):
        raise FormatError(
            f"{args.listfile}: the name {spaced!r} holds a space, which its readers take for its "
            "end; rename the image"
        )
    with (
        replacing(args.outfile) as temporary,
        temporary.open("w", encoding="utf-8", errors=KEEP_BYTES) as output,
        counted(map_ahead(_size, paths), len(paths)) as sizes,
    ):
        for done, (name, (_, size)) in enumerate(zip(names, sizes, strict=True), 1):
            print(name, *size, file=output)
            log_count(done)
    log_count(len(paths), is_last=True)
    return 0


def _size(path: str) -> Shape:
    return read_image(path, color=False).shape[1:]


def _ids(path: str, names: list[str]) -> list[str]:
    ids: dict[str, str] = {}
    for name, text in listed_pairs(path, "an image's name and its id"):
        if name in ids or (number := as_integer(text)) is None:
            raise FormatError(f"{path}: {name!r} needs one line, with an integer as its id")
        ids[name] = str(number)
    if missing := next((name for name in names if name not in ids), None):
        raise FormatError(f"{path}: it has no id for the image {missing!r}; add one")
    return [ids[name] for name in names]
