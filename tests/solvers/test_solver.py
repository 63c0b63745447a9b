"""The training loop: its nets, tests, log and errors."""

import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from tests.support.nets import inputs, layer, write
from tests.support.reference import MODELS, needs_caffe, needs_shared, run_caffe_tool
from tests.support.training import (
    SOLVERS,
    assert_follows,
    body,
    dense,
    hdf5_layer,
    parameters,
    samples,
    write_hdf5,
    write_net,
    write_solver,
)
from torchcaffe import (
    CaffeWarning,
    DefinitionError,
    DivergenceError,
    FormatError,
    Net,
    Solver,
    UsageError,
)
from torchcaffe.formats import schema
from torchcaffe.solvers.settings import SolverFile

PREFIX = r"I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] "
NUMBER = r"(?<![\w#])-?\d+(?:\.\d+)?(?:e[-+]\d+)?"


def messages(log):
    """From `Solving` to the end, without prefixes, timings, and the data layers' remarks."""
    lines = re.findall(f"^{PREFIX}(.*)", log, re.MULTILINE)
    start = next(index for index, line in enumerate(lines) if line.startswith("Solving"))
    kept = [re.sub(r"\S+ iter/s, \S+s/", "", line) for line in lines[start:]]
    kept = [line for line in kept if not line.startswith(("Ignoring", "Datatype"))]
    return kept[: kept.index("Optimization Done.") + 1]


@needs_caffe
@pytest.mark.parametrize(
    "settings",
    [
        "max_iter: 12 display: 2 test_interval: 4 test_iter: 3 average_loss: 3 snapshot: 5",
        "max_iter: 7 display: 3 test_interval: 2 test_iter: [2, 1] iter_size: 3 clip_gradients: 4 "
        "test_initialization: false test_compute_loss: true snapshot_format: HDF5",
    ],
)
@pytest.mark.slow
def test_the_log_is_caffes(settings, tmp_path, run):
    Net(write_net(tmp_path)).save(tmp_path / "first.caffemodel")
    write_solver(tmp_path, f'{settings} snapshot_prefix: "model"', policy="multistep")
    command = "train -solver solver.prototxt --weights=first.caffemodel"
    ours, theirs = messages(run(command)), messages(run_caffe_tool("caffe", *command.split()))
    assert [re.sub(NUMBER, "N", line) for line in ours] == [
        re.sub(NUMBER, "N", line) for line in theirs
    ]
    numbers = [list(map(float, re.findall(NUMBER, "\n".join(log)))) for log in (ours, theirs)]
    np.testing.assert_allclose(*numbers, rtol=1e-4)


def constant(value, top="value", rule=""):
    block = f"dummy_data_param {{ shape {{ dim: 1 }} data_filler {{ value: {value} }} }}"
    return layer("DummyData", "", top, block + rule)


def test_test_nets_come_in_caffes_order_with_their_states(tmp_path):
    rules = ['stage: "a"', 'stage: "own" stage: "b"', "phase: TRAIN min_level: 2", "max_level: -1"]
    net = "".join(constant(i, f"v{i}", f" include {{ {rule} }}") for i, rule in enumerate(rules))
    file = write(tmp_path, constant(8), name="file.prototxt")
    solver = write(
        tmp_path,
        f'net_param {{ state {{ stage: "own" level: 2 }} {net} }} test_net: "{file}"',
        f"test_net_param {{ {constant(9)} }} test_interval: 1 test_iter: [1, 1, 2, 1]",
        'test_state {} test_state {} test_state { stage: "a" } test_state { stage: "b" level: -1 }',
    )
    solver = Solver(solver)
    assert solver.net.outputs == ["v2"]
    found = [{name: float(v) for name, v in solver.test(i).items()} for i in range(4)]
    assert found == [{"value": 9}, {"value": 8}, {"v0": 0}, {"v1": 1, "v3": 3}]


def test_a_test_net_shares_weights_from_its_first_test_on(tmp_path):
    write_net(tmp_path)
    solver = Solver(
        write_solver(tmp_path, "test_iter: 1 test_interval: 2 test_initialization: false")
    )
    ours, tested = (net.params["conv"][0] for net in (solver.net, solver.test_nets[0]))
    solver.step(2)
    assert not torch.equal(ours.data, tested.data)
    solver.step(2)
    assert torch.equal(ours.data, tested.data)


def test_weights_come_from_the_file_or_the_call_and_later_ones_win(tmp_path):
    net = Net(write_net(tmp_path))
    net.save(tmp_path / "all.h5")
    part = Net(write(tmp_path, inputs(first=(1, 6)), dense("first", "guess", 2), name="part"))
    part.save(tmp_path / "part.caffemodel")
    listed = (
        f'weights: "{tmp_path}/all.h5, {tmp_path}/part.caffemodel" test_iter: 1 test_interval: 9'
    )
    file = write_solver(tmp_path, listed)
    solver = Solver(file)
    for loaded in (solver.net, *solver.test_nets):
        np.testing.assert_equal(parameters(loaded), parameters(net) | parameters(part))
    np.testing.assert_equal(parameters(Solver(file, tmp_path / "all.h5").net), parameters(net))


