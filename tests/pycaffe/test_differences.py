"""Where Caffe 1.0 cannot judge: what master added, and what we do otherwise on purpose."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import caffe
import torchcaffe
from caffe import layers as L
from caffe.coord_map import coord_map_from_to, crop

from ..support.nets import FORCE, inputs, layer, write
from ..support.recording import assert_close

SEARCH = "selective_search_ijcv_with_python"


def net_of(folder, *parts):
    return caffe.Net(write(folder, *parts), caffe.TEST)


@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_a_mean_of_another_size_is_resized(channels):
    pytest.importorskip("skimage", reason="needs the pycaffe extra")
    transformer = caffe.io.Transformer({"x": (1, 3, 2, 4)})
    transformer.set_mean("x", np.broadcast_to(np.uint8([100, 110]), (*channels, 2, 2)))
    # Columns are sampled at -0.25, 0.25, 0.75 and 1.25, and beyond the edges lies the minimum.
    row = [100, 102.5, 107.5, 107.5]
    assert_close(transformer.mean["x"], np.broadcast_to(row, (*(channels or [1]), 2, 4)))
    transformer.set_mean("x", np.full((*channels, 5, 5), 7.0))
    assert (transformer.mean["x"] == 7).all()


def test_a_grey_read_only_image_makes_the_round_trip():
    transformer = caffe.io.Transformer({"x": (1, 1, 2, 3)})
    transformer.set_transpose("x", (2, 0, 1))
    transformer.set_mean("x", np.array([2.0]))
    image = np.broadcast_to(np.arange(6, dtype=np.float32).reshape(2, 3, 1), (2, 3, 1))
    assert_close(transformer.deprocess("x", transformer.preprocess("x", image)[None]), image)


def test_windows_are_independent_and_may_come_from_selective_search(folder, tmp_path, monkeypatch):
    pytest.importorskip("skimage", reason="needs the pycaffe extra")
    prototxt = write(tmp_path, inputs(x=(1, 3, 4, 4)), layer("AbsVal"))
    detector, path = caffe.Detector(prototxt, None, raw_scale=2), folder / "image-RGB.png"
    monkeypatch.setitem(sys.modules, SEARCH, None)
    with pytest.raises(ImportError, match="detect_windows"):
        detector.detect_selective_search([path])
    windows = np.array([[0.0, 0, 4, 4], [1, 1, 5, 5]])
    monkeypatch.setitem(sys.modules, SEARCH, SimpleNamespace(get_windows=lambda _, cmd: [windows]))
    image = caffe.io.load_image(path).transpose(2, 0, 1)
    found = [item["prediction"] for item in detector.detect_selective_search([path])]
    assert_close(found, [2 * image[:, :4, :4], 2 * image[:, 1:5, 1:5]])
    assert detector.detect_windows([(path, [])]) == []


def test_a_crop_larger_than_the_image_is_refused(tmp_path):
    prototxt = write(tmp_path, inputs(x=(1, 3, 4, 4)), layer("AbsVal"))
    classifier = caffe.Classifier(prototxt, None, image_dims=np.array([3, 3]))
    with pytest.raises(ValueError, match="4x4 does not fit an image of 3x3"):
        classifier.predict([np.ones((3, 3, 3))], oversample=False)


def test_every_result_of_both_passes_is_a_trimmed_array(tmp_path):
    net = net_of(tmp_path, FORCE, inputs(x=(2, 1)), layer("AbsVal"), layer("AbsVal", "x", "z"))
    x = np.array([[-1.0], [2], [-3]])
    with pytest.warns(torchcaffe.CaffeWarning, match="'label'"):
        results, diffs = net.forward_backward_all(x=x, y=x * 0 + 1, z=x * 0 + 2, label=x)
    assert_close([results["y"], results["z"], diffs["x"]], [abs(x), abs(x), 3 * np.sign(x)])
    with pytest.raises(torchcaffe.ShapeError, match="one length"):
        net.forward_backward_all(x=x, y=x[:2], z=x)


def test_padding_that_cannot_be_removed_is_refused(tmp_path):
    flat = layer("Reshape", settings="reshape_param { shape { dim: -1 } }")
    net, x = net_of(tmp_path, inputs(x=(2, 3)), flat), np.arange(12).reshape(4, 3)
    assert_close(net.forward_all(x=x)["y"], np.arange(12))
    with pytest.raises(torchcaffe.ShapeError, match="multiple of 2"):
        net.forward_all(x=x[:3])


def test_a_range_outside_the_net_is_refused(tmp_path):
    net = net_of(tmp_path, inputs(x=(2,)), layer("AbsVal"))
    for run, start, end in [(net._forward, -1, 1), (net._forward, 0, 2), (net._backward, 1, -1)]:
        with pytest.raises(torchcaffe.UsageError, match="of 0 to 1"):
            run(start, end)


def test_an_unknown_setting_is_refused_by_name():
    with pytest.raises(AttributeError, match=r"'Mine1'.*'order'.*in its block"):
        L.Mine(L.Input(), order=[0, 2, 3, 1]).to_proto()
    with pytest.raises(AttributeError, match="did you mean 'num_output'"):
        L.InnerProduct(L.Input(), num_ouput=1).to_proto()


def test_a_netspec_copies_and_may_be_deep():
    spec = caffe.NetSpec()
    spec.data = top = L.Input()
    assert not hasattr(spec, "absent")
    assert copy.deepcopy(spec).to_proto() == spec.to_proto()
    for _ in range(sys.getrecursionlimit()):
        top = L.ReLU(top)
    assert top.to_proto().layer[-1].name == f"ReLU{sys.getrecursionlimit()}"


def test_coordinates_follow_settings_wherever_they_are_written():
    data = L.Input()
    pooled = L.Pooling(data, stride=2, pooling_param={"kernel_size": 3})
    assert coord_map_from_to(pooled, data) == (1, 2, 1)  # window i has its centre at 2i + 1
    assert crop(L.ReLU(data), data).fn.params == {"crop_param": {"axis": 2, "offset": [0]}}
    hidden = L.Convolution(data, convolution_param={"kernel_size": 3, "pad_h": 1, "pad_w": 1})
    with pytest.raises(AssertionError, match="pad_h, pad_w"):
        coord_map_from_to(hidden, data)


def test_results_of_several_shapes_become_an_array_of_objects(tmp_path):
    net, widths = net_of(tmp_path, inputs(x=(1, 1)), layer("AbsVal")), iter([2, 3])

    def widen(index):
        if index == 0:
            value = net.blobs["x"].data[0, 0]
            net.blobs["x"].reshape(1, next(widths))
            net.blobs["x"].data[...] = value

    net.before_forward(widen)
    rows = net.forward_all(x=np.array([[-4], [-5]]))["y"]
    assert rows.dtype == object and [row.tolist() for row in rows] == [[4, 4], [5, 5, 5]]
