"""Training in bfloat16 and float16."""

import numpy as np
import pytest
import torch

from tests.support.nets import inputs, layer, write
from tests.support.reference import needs_caffe
from tests.support.training import (
    SOLVERS,
    ask_caffe,
    assert_follows,
    parameters,
    write_net,
    write_solver,
)
from torchcaffe import CaffeWarning, DivergenceError, Solver, UsageError

BITS = {"bf16": 8, "fp16": 11}


@pytest.mark.parametrize("precision", BITS)
def test_an_update_is_float32s_to_the_types_accuracy(precision, device, tmp_path):
    write_net(tmp_path)
    file = write_solver(tmp_path, "random_seed: 1 iter_size: 2")
    exact, narrow = Solver(file, device=device), Solver(file, device=device, precision=precision)
    gradients = []
    for solver in (exact, narrow):
        blob = solver.net.params["conv"][0]
        solver.add_callback(
            lambda b=blob: b.diff.add_(0.1), lambda b=blob: gradients.append(+b.diff)
        )
        solver.step(1)
    assert {blob.data.dtype for blob in narrow.net.learnable_params} == {narrow.loss.dtype}
    assert narrow.loss.dtype == torch.float32
    # The gradient passes ten products. A callback sees it without the loss scale.
    error = (gradients[0] - gradients[1]).norm() / gradients[0].norm()
    assert 1e-5 < error < 10 * 2 ** -BITS[precision]


def scaled(folder, weight, kind="SGD", settings="", **options):
    """Two products in a row, whose loss has that weight."""
    product = "inner_product_param { num_output: 1 weight_filler { value: 1 } }"
    last = layer("InnerProduct", "y", "z", f"{product} loss_weight: {weight}")
    write(folder, inputs(x=(1, 1)), layer("InnerProduct", "x", "y", product), last)
    solver = Solver(write_solver(folder, settings, kind), precision="fp16", **options)
    solver.net.blobs["x"].data.fill_(1)
    return solver


def test_the_scale_saves_a_gradient_that_float16_would_lose(device, tmp_path):
    solver = scaled(tmp_path, 2.0**-28, device=device)
    solver.step(1)
    assert float(solver.net.params["y"][0].diff) == pytest.approx(0.1 * 2**-28, rel=1e-6, abs=0)


def test_a_scripts_own_backward_is_not_scaled(tmp_path):
    solver = scaled(tmp_path, 1)
    solver.step(1)
    solver.net.clear_param_diffs()
    solver.net.forward_backward()
    assert float(solver.net.params["z"][1].diff) == 1


@pytest.mark.parametrize("kind", SOLVERS)
def test_an_overflow_skips_the_update_and_lowers_the_scale(kind, device, tmp_path, capsys):
    settings = "display: 1 weight_decay: 0.1 clip_gradients: 100"
    solver = scaled(tmp_path, 1, kind, settings, device=device)

    def state():
        kept = [tensor for state in solver.optimizer.state.values() for tensor in state.values()]
        return parameters(solver.net), [tensor.tolist() for tensor in kept]

    solver.step(1)
    before = state()
    solver.net.blobs["x"].data.fill_(20)  # times 4,096 this is past 65,504, but not times 2,048
    solver.step(1)
    np.testing.assert_equal(state(), before)
    assert not any(values.any() for values in parameters(solver.net, "diff").values())
    assert "Loss scale = 2048, after 1 skipped updates" in capsys.readouterr().err
    solver.step(1)
    assert np.isfinite(after := parameters(solver.net)["y/0"]) and after != before[0]["y/0"]


@pytest.mark.slow
def test_a_run_that_always_overflows_says_so(tmp_path):
    solver = scaled(tmp_path, 1e30)
    with pytest.warns(CaffeWarning, match="every update is skipped.*bf16"):
        solver.step(30)
    with pytest.raises(DivergenceError, match="solver.prototxt: float16 overflows"):
        scaled(tmp_path, 1e30, stop_on_divergence=True).step(30)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_scaling_reads_nothing_back(kind, tmp_path):
    solver = scaled(tmp_path, 1, kind, "clip_gradients: 1", device="meta")
    solver.step(2)
    assert solver.iter == 2


@needs_caffe
def test_caffe_resumes_a_snapshot_of_mixed_precision(tmp_path):
    write_net(tmp_path, count=4)  # a snapshot has no position in the data
    jobs, expected = [], []
    for precision in BITS:
        file = write_solver(tmp_path, name=precision)
        narrow, exact = Solver(file, precision=precision), Solver(file)
        narrow.step(3)
        exact.restore(state := narrow.snapshot())
        np.testing.assert_equal(parameters(exact.net), parameters(narrow.net))
        exact.step(2)
        jobs.append({"solver": file, "restore": state, "steps": 2})
        expected.append(parameters(exact.net))
    for ours, recording in zip(expected, ask_caffe(tmp_path, *jobs), strict=True):
        assert_follows(ours, recording, "5/")


def test_the_flag_reaches_the_solver(tmp_path, run):
    write_net(tmp_path)
    file = write_solver(tmp_path, "max_iter: 1 display: 1")
    assert "Loss scale = " in run("train -solver solver.prototxt -precision fp16 --no-cuda-graphs")
    assert Solver(file, precision="tf32").net.precision == "tf32"
    with pytest.raises(UsageError, match="precision must be one of"):
        Solver(file, precision="fp8")
