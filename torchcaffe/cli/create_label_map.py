"""`torchcaffe create_label_map`, from the SSD fork."""

import argparse
import re

from ..data.lists import as_integer
from ..errors import FormatError, UsageError
from ..formats import schema, write_definition
from ..formats.files import read_text, refuse_overwriting
from .caffe_flags import add_flag, add_switch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "mapfile", help="a name on each line; then, on all or none, a label and a display name"
    )
    parser.add_argument("outfile", help="the label map to write")
    add_switch(parser, "include_background", "start with none_of_the_above, as class 0")
    add_flag(
        parser, "delimiter", default=" ", help="the characters between fields (default: a space)"
    )


def run(args: argparse.Namespace) -> int:
    if not args.delimiter:
        raise UsageError("-delimiter needs a character, such as a comma")
    refuse_overwriting(args.outfile, [args.mapfile])
    lines = enumerate(map(str.strip, read_text(args.mapfile).split("\n")), 1)
    rows = {
        number: re.split(f"[{re.escape(args.delimiter)}]", line) for number, line in lines if line
    }
    if not rows:
        raise FormatError(f"{args.mapfile}: this list is empty; write a class's name on each line")
    labels, width = schema.text().LabelMap(), len(next(iter(rows.values())))
    if args.include_background:
        labels.item.add(name="none_of_the_above", label=0, display_name="background")
    for number, fields in rows.items():
        label = as_integer(fields[1]) if len(fields) > 1 else len(labels.item)
        if len(fields) != width or width > 3 or label is None:
            raise FormatError(
                f"{args.mapfile}:{number}: all lines need the same fields, of a name, an integer "
                "label and a display name. If names hold spaces, give another -delimiter"
            )
        labels.item.add(name=fields[0], label=label, display_name=fields[2 if width == 3 else 0])
    write_definition(args.outfile, labels)
    return 0
