"""Real Caffe and the public models, neither of which is in the repository."""

import csv
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("TORCHCAFFE_SHARED", ROOT.parent / "shared"))
MODELS = SHARED / "models"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CAFFE = Path(os.environ.get("TORCHCAFFE_REFERENCE", _CACHE / "reference-caffe/openblas"))

# Where this is set, as in CI, a missing reference fails the tests that need it.
_REQUIRED = bool(os.environ.get("TORCHCAFFE_REQUIRE_REFERENCE"))

needs_caffe = pytest.mark.skipif(
    not (_REQUIRED or (CAFFE / "bin/python").exists()),
    reason="needs real Caffe; see docs/contributing.md",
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


def record_all(folder, jobs):
    """Run caffe_worker.py's jobs, and return the path of each recording."""
    paths = [Path(folder) / f"recording{index}.npz" for index in range(len(jobs))]
    listing = Path(folder) / "jobs.json"
    jobs = [{**job, "out": path} for job, path in zip(jobs, paths, strict=True)]
    listing.write_text(json.dumps(jobs, default=str))
    for path in paths:
        path.unlink(missing_ok=True)
    run_caffe_python(Path(__file__).with_name("caffe_worker.py"), listing)
    return paths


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
