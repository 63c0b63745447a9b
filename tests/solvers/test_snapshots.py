import errno
import re
import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.nets import layer, write
from tests.support.reference import MODELS, needs_caffe, needs_shared
from tests.support.training import (
    SOLVERS,
    ask_caffe,
    assert_follows,
    dense,
    parameters,
    write_net,
    write_solver,
)
from torchcaffe import CaffeWarning, DivergenceError, FormatError, Solver, UsageError, WeightsError
from torchcaffe.formats import read_weights
from torchcaffe.formats.solver_state import read_solver_state, write_solver_state
from torchcaffe.solvers import snapshots

FORMATS = {"BINARYPROTO": "", "HDF5": ".h5"}


def resumable(folder, kind="SGD", form="BINARYPROTO", name="solver"):
    """Its data wraps round after 5 iterations, as a snapshot holds no position in the data."""
    write_net(folder, count=40)
    settings = f"snapshot_format: {form} iter_size: 2 weight_decay: 0.01 clip_gradients: 2 "
    settings += f'snapshot_prefix: "{folder / name}"'
    return write_solver(folder, settings, kind, "multistep", name=name)


@needs_caffe
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.slow
def test_each_side_resumes_the_other(form, tmp_path):
    first, jobs = tmp_path / "first.caffemodel", []
    Solver(resumable(tmp_path)).net.save(first)
    for kind in SOLVERS:
        ours = Solver(resumable(tmp_path, kind, form, f"our{kind}"), first)
        ours.step(5)
        theirs = resumable(tmp_path, kind, form, kind)
        jobs += [
            {"solver": theirs, "weights": first, "steps": 20},
            {"solver": theirs, "weights": first, "steps": 5, "snapshot": True},
            {"solver": theirs, "restore": ours.snapshot(), "steps": 15},
        ]
    recordings = ask_caffe(tmp_path, *jobs)
    for kind, whole, resumed in zip(SOLVERS, recordings[::3], recordings[2::3], strict=True):
        assert_follows({key: resumed[key] for key in resumed if key.startswith("20/")}, whole, "")
        solver = Solver(tmp_path / f"{kind}.prototxt")
        solver.restore(tmp_path / f"{kind}_iter_5.solverstate{FORMATS[form]}")
        solver.step(15)
        assert_follows(parameters(solver.net), whole, "20/")


@needs_shared
@needs_caffe
@pytest.mark.slow
def test_a_state_from_2014_resumes(tmp_path, monkeypatch):
    pytest.importorskip("plyvel")
    folder = shutil.copytree(
        MODELS / "trained/lenet-v1", tmp_path / "lenet", copy_function=shutil.copyfile
    )
    for path in (folder, folder / "mnist-test-leveldb"):
        path.chmod(0o755)
    shutil.copytree(folder / "mnist-test-leveldb", folder / "mnist-train-leveldb")
    monkeypatch.chdir(folder)
    solver = Solver("lenet_solver.prototxt")
    solver.restore("lenet_iter_10000.solverstate")
    solver.param.test_interval = 0
    solver.step(3)
    job = {"solver": "lenet_solver.prototxt", "restore": "lenet_iter_10000.solverstate", "steps": 3}
    (recording,) = ask_caffe(tmp_path, job)
    assert_follows(parameters(solver.net), recording, "10003/")
    assert_follows(parameters(solver.net, "diff"), recording, "update/")


@pytest.mark.parametrize("form", FORMATS)
def test_a_moved_snapshot_resumes_as_if_never_stopped(form, device, tmp_path):
    file = resumable(tmp_path, "Adam", form)
    solver = Solver(file, device=device)
    solver.step(5)
    solver.snapshot()
    solver.step(5)
    (tmp_path / "elsewhere").mkdir()
    for path in tmp_path.glob("solver_iter_5.*"):
        path.rename(tmp_path / "elsewhere" / path.name)
    resumed = Solver(file, device=device)
    resumed.restore(tmp_path / f"elsewhere/solver_iter_5.solverstate{FORMATS[form]}")
    resumed.step(5)
    assert (resumed.iter, resumed.lr) == (10, pytest.approx(0.01 * 0.6**3))
    assert_follows(parameters(resumed.net), parameters(solver.net), "")


