"""Small annotated databases, and the layer that reads them."""

from pathlib import Path

import numpy as np

from tests.support.nets import define, layer
from tests.support.training import write_database
from torchcaffe import Net
from torchcaffe.formats import schema

RECORDED = Path(__file__).parents[1] / "cases-ssd"
BOX = (1, 0.25, 0.25, 0.75, 0.5)


def picture(height=24, width=32, channels=3, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)


def annotated(image, boxes=(BOX,), encoded=True):
    """`boxes` are (class, xmin, ymin, xmax, ymax). Encoded is as a PNG."""
    import cv2

    record = schema.text().AnnotatedDatum(type="BBOX")
    datum = record.datum
    datum.height, datum.width, datum.channels = image.shape
    datum.encoded = encoded
    datum.data = (cv2.imencode(".png", image)[1] if encoded else image.transpose(2, 0, 1)).tobytes()
    for label, *corners in boxes:
        box = record.annotation_group.add(group_label=label).annotation.add().bbox
        box.xmin, box.ymin, box.xmax, box.ymax = corners
    return record.SerializeToString()


def annotated_layer(transform="", samplers="", batch=1, data=""):
    blocks = (
        f'data_param {{ source: "db" batch_size: {batch} {data} }} '
        f"transform_param {{ {transform} }} annotated_data_param {{ {samplers} }}"
    )
    return layer("AnnotatedData", "", "image label", blocks)


def annotated_net(records, *settings, phase="train", fork_options=(), **named):
    """In the working directory. LevelDB is read without another process."""
    if not Path("db").exists():
        write_database("db", records, "LEVELDB")
    return Net(define(annotated_layer(*settings, **named)), phase=phase, fork_options=fork_options)


def tops(net):
    """The images as OpenCV holds them, and the truth's rows."""
    outputs = net.forward()
    return outputs["image"].numpy().transpose(0, 2, 3, 1).copy(), outputs["label"].numpy()[
        0, 0
    ].copy()


def unpack_case(name):
    """Write a recorded case's files into the working directory. Gives its arrays and records."""
    with np.load(RECORDED / f"{name}.npz") as archive:
        case = dict(archive)
    for key, content in under(case, "file/").items():
        content.tofile(key)
    return case, {key.encode(): value.tobytes() for key, value in under(case, "record/").items()}


def under(case, prefix):
    return {
        key.removeprefix(prefix): value for key, value in case.items() if key.startswith(prefix)
    }
