"""Solvers and Python layers, under real Caffe and under ours."""

import pickle

import numpy as np
import pytest
import torch

import caffe
from torchcaffe import CaffeWarning
from torchcaffe.core.memory import Memory

from ..support import pycaffe_training
from ..support.nets import fc, inputs, write
from ..support.reference import needs_caffe, run_caffe_python
from .test_against_caffe import assert_same


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    run_caffe_python(pycaffe_training.__file__, folder)
    return pickle.loads((folder / "seen.pickle").read_bytes())


@pytest.fixture
def mirrored(device, monkeypatch):
    """GPU mode. On the CPU, NumPy is given the same kind of mirror as on a GPU."""
    if device == "cuda":
        caffe.set_mode_gpu()
    else:
        monkeypatch.setattr(Memory, "on_host", Memory.mirror)
    yield
    caffe.set_mode_cpu()


@needs_caffe
@pytest.mark.parametrize("topic", pycaffe_training.TOPICS)
@pytest.mark.slow
def test_topic(topic, theirs, tmp_path):
    assert_same(dict(pycaffe_training.TOPICS[topic](tmp_path)), theirs[topic], topic)


@needs_caffe
@pytest.mark.slow
def test_every_type_of_caffes_is_listed(theirs):
    assert set(theirs["types"]) <= set(caffe.layer_type_list())


# On a GPU, as in Caffe, a view that is kept goes stale.
@pytest.mark.parametrize("topic", sorted(pycaffe_training.TOPICS.keys() - {"views_from_setup"}))
def test_mirrors_change_nothing(topic, device, tmp_path, request):
    direct = dict(pycaffe_training.TOPICS[topic](tmp_path))
    request.getfixturevalue("mirrored")
    assert_same(dict(pycaffe_training.TOPICS[topic](tmp_path)), direct, topic)


def test_a_mirror_is_synchronised_when_asked_for(mirrored, tmp_path):
    net = caffe.Net(write(tmp_path, inputs(x=(1, 1)), fc(outputs=1)), caffe.TEST)
    for blob, value in zip([net.blobs["x"], *net.params["y"]], (2, 3, 4), strict=True):
        blob.data[...] = value
    held = net.forward()["y"]
    net.blobs["x"].data[...] += 1
    net._forward(0, 1)
    assert held.item() == 10
    assert np.shares_memory(net.blobs["y"].data, held)
    assert held.item() == 13


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpu_mode_without_a_gpu_runs_on_the_cpu_and_says_so(tmp_path):
    caffe.set_device(1)
    with pytest.warns(CaffeWarning, match="running on the CPU"):
        caffe.set_mode_gpu()
    assert caffe.Net(write(tmp_path, inputs(x=(1, 1)), fc()), caffe.TEST).forward()["y"].size == 2
    caffe.set_device(0)
