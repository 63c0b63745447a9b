"""Images a second from an LMDB of JPEGs: a Data layer against a DataLoader with as many workers.

python -m benchmarks.feed [DEVICE [WORKERS]]
"""

import statistics
import sys
import tempfile
import time
from itertools import repeat
from pathlib import Path

import cv2
import lmdb
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from torchcaffe import Net
from torchcaffe.data.background import default_workers
from torchcaffe.data.databases import new_database
from torchcaffe.data.datum import encoded_datum
from torchcaffe.formats import parse_definition, schema

SIDE, CROP, BATCH, RECORDS = 256, 224, 64, 256
MEAN = np.array([104, 117, 123], np.float32)
WARM_UP_BATCHES = 2
LAYER = """layer {{
  name: "data" type: "Data" top: "data" top: "label"
  data_param {{ source: "{source}" backend: LMDB batch_size: {batch} threads: {workers} }}
  transform_param {{ crop_size: {crop} mirror: true mean_value: [104, 117, 123] }}
}}"""


def photograph(height, width, rng):
    """A JPEG with detail at several scales, of about a photograph's size."""
    layers = (rng.normal(0, 25, (height // step, width // step, 3)) for step in (32, 8, 3))
    picture = 120 + sum(cv2.resize(layer, (width, height)) for layer in layers)
    return cv2.imencode(".jpg", picture.clip(0, 255).astype(np.uint8))[1].tobytes()


class _ByHand(Dataset):
    """What a PyTorch user would write for the same database and steps."""

    def __init__(self, path, length):
        self._path, self._length, self._transaction = str(path), length, None

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        if self._transaction is None:
            cv2.setNumThreads(0)
            self._transaction = lmdb.open(self._path, readonly=True, lock=False).begin()
            self._datum = schema.bvlc().Datum
        datum = self._datum.FromString(self._transaction.get(b"%08d" % (index % RECORDS)))
        picture = cv2.imdecode(np.frombuffer(datum.data, np.uint8), cv2.IMREAD_COLOR)
        top, left, coin = torch.randint(SIDE - CROP + 1, (3,)).tolist()
        picture = picture[top : top + CROP, left : left + CROP]
        picture = cv2.flip(picture, 1) if coin % 2 else picture
        image = np.ascontiguousarray(picture.transpose(2, 0, 1), np.float32)
        image -= MEAN[:, None, None]
        return torch.from_numpy(image), datum.label


def _ours(path, device, workers):
    text = LAYER.format(source=path.as_posix(), batch=BATCH, workers=workers, crop=CROP)
    net = Net(parse_definition(text), phase="train", device=device)
    return (net.forward() for _ in repeat(None))


def _theirs(path, device, workers, batches):
    dataset = _ByHand(path, batches * BATCH)
    loader = DataLoader(dataset, BATCH, num_workers=workers, pin_memory=device.type == "cuda")
    return ([top.to(device, non_blocking=True) for top in batch] for batch in loader)


def _rate(series, device, batches):
    def take(count):
        for _ in range(count):
            next(series)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = take(WARM_UP_BATCHES)
    return batches * BATCH / (take(batches) - start)


def images_a_second(device="cpu", workers=None, rounds=3):
    """The median of each, by name. Batches end as float32 on the device."""
    device, workers, rng = (
        torch.device(device),
        workers or default_workers(),
        np.random.default_rng(0),
    )
    batches = 20 * workers  # so that what is ready at the start counts for little
    rates = {"torchcaffe": [], "DataLoader": []}
    with tempfile.TemporaryDirectory() as folder:
        path, pictures = Path(folder) / "db", [photograph(SIDE, SIDE, rng) for _ in range(16)]
        with new_database(path, "lmdb") as put:
            for index in range(RECORDS):
                put(b"%08d" % index, encoded_datum(pictures[index % len(pictures)], index))
        for _ in range(rounds):
            loader = _theirs(path, device, workers, WARM_UP_BATCHES + batches)
            rates["DataLoader"].append(_rate(loader, device, batches))
            loader.close()
            rates["torchcaffe"].append(_rate(_ours(path, device, workers), device, batches))
            time.sleep(1)  # for its workers to finish the batches that they have begun
    return {name: statistics.median(values) for name, values in rates.items()}


if __name__ == "__main__":
    for name, rate in images_a_second(*sys.argv[1:2], *map(int, sys.argv[2:])).items():
        print(f"{name}: {rate:.0f} images a second")
