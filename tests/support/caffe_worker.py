"""Runs under real Caffe's Python 3.6: records nets in the format of tests/cases.

Usage: python -I caffe_worker.py JOBS.json. Each job runs in a child process, because Caffe aborts
on any error; its log goes to `<out>.log`.
"""

import json
import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np

os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112
sys.modules["caffe.io"] = ModuleType("caffe.io")  # unused, and two thirds of the start-up time

import caffe  # noqa: E402

MOST_DRAWS = 1_000_003  # a larger blob repeats them. It is prime, so that no two rows are alike


def draw_weights(net, rng, input_range):
    """Random parameters that keep activations near 1 through a deep net, as trained ones do."""
    for layer in net.layers:
        for index, blob in enumerate(layer.blobs):
            shape = blob.data.shape
            if len(shape) > 1 and layer.type not in ("Scale", "Bias"):
                size = blob.data.size
                drawn = rng.randn(min(size, MOST_DRAWS)) * np.sqrt(1.5 * shape[0] / size)
                values = np.resize(drawn.astype(np.float32), shape)
            elif (layer.type, index) in (("BatchNorm", 1), ("BatchNorm", 2), ("Scale", 0)):
                values = rng.uniform(0.5, 1.0, shape)
            else:
                values = rng.uniform(-0.3, 0.3, shape)
            blob.data[...] = values
    for blobs in list(net.params.values())[:1]:
        blobs[0].data[...] /= input_range


def params(net):
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            yield f"{name}/{index}", blob


def copy_of(blob, field):
    return getattr(blob, field).copy() if blob.count else np.zeros(tuple(blob.shape), np.float32)


def record(job):
    rng = np.random.RandomState(job.get("seed", 0))
    phase, backward = job.get("phase", caffe.TEST), job.get("backward", False)
    net = caffe.Net(job["prototxt"], phase)
    if job.get("weights"):
        net.copy_from(job["weights"])
    else:
        draw_weights(net, rng, job.get("input_range", 1))
    if job.get("save"):
        (net.save_hdf5 if job["save"].endswith(".h5") else net.save)(job["save"])

    arrays = {"phase": np.array(phase), "backward": np.array(int(backward))}
    if job.get("params", True):
        arrays.update({"param/" + key: copy_of(blob, "data") for key, blob in params(net)})
    if not job.get("forward", True):
        np.savez(job["out"], **arrays)
        return
    given = dict(np.load(job["inputs"])) if job.get("inputs") else {}
    for name in net.inputs:
        blob = net.blobs[name]
        values = given[name] if name in given else rng.uniform(-1, 1, tuple(blob.shape))
        blob.reshape(*np.shape(values))
        blob.data[...] = values
        arrays["in/" + name] = copy_of(blob, "data")
    net._forward(0, len(net.layers) - 1)
    arrays.update({"data/" + name: copy_of(blob, "data") for name, blob in net.blobs.items()})
    if backward:
        for name in net.outputs:
            blob = net.blobs[name]
            if blob.count and not net.blob_loss_weights[name]:
                blob.diff[...] = rng.uniform(-1, 1, tuple(blob.shape))
                arrays["top_diff/" + name] = copy_of(blob, "diff")
        net._backward(len(net.layers) - 1, 0)
        arrays.update({"diff/" + name: copy_of(blob, "diff") for name, blob in net.blobs.items()})
        for key, blob in params(net):
            arrays["param_diff/" + key] = copy_of(blob, "diff")
            arrays["param_after/" + key] = copy_of(blob, "data")
    np.savez(job["out"], **arrays)


def main():
    for job in json.loads(Path(sys.argv[1]).read_text()):
        if os.fork() == 0:
            with Path(job["out"] + ".log").open("w") as log:
                os.dup2(log.fileno(), 2)
            record(job)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
