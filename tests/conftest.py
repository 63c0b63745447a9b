import gc
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe.cli import main
from torchcaffe.core.precision import exact
from torchcaffe.kernels import onednn, pooling

from .support.reference import needs_caffe, needs_opencv4, needs_shared

if find_spec("torchcaffe.converters") is None:  # a copy of the checkout that has lost its link
    torchcaffe.__path__.append(str(Path(__file__).parents[1]))

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Whatever needs a judge's process or a public model is slow."""
    outside = [needs.mark for needs in (needs_caffe, needs_opencv4, needs_shared)]
    for item in items:
        if any(mark in outside for mark in item.iter_markers("skipif")):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Tracing makes many objects. Each collection would otherwise walk all of torch's as well.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[_NO_GPU, pytest.mark.cuda])])
def device(request):
    if request.param == "cpu":
        yield "cpu"
        return
    # The module's backward follows the user's TF32 setting, which is on by default.
    with exact(torch.device("cuda")):
        yield "cuda"


@pytest.fixture(params=["plain", "onednn"])
def kernels(request, monkeypatch):
    """Without oneDNN's private operators, and with them for even the least work."""
    if request.param == "plain":
        monkeypatch.setattr(onednn, "DTYPES", ())
    else:
        monkeypatch.setattr(onednn, "LEAST_WORK", 4)
        monkeypatch.setattr(pooling, "FEW_VALUES", 0)
        monkeypatch.setattr(pooling, "MANY_VALUES", 0)
    return request.param


@pytest.fixture
def compiler(monkeypatch):
    """`optimize(compile=True)` compiles even the least work."""
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.setattr("torchcaffe.runtime.passes.compiled.LEAST_VALUES", 0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def scratch(tmp_path):
    """These recordings are too large to leave behind."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(command, expect=0):
        assert main(command.split()) == expect
        captured = capsys.readouterr()
        return captured.out + captured.err

    return call


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    """Seven PNG files of 9 x 11 and `list.txt` in the working directory. Gives their BGR pixels."""
    cv2 = pytest.importorskip("cv2")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my pictures").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(7, 9, 11, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        cv2.imwrite(f"my pictures/{index}.png", image)
    (tmp_path / "list.txt").write_text("".join(f"my pictures/{i}.png {i}\n" for i in range(7)))
    return pixels.transpose(0, 3, 1, 2)