def test_a_seed_repeats_fillers_shuffles_and_dropout(tmp_path):
    source = hdf5_layer(write_hdf5(tmp_path, samples()), 4, settings="shuffle: true")
    write(tmp_path, source, layer("Dropout", "data", "data", name="drop"), *body())
    results = []
    for seed in (3, 3, 4):
        solver = Solver(write_solver(tmp_path, f"random_seed: {seed}"))
        solver.step(12)
        results.append(solver.net.params["conv"][0].data)
    assert torch.equal(*results[:2])
    assert not torch.equal(*results[1:])


def test_a_generator_repeats_a_run_and_leaves_torchs_own_alone(device, tmp_path):
    source = hdf5_layer(write_hdf5(tmp_path, samples()), 4, settings="shuffle: true")
    write(tmp_path, source, layer("Dropout", "data", "data", name="drop"), *body())
    file, results = write_solver(tmp_path, "random_seed: 1"), []
    for seed, draws in ((3, 0), (3, 5), (4, 0)):
        before = torch.get_rng_state()
        solver = Solver(file, device=device, generator=torch.Generator().manual_seed(seed))
        solver.step(1)
        assert torch.equal(before, torch.get_rng_state())
        torch.rand(draws, device=device)
        solver.step(1)
        results.append(solver.net.params["conv"][0].data)
    assert torch.allclose(*results[:2], atol=1e-5)
    assert not torch.allclose(*results[1:], atol=1e-2)


@pytest.mark.parametrize("option", ["generator", "process_group"])
def test_a_number_is_neither_a_generator_nor_a_group(option, tmp_path):
    with pytest.raises(UsageError, match=f"{option} must be a"):
        linear_solver(tmp_path, "", **{option: 1})


def linear_solver(folder, settings, **options):
    """One weight w, with the loss w * x."""
    weight = "inner_product_param { num_output: 1 bias_term: false } loss_weight: 1"
    net = inputs(x=(1, 1)) + layer("InnerProduct", "x", "w", weight)
    solver = Solver(write(folder, f"net_param {{ {net} }} {settings}"), **options)
    solver.net.blobs["x"].data.fill_(1)
    return solver, solver.net.params["w"][0]


def test_scripts_can_drive_the_updates(tmp_path, device):
    settings = 'base_lr: 1 lr_policy: "exp" gamma: 0.5 solver_type: NESTEROV momentum: 0.5'
    solver, w = linear_solver(tmp_path, settings, device=device)
    seen = []
    solver.add_callback(lambda: seen.append(float(w.diff)), lambda: w.scale_diff(2))
    solver.step(1)
    assert (seen, float(w.data), float(w.diff), solver.lr) == ([0], -3, 3, 0.5)
    solver.param.base_lr = 8
    w.diff.fill_(1)
    solver.apply_update()
    assert (solver.iter, float(w.data)) == (2, -3 - (1.5 * 5 - 0.5 * 2))


def test_a_solver_follows_its_net_to_shared_weights(tmp_path):
    settings = 'base_lr: 1 lr_policy: "fixed"'
    (solver, _), (other, w) = linear_solver(tmp_path, settings), linear_solver(tmp_path, settings)
    solver.step(1)
    solver.net.share_with(other.net)
    solver.step(2)
    assert float(w.data) == -2


def test_a_nan_loss_is_reported_by_the_next_display(tmp_path, device):
    settings = 'base_lr: 1 lr_policy: "fixed" display: 4 max_iter: 50 snapshot: 3'
    solver, _ = linear_solver(tmp_path, settings, device=device)
    solver.step(2)
    solver.net.blobs["x"].data.fill_(torch.nan)
    with pytest.warns(CaffeWarning, match="NaN or infinite at iteration 2"):
        solver.step(3)

    (tmp_path / "net_iter_3.caffemodel").unlink()
    solver, _ = linear_solver(tmp_path, settings, device=device, stop_on_divergence=True)
    solver.net.blobs["x"].data.fill_(torch.inf)
    with pytest.raises(DivergenceError, match="at iteration 0"):
        solver.solve()
    assert not list(tmp_path.glob("*.caffemodel"))


@pytest.mark.parametrize("kind", SOLVERS)
def test_a_quiet_step_reads_nothing_back(kind, tmp_path):
    """Any attempt to read a value on the meta device is an error."""
    write_net(tmp_path)
    settings = "iter_size: 2 clip_gradients: 1 weight_decay: 0.1 average_loss: 2"
    solver = Solver(write_solver(tmp_path, settings, kind), device="meta")
    solver.step(3)
    assert (solver.iter, solver.loss.device.type) == (3, "meta")


