"""The forks' rate policies, against plain loops written from their source."""

import h5py
import numpy as np
import pytest
import torch

from tests.support.nets import inputs, layer, write
from tests.support.reference import needs_caffe
from tests.support.training import ask_caffe, write_net, write_solver
from torchcaffe import CaffeWarning, DefinitionError, Solver, UsageError, solvers
from torchcaffe.solvers import placement
from torchcaffe.solvers.settings import SolverFile

PLATEAU = 'base_lr: 1 lr_policy: "plateau" gamma: 0.5 plateau_winsize: [3, 2, 4]'
LOSSES = [9, 8, 8, 9, 7, 7, 8, 9, 9, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7]


def plateau_rates(losses, windows):
    lowest, event, step = np.inf, 0, 0
    for iteration, loss in enumerate(losses):
        if loss < lowest:
            lowest, event = loss, iteration
        if step < len(windows) and iteration >= event + windows[step]:
            step, event = step + 1, iteration
        yield 0.5**step


def told_losses(folder, settings, **options):
    """Its loss follows LOSSES, and the update of its one weight is the rate."""
    weight = "inner_product_param { num_output: 1 bias_term: false } loss_weight: 1"
    net = inputs(x=(1, 1), told=(1,)) + layer("InnerProduct", "x", "w", weight)
    net += layer("Power", "told", "loss", "loss_weight: 1")
    solver, rates = Solver(write(folder, f"net_param {{ {net} }} {settings}"), **options), []
    (w,) = solver.net.params["w"]

    def start():
        w.data.zero_()
        solver.net.blobs["x"].data.fill_(1)
        solver.net.blobs["told"].data.fill_(LOSSES[solver.iter])

    solver.add_callback(start, lambda: None)
    solver.add_recorder(lambda name, value, _: name == "train/lr" and rates.append(value))
    return solver, w, rates


@pytest.mark.parametrize("window", [1, 3])
def test_plateau_follows_the_smoothed_loss(window, device, tmp_path, capsys):
    settings = f"{PLATEAU} average_loss: {window} display: 1"
    solver, w, rates = told_losses(tmp_path, settings, device=device)
    solver.step(len(LOSSES))
    smoothed = [np.mean(LOSSES[max(0, i + 1 - window) : i + 1]) for i in range(len(LOSSES))]
    assert rates == list(plateau_rates(smoothed, [3, 2, 4]))
    assert float(w.diff) == rates[-1] == 0.125
    log = capsys.readouterr().err
    assert f"Plateau Status: Iteration {rates.index(0.5)}, step = 1\n" in log
    assert "Plateau Status: Iteration 0, current minimum_loss = 9\n" in log


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_plateau_goes_on_from_a_state_in_the_forks_layout(kind, tmp_path):
    first, *_ = told_losses(tmp_path, f"{PLATEAU} snapshot_format: {kind}")
    first.step(6)
    state = first.snapshot()
    if kind == "HDF5":
        with h5py.File(state) as file:
            assert (file["minimum_loss"][:], file["iter_last_event"][:]) == ([7], [4])
    else:  # field 5 as a float, and field 6 as a varint
        assert (tmp_path / state).read_bytes().endswith(b"\x2d\x00\x00\xe0\x40\x30\x04")
    solver, w, _ = told_losses(tmp_path, PLATEAU)
    solver.restore(state)
    for rate in list(plateau_rates(LOSSES, [3, 2, 4]))[6:]:
        solver.step(1)
        assert float(w.diff) == rate


@needs_caffe
def test_bvlcs_caffe_resumes_such_a_state(tmp_path):
    write_net(tmp_path)
    file, jobs = write_solver(tmp_path), []
    for kind in ("BINARYPROTO", "HDF5"):
        text = file.read_text().replace("fixed", "plateau") + f"snapshot_format: {kind}"
        solver = Solver(write(tmp_path, text, name="plateau.prototxt"))
        solver.step(1)
        jobs.append({"solver": file, "restore": solver.snapshot(), "steps": 1})
    assert all("2/conv/0" in recording for recording in ask_caffe(tmp_path, *jobs))


def test_plateau_reads_nothing_back_within_its_window(tmp_path):
    solver, *_ = told_losses(tmp_path, PLATEAU, device="meta")
    solver.step(3)
    assert solver.lr == 1


def test_plateau_in_a_plain_loop_and_through_a_checkpoint(tmp_path):
    file, model, rates = write(tmp_path, PLATEAU), torch.nn.Linear(1, 1), []
    optimizer, scheduler = solvers.from_solver(file, model)
    optimizer.step()
    with pytest.raises(UsageError, match=r"observe\(loss\)"):
        scheduler.step()
    for loss in LOSSES:
        scheduler.observe(loss)
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
        if len(rates) == 6:
            torch.save([optimizer.state_dict(), scheduler.state_dict()], tmp_path / "saved.pt")
            optimizer, scheduler = parts = solvers.from_solver(file, model)
            for part, state in zip(parts, torch.load(tmp_path / "saved.pt"), strict=True):
                part.load_state_dict(state)
    assert rates == list(plateau_rates(LOSSES, [3, 2, 4]))


def test_multifixed_lists_its_rates_and_their_last_iterations(tmp_path):
    policy = 'lr_policy: "multifixed" display: 1 stagelr: [0.25, 2, 0.5]'
    solver, w, rates = told_losses(tmp_path, f"{policy} stageiter: [1, 2, 4]")
    solver.step(7)
    assert (rates, float(w.diff)) == ([0.25, 0.25, 2, 0.5, 0.5, 0.5, 0.5], 0.5)
    with pytest.raises(DefinitionError, match="a stagelr for each stageiter"):
        told_losses(tmp_path, policy)[0].step(1)


def test_a_list_of_gpus_has_one_for_each_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "gpu_or_cpu", lambda index, asker: index)
    one, many = (
        SolverFile(write(tmp_path, f"solver_mode: GPU device_id: {ids}")) for ids in (3, [5, 2])
    )
    assert placement.choose_device(one, None) == 3
    with pytest.warns(CaffeWarning, match="train -gpu 5,2"):
        assert placement.choose_device(many, None) == 5
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "1")
    assert [placement.choose_device(file, None) for file in (one, many)] == [1, 2]
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(DefinitionError, match="a GPU for each process"):
        placement.choose_device(many, None)
