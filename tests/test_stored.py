"""What users stored with a release keeps loading."""

from pathlib import Path

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import converters

from .support.recording import assert_close

RELEASES = sorted(path for path in Path(__file__).with_name("stored").iterdir() if path.is_dir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, monkeypatch):
    monkeypatch.chdir(request.param)
    return dict(np.load("expected.npz"))


@pytest.mark.parametrize("file", ["net_iter_3.caffemodel", "net_iter_3.caffemodel.h5", "net.pt"])
def test_weights(expected, file):
    if file.endswith(".pt"):
        model = torchcaffe.load("net.prototxt")
        model.load_state_dict(torch.load(file))
    else:
        model = torchcaffe.load("net.prototxt", file, strict=True)
    assert_close(model(expected["data"], expected["label"]), expected["loss"])
    state = converters.to_state_dict("net.prototxt", file)
    torch.testing.assert_close(state, dict(torch.load("net.pt")), rtol=0, atol=0)


@pytest.mark.parametrize("file", ["net_iter_3.solverstate", "net_iter_3.solverstate.h5"])
def test_solver_states(expected, file):
    solver = torchcaffe.Solver("solver.prototxt")
    solver.restore(file)
    for name in solver.net.inputs:
        solver.net.blobs[name].data = expected[name]
    solver.step(1)
    assert solver.iter == 4
    for name, blobs in solver.net.params.items():
        for index, blob in enumerate(blobs):
            assert_close(blob.data, expected[f"{name}/{index}"], name)