@pytest.mark.parametrize("kind", SOLVERS)
def test_training_on_a_device_matches_float64_and_does_not_wait(kind, device, tmp_path):
    write_net(tmp_path)
    file = write_solver(tmp_path, "iter_size: 2 clip_gradients: 2 weight_decay: 0.01", kind, "inv")
    solver, wide = Solver(file, device=device), Solver(file, dtype=torch.float64)
    wide.net.copy_from(solver.net)
    solver.step(2)
    with ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        solver.step(8)
    wide.step(10)
    assert_follows(parameters(solver.net), parameters(wide.net), "")


def test_the_hosts_autocast_changes_nothing(tmp_path):
    write_net(tmp_path)
    settings = "random_seed: 1 clip_gradients: 1 average_loss: 2 test_iter: 1 test_interval: 2"
    file = write_solver(tmp_path, settings, "Adam")
    plain, inside = Solver(file), Solver(file)
    plain.step(3)
    with torch.autocast("cpu", torch.bfloat16):
        inside.step(3)
        scores = inside.test()
    np.testing.assert_equal(parameters(inside.net), parameters(plain.net))
    assert (scores, inside.loss) == (plain.test(), plain.loss)


def test_mixed_precision_is_opt_in_and_keeps_float32_weights(device, tmp_path):
    write_net(tmp_path)
    file = write_solver(tmp_path, "random_seed: 1")
    exact, mixed = Solver(file, device=device), Solver(file, device=device, mixed_precision=True)
    for solver in (exact, mixed):
        solver.step(1)
    updates = [solver.net.params["conv"][0].diff for solver in (exact, mixed)]
    assert updates[1].dtype == torch.float32
    # bfloat16 keeps 8 bits, and the gradient passes ten products.
    assert 1e-4 < (updates[0] - updates[1]).norm() / updates[0].norm() < 10 * 2**-8


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_cpu_trains_and_says_so(tmp_path):
    with pytest.warns(CaffeWarning, match="asks for a GPU.*running on the CPU"):
        solver, w = linear_solver(tmp_path, 'solver_mode: GPU base_lr: 1 lr_policy: "fixed"')
    solver.step(2)
    assert float(w.data) == -2


def test_a_message_serves_as_the_solver(tmp_path):
    message = schema.bvlc().SolverParameter(
        net=str(write_net(tmp_path)), base_lr=0.5, lr_policy="fixed"
    )
    assert Solver(message).lr == 0.5


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ('lr_policy: "setp"', "must be one of"),
        ("", "lr_policy is ''"),
        ('lr_policy: "step"', "stepsize above 0"),
        ('lr_policy: "exp" gamma: -1', "gamma of 0 or more"),
        ('lr_policy: "poly"', "max_iter above 0"),
        ('type: "adam"', "did you mean 'Adam'"),
        ('type: "AdaGrad" momentum: 0.9', "takes no momentum"),
        ('type: "RMSProp" rms_decay: 1', "rms_decay"),
        ('weight_decay: 1 regularization_type: "L3"', "regularization_type"),
        ("iter_size: 0", "iter_size"),
        ("average_loss: 0", "average_loss"),
        ('train_net: "other"', "exactly one of"),
        ('test_net: "other"', "one test_iter for each"),
        ("test_iter: 1", "test_interval above 0"),
        ("test_iter: 1 test_interval: 1 test_state {} test_state {}", "one test_state for each"),
        ("base_rl: 1", "base_rl"),
    ],
)
def test_bad_settings_are_named_with_their_file(settings, complaint, tmp_path):
    with pytest.raises(DefinitionError, match=complaint) as caught:
        linear_solver(tmp_path, settings)[0].step(1)
    assert "net.prototxt" in str(caught.value)


def test_the_wrong_file_as_a_solver(tmp_path):
    net = write_net(tmp_path)
    Net(net).save(tmp_path / "net.caffemodel")
    for path, complaint in ((net, "not a solver"), (tmp_path / "net.caffemodel", "binary file")):
        with pytest.raises(FormatError, match=complaint):
            Solver(path)
    with pytest.raises(FileNotFoundError, match="working directory.*absent.prototxt"):
        Solver(write(tmp_path, 'net: "absent.prototxt"', name="solver"))


@needs_shared
@pytest.mark.slow
def test_bvlc_solvers_are_read():
    files = [
        *MODELS.glob("definitions/lenet/*solver*"),
        *MODELS.glob("definitions/mnist-auto*/*solver*"),
    ]
    assert {SolverFile(file).param.type for file in files} == set(SOLVERS)
