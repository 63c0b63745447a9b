import gc
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import torchcaffe
from torchcaffe.cli import main
from torchcaffe.devices import exact
from torchcaffe.kernels import onednn

if find_spec("torchcaffe.converters") is None:  # a checkout that is not installed, as in gpu-check
    torchcaffe.__path__.append(str(Path(__file__).parents[1]))

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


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
    return request.param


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
