"""docs/ssd.md, from the drawn pictures to a trained detector, with a shorter training."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcaffe

from .support.reference import MODELS, ROOT, needs_opencv4, needs_shared, run_opencv4_python

STEPS = 300


def boxes_in(text):
    """Rows of a score, four corners and a class."""
    return np.array(re.findall(r"^ +([\d.]+)" + r" +(-?\d+)" * 5, text, re.M), float)


@needs_opencv4
def test_the_page_trains_a_detector_that_opencv_runs(run, tmp_path, monkeypatch, caplog):
    pytest.importorskip("lmdb")
    shutil.copytree(ROOT / "examples/ssd_shapes", tmp_path, dirs_exist_ok=True)
    page = (ROOT / "docs/ssd.md").read_text("utf-8").replace("iter_1000", f"iter_{STEPS}")
    solver = Path("solver.prototxt")
    solver.write_text(solver.read_text().replace("max_iter: 1000", f"max_iter: {STEPS}"))

    printed = {}
    for program, words in re.findall(r"^(python|torchcaffe) (.+)", page, re.M):
        if program == "python":
            monkeypatch.setattr("sys.argv", [words])
            runpy.run_path(words, run_name="__main__")
        else:
            printed[words.split()[0]] = run(words)
    assert float(re.findall(r"detection_eval = ([\d.]+)", printed["test"] + caplog.text)[-1]) > 0.9

    weights = f"shapes_iter_{STEPS}.caffemodel"
    theirs = run_opencv4_python("opencv_boxes.py", weights, "data/test/0000.jpg").stdout
    assert len(boxes_in(theirs))
    np.testing.assert_allclose(boxes_in(printed["predict"]), boxes_in(theirs), rtol=0, atol=1e-4)

    scope = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
    assert scope["rows"].shape[1] == 7
    before = torchcaffe.load("deploy.prototxt", weights).parameters()
    assert not torch.equal(next(scope["detector"].parameters()), next(before))


@needs_shared
def test_a_public_detector_is_fine_tuned_by_its_own_files(run):
    """YuFaceDetectNet learns that the astronaut's face is a box that is somewhat wider."""
    pytest.importorskip("lmdb")
    changes = {"GPU": "CPU", "200000": "8", "batch_size: 16": "batch_size: 2"}
    changes["base_lr: 0.001"] = "base_lr: 0.0001 random_seed: 1"
    for file in (MODELS / "definitions/yufacedetect").glob("*.prototxt"):
        text = file.read_text().replace("../FACE/lmdb/FACE_trainval_lmdb/", "db")
        for old, new in changes.items():
            text = text.replace(old, new)
        Path(file.name).write_text(re.sub(r"label_map_file: .*", "", text))
    Path("models").mkdir()
    shutil.copy(MODELS / "images/astronaut.png", "face.png")
    height, width = pytest.importorskip("cv2").imread("face.png").shape[:2]
    wanted = np.array([0.32, 0.10, 0.56, 0.34]) * [width, height, width, height]
    Path("face.txt").write_text(" ".join(map(str, [1, *wanted.astype(int)])))
    Path("list.txt").write_text("face.png face.txt\n")
    run("convert_annoset --anno_type=detection --label_type=txt --encode_type=png ./ list.txt db")

    stem = MODELS / "trained/yufacedetect-v1/yufacedetectnet-open-v1"
    run(f"train -solver {stem.name}.solver.prototxt -weights {stem}.caffemodel")
    before, after = (
        boxes_in(run(f"predict {stem}.prototxt {weights} face.png --mean 104,117,123"))[0]
        for weights in (f"{stem}.caffemodel", f"models/{stem.name}_iter_8.caffemodel")
    )
    assert after[0] > 0.9
    assert np.abs(after[1:5] - wanted).sum() < np.abs(before[1:5] - wanted).sum()
