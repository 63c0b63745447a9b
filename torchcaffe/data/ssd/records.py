"""AnnotatedDatum, the message in the values of SSD's databases."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ...core.arrays import Array
from ...errors import FormatError
from ...formats import schema
from ...formats.schema import Message
from .boxes import COLUMNS


class Box(NamedTuple):
    label: int
    corners: Array | None  # in fractions of the image
    difficult: bool = False


def parse_annotated(value: bytes) -> Message:
    try:
        record = schema.text().AnnotatedDatum.FromString(value)
    except DecodeError:
        record = None
    if record is None or not record.HasField("datum"):
        raise FormatError(
            "this is not an AnnotatedDatum; make the database with convert_annoset, or read plain "
            "Datums with a Data layer"
        )
    return record


def boxes_of(record: Message) -> Array:
    if not (record.HasField("type") or record.annotation_group):
        raise FormatError(
            "it has a class in place of boxes; make the database with -anno_type detection"
        )
    rows = [
        (group.group_label, each.instance_id, box.xmin, box.ymin, box.xmax, box.ymax, box.difficult)
        for group in record.annotation_group
        for each in group.annotation
        for box in [each.bbox]
    ]
    boxes = np.array(rows, np.float32).reshape(-1, COLUMNS)
    if not np.isfinite(boxes).all():
        raise FormatError("one of its boxes is NaN or infinite; correct it, and convert again")
    return boxes


def label_of(record: Message) -> int:
    if record.HasField("type") or not record.datum.HasField("label"):
        raise FormatError(
            "the first record has a class and no type, and this one must too; for boxes, give "
            "annotated_data_param { anno_type: BBOX }"
        )
    return int(record.datum.label)


def annotated_datum(datum: bytes, shape: Iterable[int], boxes: Iterable[Box] | None) -> bytes:
    """Boxes are grouped by class, in the order of first appearance."""
    record = schema.text().AnnotatedDatum()
    record.datum.ParseFromString(datum)
    record.datum.channels, record.datum.height, record.datum.width = shape
    if boxes is not None:
        record.type = "BBOX"
    groups: dict[int, Message] = {}
    for label, corners, difficult in boxes or ():
        if label not in groups:
            groups[label] = record.annotation_group.add(group_label=label).annotation
        box = groups[label].add(instance_id=len(groups[label])).bbox
        if corners is not None:
            box.xmin, box.ymin, box.xmax, box.ymax = corners.tolist()
            box.difficult = difficult
    return record.SerializeToString()
