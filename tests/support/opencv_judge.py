"""Has real OpenCV 4 make the calls of opencv_scripts.py, in one process for many."""

import pickle
from pathlib import Path

from .opencv_scripts import forward
from .reference import run_opencv4_python


def ask_opencv4(folder, calls):
    """Each call is a function of opencv_scripts.py, and its arguments after `dnn`."""
    file = Path(folder) / "calls.pickle"
    file.write_bytes(pickle.dumps([(function.__name__, *rest) for function, *rest in calls]))
    run_opencv4_python(Path(__file__).with_name("opencv_scripts.py"), file)
    return pickle.loads(file.read_bytes())


def run_in_opencv4(folder, jobs):
    """Each job is a prototxt, its weights or None, its inputs by name, and the layers to return."""
    calls = [
        (forward, (prototxt, weights or ""), {n: x.astype("f") for n, x in given.items()}, layers)
        for prototxt, weights, given, layers in jobs
    ]
    return ask_opencv4(folder, calls)