@pytest.mark.parametrize("form", FORMATS)
def test_a_full_disk_leaves_the_last_snapshot_whole(form, tmp_path):
    solver = Solver(resumable(tmp_path, "Adam", form))
    solver.snapshot()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    sizes = [len(content) for path, content in before.items() if "_iter_" in path.name]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for room in (10, min(sizes) // 2, min(sizes) - 1, max(sizes) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match="solver_iter_0") as caught:
                solver.snapshot()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("form", FORMATS)
def test_a_wrong_state_changes_nothing(form, tmp_path):
    suffix = FORMATS[form]
    state = tmp_path / f"solver_iter_0.solverstate{suffix}"
    Solver(resumable(tmp_path, "Adam", form)).snapshot()
    solver = Solver(resumable(tmp_path, "SGD", name="other"))
    solver.step(1)
    before = parameters(solver.net)
    with pytest.raises(WeightsError, match="holds 32 history blobs, but SGD on this net needs 16"):
        solver.restore(state)
    with pytest.raises(FormatError, match="not a solver state"):
        solver.restore(tmp_path / f"solver_iter_0.caffemodel{suffix}")
    (tmp_path / "cut").write_bytes(state.read_bytes()[:-40])
    with pytest.raises(FormatError, match="cut off"):
        solver.restore(tmp_path / "cut")
    own = solver.snapshot()
    (tmp_path / "other_iter_1.caffemodel").unlink()
    with pytest.raises(FileNotFoundError, match="put them beside it"):
        solver.restore(own)
    assert solver.iter == 1
    np.testing.assert_equal(parameters(solver.net), before)


def test_names_and_times_of_snapshots(tmp_path):
    write_net(tmp_path)
    (tmp_path / "out").mkdir()
    Solver(
        write_solver(tmp_path, "max_iter: 5 snapshot: 2 snapshot_diff: true", name="a.b")
    ).solve()
    settings = (
        f'max_iter: 3 snapshot: 2 snapshot_after_train: false snapshot_prefix: "{tmp_path}/out"'
    )
    Solver(write_solver(tmp_path, settings)).solve()
    found = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.solverstate"))
    stems = ["a.b_iter_2", "a.b_iter_4", "a.b_iter_5", "out/solver_iter_2"]
    assert found == [f"{stem}.solverstate" for stem in stems]
    layers = {n.name: n for n in read_weights(tmp_path / "a.b_iter_5.caffemodel").layers}
    assert np.abs(layers["conv"].blobs[0].diff).max() > 0


@pytest.mark.parametrize("settings", ["snapshot: 5", ""])
def test_a_missing_folder_is_found_before_training(settings, tmp_path, capsys):
    write_net(tmp_path)
    file = write_solver(tmp_path, f'{settings} display: 1 snapshot_prefix: "{tmp_path}/no/model"')
    with pytest.raises(UsageError, match="make its folder"):
        Solver(file).solve()
    assert not re.search("Iteration", capsys.readouterr().err)


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Makes solvers that save as `m` in the working directory, and differ in their fillers."""
    monkeypatch.chdir(tmp_path)

    def make(settings="max_iter: 4", weights=None, rate=0.01, names="a b", **options):
        data = "dummy_data_param { shape { dim: [2, 3] } data_filler { value: 3 } }"
        first, second = names.split()
        net = layer("DummyData", "", "x t", data) + dense("x", first, 3)
        net += dense(first, "y", 3).replace('name: "y"', f'name: "{second}"')
        net += layer("EuclideanLoss", "y t", "loss")
        text = f'base_lr: {rate} momentum: 0.5 lr_policy: "fixed" snapshot_prefix: "m" {settings}'
        return Solver(
            write(tmp_path, f"net_param {{ {net} }} {text}", name="s"), weights, **options
        )

    return make


def saved():
    return {path.name: path.read_bytes() for path in Path().iterdir() if "_iter_" in path.name}


@pytest.mark.parametrize("names", ["a a", "a b/c"])
def test_names_that_hdf5_cannot_hold_are_found_before_training(names, small):
    with pytest.raises(UsageError, match="s: from HDF5.*remove snapshot_format"):
        small("snapshot_format: HDF5", names=names)
    small(names=names).solve()


def test_a_snapshot_past_2_gb_is_found_before_training(small, monkeypatch):
    monkeypatch.setattr(
        snapshots, "MAX_MESSAGE_BYTES", 150
    )  # the weights take 96, Adam's state 192
    small().solve()
    solver = small('max_iter: 4 type: "Adam"')
    with pytest.raises(UsageError, match="snapshot_format: HDF5"):
        solver.solve()
    assert solver.iter == 0


@pytest.mark.filterwarnings("ignore:.*NaN or infinite")
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("settings", ["max_iter: 4", "max_iter: 9 snapshot: 4"])
def test_lost_weights_replace_no_snapshot(settings, form, small):
    small(f"max_iter: 4 snapshot_format: {form}").solve()
    before = saved()
    with pytest.raises(DivergenceError, match="do not replace m_iter_4.caffemodel"):
        small(f"{settings} snapshot_format: {form}", rate=1e20).solve()
    assert saved() == before


def test_weights_that_the_last_update_loses_are_not_saved(small):
    solver = small("max_iter: 1", rate=3e38, stop_on_divergence=True)
    with pytest.raises(DivergenceError, match="at iteration 1"):
        solver.solve()
    assert solver.loss.isfinite()
    assert not saved()


@pytest.mark.parametrize(
    "settings", ["max_iter: 4", "max_iter: 9 snapshot: 2", "max_iter: 9000 snapshot: 1"]
)
@pytest.mark.parametrize("given", ["m_iter_4.caffemodel", "latest"])
def test_a_run_that_would_replace_its_first_weights_does_not_start(given, settings, small):
    small().solve()
    Path("latest").symlink_to("m_iter_4.caffemodel")
    before, solver = saved(), small(settings, given)
    with pytest.raises(UsageError, match="would replace m_iter_4.caffemodel, which this run"):
        solver.solve()
    assert (solver.iter, saved()) == (0, before)


def test_a_snapshot_on_request_spares_the_first_weights_too(small):
    small().solve()
    before, solver = saved(), small('weights: "m_iter_4.caffemodel"')
    solver.step(4)
    with pytest.raises(UsageError, match="change snapshot_prefix"):
        solver.snapshot()
    assert saved() == before
    solver.step(1)
    assert solver.snapshot() == "m_iter_5.solverstate"


def test_fillers_replace_no_weights(small):
    small().solve()
    shutil.copy("m_iter_4.caffemodel", "m_iter_0.caffemodel")
    Path("other").mkdir()
    state = replace(read_solver_state("m_iter_4.solverstate"), learned_net="")
    write_solver_state("other/bare.solverstate", state, as_hdf5=False)
    before = saved()
    with pytest.raises(UsageError, match="nothing has been trained"):
        small("max_iter: 0").solve()
    with pytest.warns(CaffeWarning, match="names no weights"), pytest.raises(UsageError):
        small().solve("other/bare.solverstate")
    with pytest.warns(CaffeWarning, match="'renamed'"), pytest.raises(UsageError):
        small(names="a renamed").solve("m_iter_4.solverstate")
    small().solve("m_iter_4.solverstate")  # a run that has ended may be resumed
    assert saved() == before


def test_a_pair_is_replaced_whole_or_not_at_all(small, monkeypatch):
    def full_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    small().solve()
    before = saved()
    small().solve()
    assert all(content != before[name] for name, content in saved().items())
    before = saved()
    monkeypatch.setattr(snapshots, "write_solver_state", full_disk)
    with pytest.raises(OSError, match="No space"):
        small().solve()
    assert saved() == before


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("stem", ["backup/m_iter_4", "backup/best", "best"])
def test_a_copied_pair_gives_its_own_weights(stem, form, small):
    settings, suffix = f"max_iter: 4 snapshot_format: {form}", FORMATS[form]
    (first := small(settings)).solve()
    Path("backup").mkdir()
    for kind in ("caffemodel", "solverstate"):
        shutil.copy(f"m_iter_4.{kind}{suffix}", f"{stem}.{kind}{suffix}")
    small(settings).solve()
    (resumed := small(settings)).restore(f"{stem}.solverstate{suffix}")
    np.testing.assert_equal(parameters(resumed.net), parameters(first.net))

    Path(f"{stem}.caffemodel{suffix}").unlink()
    with pytest.raises(WeightsError, match="go with another state"):
        resumed.restore(f"{stem}.solverstate{suffix}")


def test_a_state_may_be_pointed_at_other_weights(small):
    small().solve()
    (pruned := small().net).save("pruned.caffemodel")
    state = replace(read_solver_state("m_iter_4.solverstate"), learned_net="pruned.caffemodel")
    write_solver_state("m_iter_4.solverstate", state, as_hdf5=False)
    (resumed := small()).restore("m_iter_4.solverstate")
    np.testing.assert_equal(parameters(resumed.net), parameters(pruned))


def test_weights_that_a_script_copied_in_are_spared(small):
    small().solve()
    before, solver = saved(), small()
    solver.net.copy_from("m_iter_4.caffemodel")
    with pytest.raises(UsageError, match="would replace m_iter_4.caffemodel"):
        solver.solve()
    assert saved() == before
