"""Runs nets in OpenCV 4, many in one process. As a script, this is that process."""

import pickle
import sys
from pathlib import Path


def run_in_opencv4(folder, jobs):
    """Each job is a prototxt, its weights or None, its inputs by name, and the layers to return."""
    from .reference import run_opencv4_python

    listing = Path(folder) / "jobs.pickle"
    listing.write_bytes(pickle.dumps(jobs))
    run_opencv4_python("-c", Path(__file__).read_text(), listing)
    return pickle.loads(listing.read_bytes())


def _run(prototxt, weights, inputs, layers):
    import cv2

    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(weights or ""))
    for name, values in inputs.items():
        net.setInput(values.astype("float32"), name)
    return net.forward(layers)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps([_run(*job) for job in pickle.loads(file.read_bytes())]))
