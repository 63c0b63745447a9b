"""The public SSD models, and the example that runs one."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import dnn, formats

from ..support.opencv_judge import ask_opencv4
from ..support.opencv_scripts import forward
from ..support.recording import as_dict, relative_error
from ..support.reference import (
    FULL,
    MODELS,
    ROOT,
    full_only,
    listed_shapes,
    model_files,
    model_rows,
    needs_opencv4,
    needs_shared,
    run_opencv4_python,
)
from ..support.ssd_loops import decoded, overlap
from ..support.ssd_nets import in_ssd_order, write_random_weights

cv2 = pytest.importorskip("cv2")
pytestmark = [needs_shared, pytest.mark.slow]

ROWS = {row["name"]: row for row in model_rows()}
DETECTORS = [
    name
    for name, row in ROWS.items()
    if "Permute" in row.get("layer_types_outside_bvlc", "")
    and row["reference"] == "opencv4"
    and (FULL or name not in ("ssd300/deploy", "mobilenet-ssd/deploy"))
]
ASTRONAUT = MODELS / "images/astronaut.png"
FACE = (0.35, 0.10, 0.53, 0.34)  # as the models' index has it


def astronaut_for(row):
    ((name, shape),) = listed_shapes(row).items()
    picture, size = cv2.imread(str(ASTRONAUT)), shape[:1:-1]
    if "-1..1" in row["input"]:
        return {name: cv2.dnn.blobFromImage(picture, 1 / 128, size, (127,) * 3, True)}
    return {name: cv2.dnn.blobFromImage(picture, 1, size, (104, 117, 123))}


def assert_same_detections(got, want):
    """Rows whose scores are within rounding of each other may have changed places."""
    assert got.shape == want.shape
    got, want = got[0, 0], want[0, 0]
    gaps = np.abs(got[:, None] - want).max(2)
    assert max(gaps.min(0).max(), gaps.min(1).max()) <= 1e-4
    assert np.abs(got[:, 2] - want[:, 2]).max() <= 1e-4
    return gaps.min(0).max()


def with_whole_sizes(prototxt, folder):
    """The fork truncates PriorBox's sizes, and OpenCV does not."""
    net = formats.read_definition(prototxt).message
    for layer in (layer for layer in net.layer if layer.type == "PriorBox"):
        for sizes in (layer.prior_box_param.min_size, layer.prior_box_param.max_size):
            sizes[:] = [int(size) for size in sizes]
    formats.write_definition(folder / "whole.prototxt", net)
    return folder / "whole.prototxt"


@needs_opencv4
@pytest.mark.parametrize("name", DETECTORS)
def test_dnn_and_the_module_match_opencv(name, scratch, record_property):
    (prototxt, weights), given = model_files(ROWS[name]), astronaut_for(ROWS[name])
    peak = max(np.abs(values).max() for values in given.values())
    weights = weights or write_random_weights(prototxt, scratch / "drawn.caffemodel", float(peak))
    layers = formats.read_definition(prototxt).message.layer
    tops = {"scores", "boxes"} if "ultraface" in name else {*layers[-1].bottom, *layers[-1].top}
    makers = {top: layer.name for layer in layers for top in layer.top if top in tops}
    makers.pop("data", None)
    sources = [(prototxt, weights), (with_whole_sizes(prototxt, scratch), weights)]
    calls = [(forward, source, given, list(makers.values())) for source in sources]
    as_written, as_in_fork = ask_opencv4(scratch, calls)

    model = torchcaffe.load(prototxt, weights, outputs=list(makers), strict=True)
    with torch.no_grad():
        from_module = [top.numpy() for top in as_dict(model, model(**given)).values()]
    pairs = list(zip(forward(dnn, *calls[0][1:]), as_written, strict=True))
    for got, want in zip(from_module, as_in_fork, strict=True):
        if got.ndim == 4:
            got, want = got[:, :, got[0, 0, :, 1] >= 0], in_ssd_order(want)
        pairs += [(got, want)] if want.size or got.size else []
    errors = [(assert_same_detections if a.ndim == 4 else relative_error)(a, b) for a, b in pairs]
    record_property("relative_error", float(max(errors)))
    assert max(errors) <= 1e-4


@pytest.mark.parametrize("name", ["yufacedetect-v1", "yufacedetect-v2"])
def test_ssd_finds_the_face(name, device):
    net = torchcaffe.Net(*model_files(ROWS[name]), device=device)
    (found,) = net.forward(astronaut_for(ROWS[name])).values()
    (face,) = [row[3:] for row in found[0, 0].tolist() if row[2] > 0.9]
    assert overlap(face, FACE) > 0.8


@pytest.mark.parametrize("name", ["ultraface-rfb320", "ultraface-slim320"])
def test_ultraface_finds_the_face(name):
    """These leave the decoding to their user."""
    sides = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
    priors = [
        np.add.outer([-side / 2, side / 2], [(x + 0.5) * step, (y + 0.5) * step]) / (320, 240)
        for step in sides
        for y, x in np.ndindex(-(-240 // step), 320 // step)
        for side in sides[step]
    ]
    results = torchcaffe.Net(*model_files(ROWS[name])).forward(astronaut_for(ROWS[name]))
    score, best = results["scores"][0, :, 1].max(0)
    delta = results["boxes"][0, best].numpy() * (0.1, 0.1, 0.2, 0.2)
    assert score > 0.9
    assert overlap(decoded(priors[best].ravel(), delta, "CENTER_SIZE"), FACE) > 0.6


def test_faceboxes_has_its_published_number_of_priors():
    model = torchcaffe.load(model_files(ROWS["faceboxes/deploy"])[0], outputs="mbox_priorbox")
    assert model(torch.zeros(1, 3, 1024, 1024)).shape == (1, 2, 4 * 21_824)


@needs_opencv4
@pytest.mark.skipif(hasattr(cv2.dnn, "readNetFromDarknet"), reason="needs OpenCV 5")
@full_only
def test_the_example_draws_on_opencv_5_what_it_drew_on_opencv_4(tmp_path):
    example = ROOT / "examples/detect_faces.py"
    lines = example.read_text(encoding="utf-8").splitlines(keepends=True)
    original = tmp_path / "original.py"
    original.write_text("".join(line for line in lines if "torchcaffe.dnn" not in line))
    arguments = [*model_files(ROWS["yufacedetect-v1"]), ASTRONAUT]
    options = ["--size", "256", "256", "--confidence", "0.3"]
    want = run_opencv4_python(original, *arguments, tmp_path / "4.png", *options).stdout
    command = [sys.executable, example, *arguments, tmp_path / "5.png", *options]
    assert subprocess.check_output(command, text=True) == want
    assert overlap(np.array(want.split()[1:5], float) / 512, np.array(FACE)) > 0.7
    old, new = (cv2.imread(str(tmp_path / name)) for name in ("4.png", "5.png"))
    assert (new == old).all()
    assert (new != cv2.imread(str(ASTRONAUT))).any()
