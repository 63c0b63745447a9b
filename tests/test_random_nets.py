"""Random nets against real Caffe. TORCHCAFFE_RANDOM_NETS sets how many."""

import os

import numpy as np
import pytest

from torchcaffe.kernels import onednn

from .support.random_nets import RandomNet
from .support.recording import IGNORE_FALSE_GRADIENTS, Recording
from .support.reference import FULL, needs_caffe, record_all, require_recorded

pytestmark = [needs_caffe, pytest.mark.filterwarnings(IGNORE_FALSE_GRADIENTS)]

SEEDS = range(int(os.environ.get("TORCHCAFFE_RANDOM_NETS", 300 if FULL else 120)))


def assert_agrees(got, want, label):
    """To 1e-4 of the blob's largest value, plus the cases' 1e-5 for blobs that cancel to 0."""
    assert tuple(got.shape) == want.shape, label
    tolerance = 1e-4 * np.abs(want).max() + 1e-5
    np.testing.assert_allclose(got.numpy(force=True), want, rtol=0, atol=tolerance, err_msg=label)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("random"), []
    for seed in SEEDS:
        net = RandomNet(seed)
        prototxt, inputs = folder / f"{seed}.prototxt", folder / f"{seed}.npz"
        prototxt.write_text(net.text)
        np.savez(inputs, **net.inputs)
        jobs.append(
            {
                "prototxt": prototxt,
                "inputs": inputs,
                "phase": net.phase,
                "backward": True,
                "seed": seed,
            }
        )
    return [
        (job["prototxt"], path) for job, path in zip(jobs, record_all(folder, jobs), strict=True)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_caffe(recorded, seed, monkeypatch):
    if seed % 3:  # these nets are too small to reach oneDNN's operators otherwise
        monkeypatch.setattr(onednn, "LEAST_WORK", 4)
    prototxt, path = recorded[seed]
    recording = Recording(prototxt, require_recorded(path), assert_agrees)
    recording.replay_net(pinned=seed % 2 == 1)
    recording.replay_module_blobs()
    recording.replay_optimized()
    recording.replay_stock()
    if "force_backward" in prototxt.read_text():  # then Caffe's rules are autograd's
        recording.replay_module()
