"""The calls from before 2015. Caffe 1.0 lacks them, so the values are worked out here."""

import numpy as np
import pytest

import caffe
import torchcaffe
from caffe import _mode

from ..support.nets import FORCE, fc, inputs, layer, write
from ..support.pycaffe_training import KEEPERS
from ..support.recording import assert_close

ONES = np.ones((1, 100), np.float32)


@pytest.fixture(autouse=True)
def no_phase(monkeypatch):
    monkeypatch.setattr(_mode._mode, "phase", None)


@pytest.fixture
def dropping(tmp_path):
    return write(tmp_path, FORCE, inputs(x=ONES.shape), layer("Dropout"))


def values(net):
    return set(net.forward(x=ONES)["y"].flat) | set(net.backward(y=ONES)["x"].flat)


def test_a_net_without_a_phase_follows_the_process(dropping):
    net, other, modern = caffe.Net(dropping), caffe.Net(dropping), caffe.Net(dropping, caffe.TRAIN)
    net.set_phase_test()
    net.set_mode_cpu()
    assert (values(net), values(other), values(modern)) == ({1}, {1}, {0, 2})
    later = caffe.Net(dropping)
    caffe.set_phase_train()
    assert values(net) == values(later) == {0, 2}
    modern.set_phase_test()
    assert values(modern) == {1}


def test_the_phase_must_be_set_where_it_matters(dropping, tmp_path):
    with pytest.raises(torchcaffe.UsageError, match="'y' .Dropout.*set_phase_test"):
        caffe.Net(dropping).forward()
    plain = write(tmp_path, inputs(x=(1, 2)), fc())
    source = caffe.Net(plain, caffe.TEST)
    source.save(tmp_path / "w")
    assert_close(caffe.Net(plain, tmp_path / "w").forward()["y"][0], source.params["y"][1].data)
    late = caffe.Net(write(tmp_path, KEEPERS))
    late.set_phase_test()
    with pytest.raises(torchcaffe.UsageError, match="'one' was set up for TRAIN"):
        late.forward()


def test_the_phase_at_the_start_chooses_the_layers(tmp_path):
    prototxt = write(tmp_path, inputs(x=(1,)), layer("TanH", settings="include { phase: TEST }"))
    assert caffe.Net(prototxt).outputs == ["x"]
    caffe.set_phase_test()
    assert caffe.Net(prototxt).outputs == ["y"]


@pytest.mark.parametrize("mode", ["elementwise", "channel"])
@pytest.mark.parametrize("kind", [caffe.Net, caffe.Classifier])
def test_a_net_preprocesses(tmp_path, kind, mode):
    prototxt = write(tmp_path, inputs(x=(1, 3, 2, 2)), layer("Power"))
    net = kind(prototxt) if kind is caffe.Net else kind(prototxt, None, gpu=False)
    image, mean = np.random.default_rng(0).random((2, 2, 3)), np.arange(12.0).reshape(3, 2, 2)
    net.set_mean("x", mean, mode)
    net.set_raw_scale("x", 255)
    net.set_channel_swap("x", (2, 0, 1))
    net.set_input_scale("x", 0.5)
    subtracted = mean if mode == "elementwise" else np.reshape([1.5, 5.5, 9.5], (3, 1, 1))
    want = (255 * np.stack([image[..., 2], image[..., 0], image[..., 1]]) - subtracted) / 2
    assert_close(net.preprocess("x", image), want)
    assert_close(net.deprocess("x", want[None]), image)
    assert net.raw_scale == {"x": 255}
    if kind is caffe.Classifier:
        assert_close(net.predict([image], oversample=False)[0], want)
    with pytest.raises(TypeError, match="np.load.*set_raw_scale"):
        net.set_mean("x", "mean.npy")


def test_those_names_stay_free_for_scripts(dropping):
    net = caffe.Net(dropping, caffe.TEST)
    net.mean = net.input_scale = 3
    assert (net.mean, net.input_scale) == (3, 3)
