"""Runs under real Caffe's Python 3.6: steps solvers and reads batches.

Usage: python -I caffe_solver_worker.py JOBS.json, as for caffe_worker.py.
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


def train(job):
    """Each parameter after each step, and the last update."""
    solver = caffe.get_solver(job["solver"])
    if job.get("weights"):
        solver.net.copy_from(job["weights"])
    if job.get("restore"):
        solver.restore(job["restore"])
    arrays = {}
    for _ in range(job["steps"]):
        solver.step(1)
        for name, blobs in solver.net.params.items():
            for index, blob in enumerate(blobs):
                arrays[f"{solver.iter}/{name}/{index}"] = blob.data.copy()
                arrays[f"update/{name}/{index}"] = blob.diff.copy()
    if job.get("snapshot"):
        solver.snapshot()
    return arrays


def read(job):
    net = caffe.Net(job["prototxt"], job.get("phase", caffe.TEST))
    arrays = {"setup/" + name: np.array(list(blob.shape)) for name, blob in net.blobs.items()}
    for batch in range(job["batches"]):
        net.forward()
        arrays.update({f"{batch}/{name}": blob.data.copy() for name, blob in net.blobs.items()})
    return arrays


for job in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")):
    if os.fork() == 0:
        with Path(job["out"] + ".log").open("w") as log:
            os.dup2(log.fileno(), 2)
        np.savez(job["out"], **(train if "solver" in job else read)(job))
        os._exit(0)
    os.wait()
