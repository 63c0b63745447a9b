"""A Net inside someone else's program: its modes, its processes and its memory."""

import copy
import gc
import pickle
import weakref
from contextlib import contextmanager, nullcontext
from multiprocessing.reduction import ForkingPickler

import h5py
import numpy as np
import pytest
import torch

import caffe
import torchcaffe

from ..support import pycaffe_training
from ..support.nets import FORCE, define, fc, inputs, layer, write
from ..support.recording import CASE_NAMES, Recording


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "meta": lambda: torch.device("meta"),
    "inference": torch.inference_mode,
}
COPIERS = {
    "pickle": lambda net: pickle.loads(pickle.dumps(net)),
    "pool": lambda net: pickle.loads(ForkingPickler.dumps(net)),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_the_hosts_modes_leave_caffes_numbers_alone(mode):
    for name in CASE_NAMES:
        with MODES[mode]():
            Recording.of_case(name).replay_net()


@pytest.mark.parametrize("mode", MODES)
def test_training_goes_on_alike_in_and_out_of_a_mode(mode, tmp_path):
    net = pycaffe_training.SOURCE + pycaffe_training.BODY
    file = pycaffe_training.solver_file(tmp_path, net, 'type: "Adam" clip_gradients: 1')

    def trained(context):
        with context():
            solver = caffe.get_solver(file)
            solver.step(2)
        solver.step(1)
        return pycaffe_training.state(solver.net)

    np.testing.assert_equal(trained(MODES[mode]), trained(nullcontext))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_whole_and_apart(copier, tmp_path):
    tied = 'param { name: "w" } param { name: "b" }'
    prototxt = write(
        tmp_path, FORCE, inputs(x=(1, 2)), fc("x", "h", 2, tied), fc("h", "y", 2, tied)
    )
    net = caffe.Net(prototxt, caffe.TEST)
    weight, x = net.params["h"][0].data, np.float32([[1, 2]])
    weight[...], net.params["h"][1].data[...] = 2 * np.eye(2), 0
    y = net.forward(x=x)["y"]
    twin = COPIERS[copier](net)
    assert twin.blobs["y"].data.tolist() == [[4, 8]]
    assert twin.backward(y=x)["x"].tolist() == [[4, 8]]
    twin.params["y"][0].data[...] = 3 * np.eye(2)
    assert twin.forward(x=x)["y"].tolist() == [[9, 18]]
    assert y.tolist() == [[4, 8]]
    weight[...] = np.eye(2)
    net.forward()
    assert y.tolist() == [[1, 2]]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copied_python_layer_views_the_copy(copier, tmp_path):
    net = caffe.Net(write(tmp_path, pycaffe_training.KEEPERS), caffe.TEST)
    twin = COPIERS[copier](net)
    twin.params["one"][0].data[...] = 6
    assert twin.forward()["z"].tolist() == [[3, 3]]
    net.params["two"][0].data[...] = 4
    assert net.forward()["z"].tolist() == [[2, 2]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_pickled_net_keeps_its_type(dtype):
    net = torchcaffe.Net(define(inputs(x=(2,)), layer("AbsVal")), dtype=dtype)
    net.forward(x=[-1, 2])
    y = pickle.loads(pickle.dumps(net)).forward()["y"]
    assert (y.dtype, y.tolist()) == (dtype, [1, 2])


@pytest.fixture
def solver_file(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = np.ones((4, 2), np.float32)
    (tmp_path / "list").write_text(str(tmp_path / "rows.h5"))
    source = f'hdf5_data_param {{ source: "{tmp_path / "list"}" batch_size: 2 }}'
    keeper = pycaffe_training.python("Keeper", "keeper", 'bottom: "y" top: "z" loss_weight: 1')
    return pycaffe_training.solver_file(
        tmp_path, layer("HDF5Data", "", "x", source) + fc() + keeper
    )


def test_what_cannot_be_pickled_says_why(solver_file):
    solver = caffe.get_solver(solver_file)
    with pytest.raises(torchcaffe.UsageError, match="solver cannot be pickled.*snapshot"):
        pickle.dumps(solver)
    with pytest.raises(torchcaffe.UsageError, match="'x' .HDF5Data.*input_shapes"):
        pickle.dumps(solver.net)


def test_a_dropped_net_is_freed_at_once(solver_file, tmp_path):
    gc.disable()
    try:
        net = caffe.Net(tmp_path / "net", caffe.TRAIN)
        net.forward()
        net.backward()
        blobs = [*net._net.blobs.values(), *net._net.learnable_params]
        held = [net.layers[-1], net._net.layers[1]._layer, *(blob.data_memory for blob in blobs)]
        watched = list(map(weakref.ref, held))
        del net, blobs, held
        assert [reference() for reference in watched] == [None] * len(watched)
    finally:
        gc.enable()


@pytest.mark.parametrize("call", ["reshape", "forward"])
def test_a_top_past_the_limit_names_its_layer(call):
    tile = layer("Tile", settings="tile_param { axis: 1 tiles: 1048576 }")
    net = torchcaffe.Net(define(inputs(x=(1, 1)), tile))
    net.blobs["x"].reshape(4096, 1)
    for _ in range(2):
        with pytest.raises(torchcaffe.ShapeError, match="layer 'y' .Tile.*past a blob's limits"):
            getattr(net, call)()
    with pytest.raises(torchcaffe.ShapeError, match="'x'.*past a blob's limits"):
        net.forward(x=torch.zeros(1, 1).expand(2**16, 2**16))
    assert net.forward(x=[[2]])["y"].unique().tolist() == [2]


def test_nothing_is_allocated_on_the_way_to_such_a_top():
    tile = layer("Tile", "h", settings="tile_param { axis: 1 tiles: 1048576 }")
    net = torchcaffe.Net(define(inputs(x=(1, 1)), layer("TanH", "x", "h"), tile))
    with pytest.raises(torchcaffe.ShapeError, match="layer 'y' .Tile"):
        net.forward(x=torch.zeros(4096, 1))
    assert not any(blob.data_memory.allocated for blob in net.blobs.values())
