"""Captured passes train as eager ones do. On the CPU a stand-in records and replays them."""

import numpy as np
import pytest
import torch

from tests.support.nets import inputs, layer, write
from tests.support.replaying import StandIn
from tests.support.training import (
    body,
    dense,
    hdf5_layer,
    parameters,
    samples,
    write_hdf5,
    write_solver,
)
from torchcaffe import CaffeWarning, Solver
from torchcaffe.kernels import cuda_graph

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    recorded = []
    monkeypatch.setitem(cuda_graph.RECORDERS, "cpu", lambda device: StandIn(recorded))
    return recorded


def pair(folder, settings="", kind="SGD", source=None, **options):
    """A solver that captures and one that does not, with Dropout and BatchNorm."""
    source = source or hdf5_layer(write_hdf5(folder, samples()), 4)
    write(folder, source, layer("Dropout", "data", "data", name="drop"), *body())
    file = write_solver(folder, f"weight_decay: 0.01 {settings}", kind, "exp")
    return [
        Solver(file, generator=torch.Generator().manual_seed(1), cuda_graphs=graphs, **options)
        for graphs in (True, False)
    ]


def assert_alike(ours, eager, tolerance=1e-4):
    for field in ("data", "diff"):
        expected = parameters(eager.net, field)
        for key, values in parameters(ours.net, field).items():
            scale = max(np.abs(expected[key]).max(), 1e-3)
            assert np.abs(values - expected[key]).max() <= tolerance * scale, (field, key)
    torch.testing.assert_close(ours.loss, eager.loss, rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", "average_loss: 4 display: 2 test_iter: 1 test_interval: 100 snapshot: 4"),
        ("SGD", "test_iter: 1 test_interval: 2"),
        ("Adam", "iter_size: 2 clip_gradients: 1"),
    ],
)
def test_one_graph_serves_the_whole_run(kind, settings, device, tmp_path, tapes):
    ours, eager = pair(tmp_path, settings, kind, device=device)
    for solver in (ours, eager):
        solver.step(7)
    assert (ours.is_replaying, eager.is_replaying, len(tapes)) == (True, False, device == "cpu")
    assert_alike(ours, eager)


def test_a_graph_follows_the_loss_scale(device, tmp_path, monkeypatch):
    monkeypatch.setattr("torchcaffe.solvers.loss_scale._CALM_ITERATIONS", 2)
    monkeypatch.setattr("torchcaffe.solvers.loss_scale._FIRST", 64.0)
    ours, eager = pair(tmp_path, device=device, precision="fp16")
    for solver in (ours, eager):
        solver.step(6)
    assert ours.is_replaying
    assert_alike(ours, eager, tolerance=0.05)  # float16 keeps 11 bits; a stale scale is 2 times off


def fed_by_script(folder, **options):
    solvers = pair(folder, source=inputs(data=(4, 2, 5, 5), label=(4,), target=(4, 2)), **options)

    def step(start, size=4):
        for solver in solvers:
            for name, values in samples().items():
                blob = solver.net.blobs[name]
                blob.reshape(values[:size].shape)
                blob.data = values[start : start + size]
            solver.step(1)
        assert_alike(*solvers)

    return *solvers, step


@pytest.mark.parametrize("change", ["batch", "look", "forward", "layer callback"])
def test_a_script_may_do_anything_between_steps(change, device, tmp_path):
    ours, eager, step = fed_by_script(tmp_path, device=device)
    for start in range(4):
        step(start)
    assert ours.is_replaying
    seen = []
    if change == "look":
        views = [solver.net.blobs["first"].data for solver in (ours, eager)]
    elif change == "forward":
        for solver in (ours, eager):
            torch.manual_seed(0)
            solver.net.forward()
    elif change == "layer callback":
        ours.net.after_forward(seen.append)
    step(9, 3 if change == "batch" else 4)
    assert not ours.is_replaying
    if change == "look":
        torch.testing.assert_close(*views, rtol=1e-3, atol=1e-4)
    assert len(seen) == len(ours.net.layers) * (change == "layer callback")


def test_the_solvers_callbacks_work_around_a_graph(device, tmp_path):
    ours, eager = pair(tmp_path, device=device)
    for solver in (ours, eager):
        blob = solver.net.params["scores"][0]
        diff = blob.diff
        solver.add_callback(lambda diff=diff: diff.add_(0.1), lambda diff=diff: diff.mul_(2))
        solver.step(5)
    assert ours.is_replaying
    assert_alike(ours, eager)


def test_shapes_that_keep_changing_are_not_recorded(tmp_path, tapes):
    *_, step = fed_by_script(tmp_path)
    for start in range(6):
        step(start, 3 + start % 2)
    assert not tapes


@pytest.mark.parametrize(
    "fault", ["frozen random numbers", "frozen weights", "a lost kernel", "an error"]
)
def test_a_graph_that_fails_its_check_leaves_no_trace(fault, tmp_path, monkeypatch):
    record = StandIn.record

    def faulty(self, work):
        replay = record(self, work)
        calls = self.tapes[-1].calls
        if fault == "an error":
            raise RuntimeError("out of memory")
        if fault == "a lost kernel":
            calls.remove(next(call for call in calls if "convolution_backward" in str(call[0])))
        elif fault == "frozen weights":
            index = next(i for i, call in enumerate(calls) if "convolution" in str(call[0]))
            op, (x, _, *rest), *others = calls[index]
            calls[index] = (op, (x, first_weights[0], *rest), *others)
        else:
            calls[:] = [
                call for call in calls if torch.Tag.nondeterministic_seeded not in call[0].tags
            ]
        return replay

    monkeypatch.setattr(StandIn, "record", faulty)
    ours, eager = pair(tmp_path)
    ours.step(2)
    first_weights = [ours.net.params["conv"][0].data.clone()]
    with pytest.warns(CaffeWarning, match="without a CUDA graph.*(differ|out of memory)") as caught:
        ours.step(3)
    eager.step(5)
    assert (ours.is_replaying, len(caught)) == (False, 1)
    assert_alike(ours, eager, tolerance=1e-6)


def test_passes_that_wait_for_the_device_stay_eager(tmp_path, monkeypatch, tapes):
    monkeypatch.setattr(StandIn, "rehearse", lambda self, work: work() and False)
    ours, eager = pair(tmp_path)
    for solver in (ours, eager):
        solver.step(4)
    assert not tapes
    assert_alike(ours, eager, tolerance=1e-6)


def test_random_data_is_drawn_anew_for_each_replay(device, tmp_path):
    filled = 'dummy_data_param { shape { dim: [4, 3] } data_filler { type: "gaussian" } }'
    source = layer("DummyData", "", "x", filled)
    write(tmp_path, source, dense("x", "y", 3), layer("EuclideanLoss", "y x", "loss"))
    solvers = [
        Solver(write_solver(tmp_path), device=device, generator=torch.Generator(), cuda_graphs=on)
        for on in (True, False)
    ]
    for solver in solvers:
        solver.step(6)
    assert solvers[0].is_replaying
    assert_alike(*solvers)
