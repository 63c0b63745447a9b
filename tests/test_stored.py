"""What users stored with a release keeps loading."""

import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import converters

from .stored.checks import CHECKS, HERE, PUBLIC, our_names, scenes  # noqa: F401
from .support.recording import assert_close

RELEASES = sorted(path.parent for path in HERE.glob("*/expected.npz"))
PICKLES = sorted(f"{path.parent.name}/{path.name}" for path in HERE.glob("*/modules.*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, monkeypatch):
    monkeypatch.chdir(request.param)
    return dict(np.load("expected.npz"))


@pytest.mark.parametrize("file", ["net_iter_3.caffemodel", "net_iter_3.caffemodel.h5", "net.pt"])
def test_weights(expected, file):
    if file.endswith(".pt"):
        model = torchcaffe.load("net.prototxt")
        model.load_state_dict(torch.load(file))
    else:
        model = torchcaffe.load("net.prototxt", file, strict=True)
    assert_close(model(expected["data"], expected["label"]), expected["loss"])
    state = converters.to_state_dict("net.prototxt", file)
    torch.testing.assert_close(state, dict(torch.load("net.pt")), rtol=0, atol=0)


@pytest.mark.parametrize("file", ["net_iter_3.solverstate", "net_iter_3.solverstate.h5"])
def test_solver_states(expected, file):
    solver = torchcaffe.Solver("solver.prototxt")
    solver.restore(file)
    for name in solver.net.inputs:
        solver.net.blobs[name].data = expected[name]
    solver.step(1)
    assert solver.iter == 4
    for name, blobs in solver.net.params.items():
        for index, blob in enumerate(blobs):
            assert_close(blob.data, expected[f"{name}/{index}"], name)


def unpickled(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="module", params=PICKLES)
def opened(request, scenes, tmp_path_factory):  # noqa: F811
    path = HERE / request.param
    if path.parent.name == "0.1":
        old, path = path, tmp_path_factory.mktemp("upgraded") / path.name
        assert converters.upgrade(old, path, allow_python=True) == "pickle"
    assert our_names(path.read_bytes()) == PUBLIC
    assert zipfile.is_zipfile(path) == (path.suffix == ".pt")
    contents = unpickled(path)
    assert contents.keys() == CHECKS.keys()
    return contents, pickle.loads(pickle.dumps(contents))


@pytest.mark.parametrize("name", CHECKS)
def test_pickled_modules(opened, name):
    CHECKS[name](opened[0][name])


@pytest.mark.parametrize("name", CHECKS)
def test_pickled_modules_pickle_again(opened, name):
    CHECKS[name](opened[1][name])


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
def test_upgrade_opens_a_pickle_only_if_allowed(run, save):
    with Path("old.pt").open("wb") as file:
        save(Touching(), file)
    assert "--allow-python" in run("upgrade old.pt -o new.pt", expect=1)
    assert [path.name for path in Path().iterdir()] == ["old.pt"]
    assert "wrote new.pt" in run("upgrade old.pt -o new.pt --allow-python")
    assert Path("ran").exists()
    assert Path("new.pt").read_bytes() == Path("old.pt").read_bytes()  # nothing in it was old


def test_upgrade_reads_every_pickle_in_a_file(run, scenes):  # noqa: F811
    Path("old.pkl").write_bytes((HERE / "0.1/modules.pkl").read_bytes() + pickle.dumps("last"))
    run("upgrade old.pkl -o new.pkl --allow-python")
    with Path("new.pkl").open("rb") as file:
        CHECKS["permissive"](pickle.load(file)["permissive"])
        assert pickle.load(file) == "last"


def test_an_optimized_copy_in_torchs_format_before_zip():
    CHECKS["optimized"](unpickled(HERE / "0.2/optimized_before_zip.pt"))


def test_upgrade_reads_torchs_format_before_zip(run):
    shutil.copy(HERE / "0.1/optimized_before_zip.pt", "old.pt")
    run("upgrade old.pt -o new.pt --allow-python")
    CHECKS["optimized"](torch.load("new.pt", weights_only=False))


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [
        (b"\x80\x02cno_such_module\nNet\n.", "new.pt", "no_such_module.*PYTHONPATH"),
        (b"\x80\x02ctorchcaffe.net.net\nNet\n)\x81.", "new.pt", "net.net.Net, but only modules"),
        (pickle.dumps("cut short")[:-4], "new.pt", "old.pt: this pickle is damaged"),
        (pickle.dumps(1), "old.pt", "old.pt"),
        (pickle.dumps(1), "net.prototxt", "of another kind"),
    ],
    ids=["missing_code", "not_a_module", "damaged", "onto_itself", "onto_another_kind"],
)
def test_a_refused_upgrade_changes_no_file(tmp_path, content, output, message):
    files = {"old.pt": content, "new.pt": pickle.dumps("earlier"), "net.prototxt": b"name: 'a'"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(torchcaffe.CaffeError, match=message):
        converters.upgrade(tmp_path / "old.pt", tmp_path / output, allow_python=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
