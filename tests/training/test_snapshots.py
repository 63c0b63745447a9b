import errno
import re
import resource
import shutil
import signal

import numpy as np
import pytest

from tests.support.reference import MODELS, needs_caffe, needs_shared
from tests.support.training import (
    SOLVERS,
    ask_caffe,
    assert_follows,
    parameters,
    write_net,
    write_solver,
)
from torchcaffe import FormatError, Solver, UsageError, WeightsError
from torchcaffe.formats import read_weights

FORMATS = {"BINARYPROTO": "", "HDF5": ".h5"}


def resumable(folder, kind="SGD", form="BINARYPROTO", name="solver"):
    """Its data wraps round after 5 iterations, as a snapshot holds no position in the data."""
    write_net(folder, count=40)
    settings = f"snapshot_format: {form} iter_size: 2 weight_decay: 0.01 clip_gradients: 2 "
    settings += f'snapshot_prefix: "{folder / name}"'
    return write_solver(folder, settings, kind, "multistep", name=name)


@needs_caffe
@pytest.mark.parametrize("form", FORMATS)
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
