"""Trains net.caffemodel with real Caffe, on Debian's dataset-fashion-mnist.

Run it in this folder with real Caffe's Python: `python -I train.py [DATA_FOLDER]`.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

import caffe

DATA = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/datasets/fashion-mnist")
BATCH = 64


def read(split):
    def values(name, header):
        return np.frombuffer(gzip.decompress((DATA / name).read_bytes()), np.uint8)[header:]

    images = values(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    return images / np.float32(255), values(f"{split}-labels-idx1-ubyte.gz", 8)


images, labels = read("train")
solver = caffe.SGDSolver("solver.prototxt")
solver.net.blobs["data"].reshape(BATCH, 1, 28, 28)
solver.net.blobs["label"].reshape(BATCH)
rng = np.random.RandomState(1)
while solver.iter < solver.param.max_iter:
    chosen = rng.randint(len(images), size=BATCH)
    solver.net.blobs["data"].data[...] = images[chosen]
    solver.net.blobs["label"].data[...] = labels[chosen]
    solver.step(1)
solver.net.save("net.caffemodel")

images, labels = read("t10k")
net = caffe.Net("net.prototxt", caffe.TEST, weights="net.caffemodel")
predictions = net.forward_all(data=images)["prob"].argmax(1)
print(f"test accuracy: {np.mean(predictions == labels):.4f}")
