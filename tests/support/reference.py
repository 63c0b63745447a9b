"""Real Caffe and the public models, neither of which is in the repository."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from torchcaffe import formats

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("TORCHCAFFE_SHARED", ROOT.parent / "shared"))
MODELS = SHARED / "models"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CAFFE = Path(os.environ.get("TORCHCAFFE_REFERENCE", _CACHE / "reference-caffe/openblas"))
OPENCV4 = Path(os.environ.get("TORCHCAFFE_OPENCV4", _CACHE / "reference-opencv4"))

# Where this is set, as in CI, a missing reference fails the tests that need it.
_REQUIRED = bool(os.environ.get("TORCHCAFFE_REQUIRE_REFERENCE"))

needs_caffe = pytest.mark.skipif(
    not (_REQUIRED or (CAFFE / "bin/python").exists()),
    reason="needs real Caffe; see docs/contributing.md",
)
needs_opencv4 = pytest.mark.skipif(
    not (_REQUIRED or (OPENCV4 / "cv2").exists()), reason="needs scripts/install-opencv4"
)
needs_shared = pytest.mark.skipif(
    not (_REQUIRED or MODELS.exists()), reason="needs the public models; see docs/contributing.md"
)


def run_caffe_python(*arguments):
    """Run real Caffe's Python, and return the finished process."""
    command = [CAFFE / "bin/python", "-I", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def run_opencv4_python(*arguments):
    """Run this Python with OpenCV 4 as its cv2, and return the finished process."""
    command, variables = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": str(OPENCV4)}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=variables)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def record_all(folder, jobs, worker="caffe_worker.py"):
    """Run a worker's jobs, and return the path of each recording."""
    paths = [Path(folder) / f"recording{index}.npz" for index in range(len(jobs))]
    listing = Path(folder) / "jobs.json"
    jobs = [{**job, "out": path} for job, path in zip(jobs, paths, strict=True)]
    listing.write_text(json.dumps(jobs, default=str))
    for path in paths:
        path.unlink(missing_ok=True)
    run_caffe_python(Path(__file__).with_name(worker), listing)
    return paths


def run_caffe_tool(name, *arguments):
    """Run one of real Caffe's programs, and return its log."""
    command = [CAFFE / "bin" / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


def require_recorded(path):
    assert path.exists(), "real Caffe failed: " + Path(f"{path}.log").read_text()[:2000]
    return path


def record(folder, **job):
    return require_recorded(record_all(folder, [job])[0])


def model_rows():
    """The nets of the models' index, or one empty row where that is missing."""
    if not MODELS.exists():
        return [
            {"name": "missing", "kind": "trained", "reference": "caffe", "input": "", "notes": ""}
        ]
    with (MODELS / "index.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [row for row in rows if row["kind"] in ("trained", "definition")]


def listed_shapes(row):
    found = re.findall(r"(\w+):(\d+(?:x\d+)*)", row["input"].split(";")[0])
    return {name: tuple(map(int, sizes.split("x"))) for name, sizes in found}


def model_files(row):
    return MODELS / row["prototxt"], None if row["weights"] == "-" else MODELS / row["weights"]


# Unless this is set, batches are cut to 2 and the largest pictures shrink, to keep the suite quick.
FULL = bool(os.environ.get("TORCHCAFFE_FULL"))


full_only = pytest.mark.skipif(not FULL, reason="slow; set TORCHCAFFE_FULL=1")


def skip_unless_full(name, *slow):
    if name in slow and not FULL:
        pytest.skip("slow; set TORCHCAFFE_FULL=1")


def sampled(items, every):
    return list(items)[:: 1 if FULL else every]


def draw_inputs(row):
    rng, shapes = np.random.default_rng(0), listed_shapes(row)
    if len(shapes) == 1 and not FULL:
        ((name, sizes),) = shapes.items()
        picture = (70, 75) if row["name"] in ("fcn8s/deploy", "hed/deploy", "vdsr") else sizes[2:]
        shapes = {name: (min(sizes[0], 2), sizes[1], *picture)}
    low, high = (-128, 128) if "128..128" in row["input"] else (0, 1)
    inputs = {name: rng.uniform(low, high, sizes) for name, sizes in shapes.items()}
    if "clip_markers" in inputs:
        inputs["clip_markers"] = rng.integers(0, 2, shapes["clip_markers"])
    return {name: values.astype(np.float32) for name, values in inputs.items()}


def has_declared_inputs(row):
    return "layers" not in row["input"].split(";")[0]


def record_model(row, inputs, folder):
    """Real Caffe's blobs for a public net, and its weights: random ones, if it has none."""
    prototxt, weights = model_files(row)
    np.savez(folder / "inputs.npz", **inputs)
    drawn = None if weights else folder / "drawn.caffemodel"
    job = {"weights": weights, "save": drawn, "inputs": folder / "inputs.npz", "params": False}
    job["input_range"] = max(1, *(float(np.abs(values).max()) for values in inputs.values()))
    return np.load(record(folder, prototxt=prototxt, **job)), weights or drawn


def with_input_layers(prototxt, shapes, folder):
    """A copy of a definition in which data layers are Input layers."""
    definition = formats.read_definition(prototxt).message
    for layer in definition.layer:
        if layer.type.endswith("Data"):
            layer.type = "Input"
            for top in layer.top:
                layer.input_param.shape.add(dim=shapes[top])
    formats.write_definition(folder / "inputs.prototxt", definition)
    return folder / "inputs.prototxt"
