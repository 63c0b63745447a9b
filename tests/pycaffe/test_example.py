"""The script that trained the example model, run on our `caffe`."""

import gzip
import runpy
import shutil

import numpy as np
import pytest

from ..support.reference import ROOT


@pytest.mark.slow
def test_it_learns_to_tell_stripes_apart(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples/fashion_mnist", tmp_path, dirs_exist_ok=True)
    solver = tmp_path / "solver.prototxt"
    solver.write_text(solver.read_text().replace("max_iter: 6000", "max_iter: 80"))
    labels, images = np.arange(100, dtype=np.uint8) % 2, np.zeros((100, 28, 28), np.uint8)
    images[labels == 0, ::2] = images[labels == 1, :, ::2] = 255
    for split in ("train", "t10k"):
        for name, header, values in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + values.tobytes())
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py", str(tmp_path)])
    runpy.run_path("train.py", run_name="__main__")
    assert capsys.readouterr().out == "test accuracy: 1.0000\n"
