"""Corners of pycaffe's interface: surgery on a built net, names as bytes, and the forks."""

import operator
import os

import numpy as np
import pytest

import caffe
import torchcaffe
from caffe.proto import caffe_pb2

from ..support.nets import conv, fc, inputs, layer, write
from ..support.pycaffe_training import KEEPERS, solver_file

CHANGES = [
    lambda items: operator.setitem(items, 0, items[-1]),
    lambda items: operator.setitem(items, slice(None), []),
    lambda items: operator.delitem(items, 0),
    lambda items: operator.iadd(items, items),
    lambda items: items.append(items[0]),
    lambda items: items.extend(items),
]


@pytest.fixture
def solver(tmp_path):
    return caffe.get_solver(
        solver_file(tmp_path, KEEPERS + fc("z", "fc"), "test_iter: 1 test_interval: 9")
    )


def test_a_built_nets_parts_cannot_be_swapped(solver):
    net, own = solver.net, solver.net._net
    lists = [net.params["fc"], net.params["one"], net.layers[-1].blobs, net.layers, net._blobs]
    for items in (*lists, solver.test_nets, own.params["fc"], own.layers, own.learnable_params):
        before = list(items)
        for change in CHANGES:
            with pytest.raises(torchcaffe.UsageError, match=r"blob.data\[...\] ="):
                change(items)
        assert items == before
    with pytest.raises(torchcaffe.UsageError, match="once it is built"):
        net.params["one"].add_blob(1)
    for table in (own.blobs, own.params):
        with pytest.raises(torchcaffe.UsageError, match="once it is built"):
            table["fc"] = table["fc"]
    attributes = [(net, "params"), (net, "blobs"), (net.layers[-1], "blobs"), (solver, "net")]
    for holder, name in (*attributes, (own, "phase"), (net.blobs["z"], "data")):
        with pytest.raises(AttributeError):
            setattr(holder, name, getattr(holder, name))


@pytest.mark.parametrize("shape", [(3, 4), (2, 3), (5, 3)])
def test_a_reshaped_parameter_is_saved_as_it_is(tmp_path, shape):
    tied = 'param { name: "w" }'
    parts = inputs(x=(1, 3)), fc("x", "a", 4, tied), fc("x", "b", 4, tied)
    net, saved = caffe.Net(write(tmp_path, *parts), caffe.TEST), tmp_path / "w"
    net.save(tmp_path / "before")
    values = np.arange(np.prod(shape)).reshape(shape)
    net.params["a"][0].reshape(*shape)
    net.params["a"][0].data[...] = values
    net.save(saved)
    *_, a, b = caffe_pb2.NetParameter.FromString(saved.read_bytes()).layer
    np.testing.assert_array_equal(caffe.io.blobproto_to_array(a.blobs[0]), values)
    np.testing.assert_array_equal(caffe.io.blobproto_to_array(b.blobs[0]), net.params["b"][0].data)
    for call in (net.forward, lambda: net.copy_from(tmp_path / "before")):
        with pytest.raises(torchcaffe.CaffeError, match=r"'a'.*from (shape )?\(4, 3\)"):
            call()


def test_names_may_be_bytes(tmp_path):
    def name(file):
        return os.fsencode(tmp_path / file)

    staged = layer("TanH", "y", "z", 'include { stage: "s" }')
    solver_file(tmp_path, inputs(x=(1, 3, 2, 2)) + fc() + staged)
    solver = caffe.SGDSolver(name("solver"))
    solver.snapshot()
    solver.net.save(name("w"))
    solver.net.save_hdf5(name("h"))
    nets = [kind(name("net"), name("w")) for kind in (caffe.Classifier, caffe.Detector)]
    nets += [caffe.Net(name("net"), name("w"), caffe.TEST)]
    nets += [caffe.Net(name("net"), caffe.TEST, stages=[b"s"]) for _ in range(2)]
    nets[-2].copy_from(name("w"))
    nets[-1].load_hdf5(name("h"))
    others = [caffe.get_solver(name("solver")) for _ in range(2)]
    others[0].restore(name("model_iter_0.solverstate"))
    others[1].solve(name("model_iter_0.solverstate"))
    for net in (*nets, *(other.net for other in others)):
        np.testing.assert_array_equal(net.params["y"][0].data, solver.net.params["y"][0].data)
    assert nets[-1].outputs == ["z"]


@pytest.mark.parametrize(
    "opener",
    [
        lambda folder, **options: caffe.Net(folder / "net", caffe.TEST, **options),
        lambda folder, **options: caffe.Classifier(folder / "net", None, **options),
        lambda folder, **options: caffe.Detector(folder / "net", None, **options),
        lambda folder, **options: caffe.get_solver(folder / "solver", **options).net,
        lambda folder, **options: caffe.AdamSolver(folder / "solver", **options).net,
    ],
)
def test_an_ambiguous_crop_is_bvlcs_unless_chosen(tmp_path, opener):
    def result(net):
        net.params["p"][0].data[...] = 1
        return net.forward(x=np.float32([[[[1, 2], [3, 4]]]]))["y"][0, 0].tolist()

    padded = conv("x", "p", "num_output: 1 kernel_size: 1 pad: 1")
    solver_file(tmp_path, inputs(x=(1, 1, 2, 2)) + padded + layer("Crop", "p x"))
    with pytest.warns(torchcaffe.CaffeWarning, match="hed_crop"):
        assert result(opener(tmp_path)) == [[0, 0], [0, 1]]
    assert result(opener(tmp_path, fork_options=["bvlc_crop"])) == [[0, 0], [0, 1]]
    assert result(opener(tmp_path, fork_options=["hed_crop"])) == [[1, 2], [3, 4]]


def test_what_scripts_take_from_the_compiled_module(solver):
    assert caffe._caffe.__version__ == caffe.__version__ == "1.0.0"
    assert isinstance(solver.param, caffe._caffe.SolverParameter)
    assert isinstance(solver.net.params["fc"], caffe._caffe.BlobVec)
    assert isinstance(solver.net.layers, caffe._caffe.LayerVec)
    solver.net.blobs["z"].note = "mine"
    assert solver.net.blobs["z"].note == "mine"


@pytest.mark.parametrize("label", [True, np.bool_(True), np.uint8(1)])
def test_a_label_may_be_a_truth_value(label):
    assert caffe.io.array_to_datum(np.zeros((1, 1, 1)), label).label == 1


@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_is_resized_to_anothers_shape(channels):
    pytest.importorskip("skimage", reason="needs the pycaffe extra")
    image = np.arange(4.0 * channels).reshape(2, 2, channels)
    resized = caffe.io.resize_image(image, (4, 4, channels), interp_order=0)
    np.testing.assert_array_equal(resized, image.repeat(2, 0).repeat(2, 1))
    with pytest.raises(ValueError, match="cannot be resized"):
        caffe.io.resize_image(image, (4, 4, 2))


def test_a_built_net_can_be_given_this_interface(tmp_path):
    solver_file(tmp_path, inputs(x=(1, 3)) + layer("TanH"))
    own = torchcaffe.Net(tmp_path / "net")
    net = caffe.Net(own)
    net.forward(x=np.float32([[0, 1, 2]]))
    assert net.blobs["y"].torch_blob is own.blobs["y"]
    np.testing.assert_allclose(own.blobs["y"].data, np.tanh([[0, 1, 2]]), rtol=1e-6)
    with pytest.raises(TypeError, match="already built"):
        caffe.Net(own, caffe.TRAIN)
