"""The built package, run outside the checkout."""

import os
import shutil
import site
import subprocess
import sys

import numpy as np
import pytest

from .support.recording import relative_error
from .support.reference import MODELS, ROOT, needs_caffe, needs_shared, record

pytestmark = pytest.mark.slow
cv2 = pytest.importorskip("cv2")
pytest.importorskip("build")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs Python with the wheel's files, and without the editable install."""
    folder = tmp_path_factory.mktemp("install")
    ignored = shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    # Builds the sdist, then the wheel from that.
    build = [sys.executable, "-m", "build", "--no-isolation", "-o", folder, folder / "source"]
    subprocess.run(build, check=True, capture_output=True)
    shutil.unpack_archive(next(folder.glob("*.whl")), folder / "site", "zip")
    paths = os.pathsep.join([str(folder / "site"), *site.getsitepackages()])

    def run(*arguments):
        command = [sys.executable, "-S", *arguments]
        environment = {**os.environ, "PYTHONPATH": paths}
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    return run


def test_the_wheel_claims_only_its_own_names(installed):
    script = """import caffe, os, torchcaffe.converters.commands.convert
print(*sorted(os.listdir(os.path.dirname(torchcaffe.__path__[0]))))"""
    names = installed("-c", script).split()
    assert [name for name in names if not name.endswith("dist-info")] == ["caffe", "torchcaffe"]


@needs_caffe
@needs_shared
@pytest.mark.parametrize(
    ("prototxt", "weights", "options", "prepare"),
    [
        (
            "mtcnn/det3.prototxt",
            "mtcnn/det3.caffemodel",
            "--mean 127.5 --scale 1/128 --channel-order rgb --transpose --no-antialias",
            lambda path: (cv2.resize(cv2.imread(path), (48, 48))[..., ::-1].T - 127.5) / 128,
        ),
        (
            "lenet-v1/lenet.prototxt",
            "lenet-v1/lenet_iter_10000",
            "--scale 1/256 --no-antialias",
            lambda path: cv2.resize(cv2.imread(path, cv2.IMREAD_GRAYSCALE), (28, 28))[None] / 256,
        ),
    ],
    ids=["onet", "lenet"],
)
def test_predict_gives_caffes_results(installed, tmp_path, prototxt, weights, options, prepare):
    prototxt, weights = MODELS / "trained" / prototxt, MODELS / "trained" / weights
    image = str(tmp_path / "face.png")
    cv2.imwrite(image, cv2.imread(str(MODELS / "images/astronaut.png"))[60:171, 170:279])
    saving = ["--save", tmp_path / "out.npz"]
    installed("-m", "torchcaffe", "predict", prototxt, weights, image, *options.split(), *saving)
    np.savez(tmp_path / "in.npz", data=prepare(image)[None])
    want = np.load(record(tmp_path, prototxt=prototxt, weights=weights, inputs=tmp_path / "in.npz"))
    got = dict(np.load(tmp_path / "out.npz"))
    assert got
    for name, values in got.items():
        assert relative_error(values, want[f"data/{name}"]) <= 1e-4, name
