"""SSD300's augmentation on one thread: AnnotatedData against a plain OpenCV script.

python -m benchmarks.augmentation
"""

import math
import random
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from torchcaffe.data.databases import new_database
from torchcaffe.data.datum import encoded_datum
from torchcaffe.data.feed import Reader
from torchcaffe.data.ssd.layer import AnnotatedData
from torchcaffe.data.ssd.records import Box, annotated_datum
from torchcaffe.formats import read_definition

from .feed import MEAN, photograph

PROTOTXT = Path(__file__).parents[1] / "tests/cases-ssd/random/ssd300.prototxt"
SIZE, BATCH = (375, 500), 20
BOXES = [(0.1, 0.2, 0.6, 0.9), (0.5, 0.4, 0.8, 0.7), (0.7, 0.1, 0.85, 0.3)]
INTERPOLATIONS = [
    cv2.INTER_LINEAR,
    cv2.INTER_AREA,
    cv2.INTER_NEAREST,
    cv2.INTER_CUBIC,
    cv2.INTER_LANCZOS4,
]


def _jpeg(picture):
    return cv2.imdecode(cv2.imencode(".jpg", picture)[1], cv2.IMREAD_UNCHANGED)


def _distort(picture):
    for step in random.choice(["bcsh", "bshc"]):
        if random.random() < 0.5:
            continue
        factor = random.uniform(0.5, 1.5) if step in "cs" else 1
        shift = random.uniform(-1, 1) * {"b": 32, "h": 18}.get(step, 0)
        if step in "bc":
            picture = cv2.addWeighted(picture, factor, picture, 0, shift)
        else:
            planes = list(cv2.split(cv2.cvtColor(picture, cv2.COLOR_BGR2HSV)))
            plane = planes[step == "s"]
            planes[step == "s"] = cv2.addWeighted(plane, factor, plane, 0, shift)
            picture = cv2.cvtColor(cv2.merge(planes), cv2.COLOR_HSV2BGR)
    return picture


def _project(boxes, left, top, right, bottom):
    starts, sides = (left, top) * 2, (right - left, bottom - top) * 2
    return [
        [
            min(1, max(0, (v - start) / side))
            for v, start, side in zip(box, starts, sides, strict=True)
        ]
        for box in boxes
        if left <= (box[0] + box[2]) / 2 <= right and top <= (box[1] + box[3]) / 2 <= bottom
    ]


def _overlap(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    common = max(width, 0) * max(height, 0)
    return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)


def _window(boxes):
    found = [(0, 0, 1, 1)]
    for least in (0.1, 0.3, 0.5, 0.7, 0.9, 0):
        for _ in range(50):
            scale = random.uniform(0.3, 1)
            root = math.sqrt(min(max(random.uniform(0.5, 2), scale**2), 1 / scale**2))
            width, height = min(1, scale * root), min(1, scale / root)
            left, top = random.uniform(0, 1 - width), random.uniform(0, 1 - height)
            window = (left, top, left + width, top + height)
            if any(_overlap(window, box) >= least for box in boxes):
                found.append(window)
                break
    return random.choice(found)


def _by_hand(content, boxes):
    """The fork's steps, with the JPEG that follows each of the first three."""
    picture = _jpeg(_distort(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)))
    height, width = picture.shape[:2]
    if random.random() < 0.5:
        ratio = random.uniform(1, 4)
        rows, columns = int(height * ratio) - height, int(width * ratio) - width
        top, left = int(random.uniform(0, rows)), int(random.uniform(0, columns))
        borders = (top, rows - top, left, columns - left, cv2.BORDER_CONSTANT)
        picture = _jpeg(cv2.copyMakeBorder(picture, *borders, value=MEAN.tolist()))
        right, bottom = 1 + (columns - left) / width, 1 + (rows - top) / height
        boxes = _project(boxes, -left / width, -top / height, right, bottom)
        height, width = picture.shape[:2]
    left, top, right, bottom = window = _window(boxes)
    picture = picture[
        int(top * height) : int(bottom * height), int(left * width) : int(right * width)
    ]
    boxes = _project(boxes, *window)
    picture = cv2.resize(_jpeg(picture), (300, 300), interpolation=random.choice(INTERPOLATIONS))
    if random.random() < 0.5:
        picture, boxes = cv2.flip(picture, 1), [[1 - c, b, 1 - a, d] for a, b, c, d in boxes]
    image = np.ascontiguousarray(picture.transpose(2, 0, 1), np.float32)
    image -= MEAN[:, None, None]
    return image, boxes


def augmented_images_a_second(batches=40):
    """Each one's rate, by name, in processor time. The images have VOC's usual size."""
    content, threads = photograph(*SIZE, np.random.default_rng(0)), cv2.getNumThreads()
    boxes = [Box(1, np.array(box, np.float32)) for box in BOXES]
    spec = read_definition(PROTOTXT).message.layer[0]
    spec.data_param.threads, spec.data_param.batch_size = 1, BATCH

    def by_hand():
        return np.stack([_by_hand(content, BOXES)[0] for _ in range(BATCH)])

    with tempfile.TemporaryDirectory() as folder:
        spec.data_param.source = f"{folder}/db"
        with new_database(spec.data_param.source, "lmdb") as put:
            for index in range(100):
                put(b"%08d" % index, annotated_datum(encoded_datum(content, -1), (3, *SIZE), boxes))
        series = AnnotatedData(spec, Reader(torch.device("cpu"), torch.float32)).batches()
        runners = {"torchcaffe": lambda: next(series), "OpenCV script": by_hand}
        seconds = dict.fromkeys(runners, 0.0)
        cv2.setNumThreads(1)
        try:
            for _ in range(batches):
                for name, run in runners.items():
                    start = time.process_time()
                    run()
                    seconds[name] += time.process_time() - start
        finally:
            cv2.setNumThreads(threads)
    return {name: batches * BATCH / spent for name, spent in seconds.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| SSD300's augmentation, on one thread | Images a second |\n|---|---|")
    for name, rate in augmented_images_a_second().items():
        print(f"| {name} | {rate:.0f} |")
