"""Wherever a signal lands, the weights, the history and `iter` belong to one iteration."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

import caffe
from tests.support.nets import layer, write
from tests.support.training import dense
from torchcaffe import Solver
from torchcaffe.formats.solver_state import read_solver_state


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = "dummy_data_param { shape { dim: [2, 3] } data_filler { value: 1 } }"
    net = layer("DummyData", "", "x t", data) + layer("BatchNorm", "x", "n")
    net += dense("n", "y", 3, "param { lr_mult: 2 }") + layer("EuclideanLoss", "y t", "loss")
    settings = 'base_lr: 0.1 momentum: 0.9 lr_policy: "exp" gamma: 0.9 random_seed: 1'
    before = {
        n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGTERM)
    }
    yield str(write(tmp_path, f"net_param {{ {net} }} {settings}", name="s"))
    for number, handler in before.items():
        assert signal.signal(number, handler) is signal.default_int_handler


def condition(solver):
    tensors = [*(blob.data for blob in solver.net.learnable_params), *solver._updater.history()]
    return solver.iter, solver.lr, [tensor.tolist() for tensor in tensors]


def is_interrupted(call, moment, number=signal.SIGINT):
    """Send the signal twice, at the start of that function call. False if there are too few."""
    calls = count()

    def trace(*_):
        if next(calls) == moment:
            signal.raise_signal(number)
            signal.raise_signal(number)

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(calls) <= moment, "the signal was lost"
    return False


@pytest.mark.parametrize(
    ("action", "number"),
    [
        ("step", signal.SIGINT),
        ("step", signal.SIGTERM),
        ("pycaffe", signal.SIGINT),
        ("apply_update", signal.SIGINT),
        ("restore", signal.SIGINT),
    ],
)
@pytest.mark.slow
def test_a_solver_is_left_before_or_after(action, number, file):
    ahead = Solver(file)
    ahead.step(5)
    state = ahead.snapshot()

    def prepared():
        outer = caffe.get_solver(file)
        solver = outer._solver
        solver.step(1)
        calls = {"step": solver.step, "pycaffe": lambda: outer.step(1)}
        calls |= {"apply_update": solver.apply_update, "restore": lambda: solver.restore(state)}
        return solver, calls[action]

    solver, call = prepared()
    before = condition(solver)
    call()
    after, ends = condition(solver), []
    for moment in count(0, 37):
        solver, call = prepared()
        if not is_interrupted(call, moment, number):
            break
        ends.append(condition(solver))
    assert all(end in (before, after) for end in ends)
    assert before in ends and after in ends


def test_a_snapshot_is_written_whole_or_not_at_all(file):
    solver, sizes = Solver(file), set()
    for moment in count(0, 61):
        solver.step(1)
        if not is_interrupted(solver.snapshot, moment):
            break
        sizes.add(len(list(Path().glob(f"s_iter_{solver.iter}.*"))))
    assert sizes == {0, 2}
    assert not list(Path().glob(".*"))


def test_a_snapshot_that_is_due_is_not_skipped(file):
    solver = Solver(file)
    solver.param.snapshot = 1
    solver.add_callback(lambda: None, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        solver.step(3)
    assert solver.iter == read_solver_state("s_iter_1.solverstate").iteration == 1


def test_a_later_ctrl_c_ends_a_hang(file, monkeypatch):
    def hang(index):
        signal.raise_signal(signal.SIGINT)
        later = time.monotonic() + 5
        monkeypatch.setattr(time, "monotonic", lambda: later)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it still hangs")

    solver = Solver(file)
    solver.net.before_forward(hang)
    with pytest.raises(KeyboardInterrupt):
        solver.step(1)
    assert solver.iter == 0


def test_another_thread_may_train(file):
    solver = Solver(file)
    with ThreadPoolExecutor() as pool:
        pool.submit(solver.step, 2).result()
    assert solver.iter == 2
