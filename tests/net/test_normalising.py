"""BatchNorm and Scale as one call, against real Caffe. TORCHCAFFE_NORM_NETS sets how many nets."""

import os

import numpy as np
import pytest

from ..support.norm_nets import NormNet
from ..support.recording import IGNORE_FALSE_GRADIENTS, Recording
from ..support.reference import needs_caffe, record_all, require_recorded

pytestmark = [needs_caffe, pytest.mark.filterwarnings(IGNORE_FALSE_GRADIENTS)]

SEEDS = range(int(os.environ.get("TORCHCAFFE_NORM_NETS", "40")))


def assert_agrees(got, want, label):
    """To 1e-4 of the blob's largest value. A bias before a BatchNorm has a diff that cancels."""
    tolerance = 1e-4 * max(np.abs(want).max(), 1)
    np.testing.assert_allclose(got.numpy(force=True), want, rtol=0, atol=tolerance, err_msg=label)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("norm"), []
    for seed in SEEDS:
        net, prototxt = NormNet(seed), folder / f"{seed}.prototxt"
        prototxt.write_text(net.text)
        jobs.append({"prototxt": prototxt, "phase": net.phase, "backward": True, "seed": seed})
    paths = record_all(folder, jobs)
    return [(job["prototxt"], path) for job, path in zip(jobs, paths, strict=True)]


def run_in_pieces(recording, forward_apart, backward_apart):
    net = recording.net()
    for name, values in recording.arrays["in"].items():
        net.blobs[name].data = values
    positions = range(len(net.layers))
    for first, last in [(i, i) for i in positions] if forward_apart else [(0, positions[-1])]:
        net.forward_from_to(first, last)
    for name, values in recording.arrays["top_diff"].items():
        net.blobs[name].diff = values
    for last, first in (
        [(i, i) for i in positions[::-1]] if backward_apart else [(positions[-1], 0)]
    ):
        net.backward_from_to(last, first)
    return net


def with_a_hook_on_each_scale(model):
    for child in model.children():
        if child.site.type == "Scale":
            child.register_forward_hook(lambda *unused: None)
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_every_blob_has_caffes_data_and_diff(recorded, seed):
    prototxt, path = recorded[seed]
    recording = Recording(prototxt, require_recorded(path), assert_agrees)
    recording.replay_net()
    recording.replay_net(pinned=True)
    for apart in ((True, False), (False, True), (False, False)):
        net = run_in_pieces(recording, *apart)
        for key, want in recording.arrays["param_diff"].items():
            name, index = key.split("/")
            assert_agrees(net.params[name][int(index)].diff, want, f"diff of {key}, {apart}")
        for blob in net.learnable_params:  # as an update would
            blob.data.mul_(2)
        for field in ("data", "diff"):
            for name, want in recording.arrays[field].items():
                assert_agrees(getattr(net.blobs[name], field), want, f"{field} of {name}, {apart}")
    if NormNet(seed).is_forced:  # then Caffe's rules are autograd's
        recording.replay_module()
        recording.replay_module(wrap=with_a_hook_on_each_scale)
