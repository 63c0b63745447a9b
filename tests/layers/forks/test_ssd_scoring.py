"""DetectionEvaluate, and the files in which DetectionOutput saves its results."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeWarning, FormatError, UsageError
from torchcaffe.layers.forks.detection.ssd.results import writing_results

from ...support import ssd_training_loops as loops
from ...support.nets import define, inputs, layer
from ...support.reference import FULL
from ...support.ssd_nets import detection_net, fields, some_of
from .test_multibox_loss import random_boxes
from .test_ssd_layers import assert_near

RECORDED = sorted((Path(__file__).parents[2] / "cases-ssd/evaluate").glob("*.prototxt"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_the_forks_recordings(path, device):
    with np.load(path.with_suffix(".npz")) as archive:
        case = dict(archive)

    def under(start):
        return {key.removeprefix(start): case[key] for key in case if key.startswith(start)}

    for name, content in under("file/").items():
        content.tofile(name)
    net, model = torchcaffe.Net(path, device=device), torchcaffe.load(path, device=device)
    for step in range(case["steps"]):
        given = {k: torch.tensor(x, device=device) for k, x in under(f"step/{step}/in/").items()}
        for name, values in given.items():
            net.blobs[name].reshape(*values.shape)
        ((name, top),) = net.forward(given).items()
        for got in (top, model(**given)):
            assert_near(got, case[f"step/{step}/data/{name}"])


def evaluator(settings):
    text = inputs(found=(1, 1, 1, 7), truths=(1, 1, 1, 8))
    block = fields({"detection_evaluate_param": settings})
    return torchcaffe.load(define(text, layer("DetectionEvaluate", "found truths", "y", block)))


@pytest.mark.parametrize("seed", range(600 if FULL else 24))
def test_random_settings(seed):
    rng = np.random.default_rng(seed)
    settings = {"num_classes": 3} | some_of(
        rng,
        background_label_id=[0, 2],
        overlap_threshold=[0.125, 0.25],
        evaluate_difficult_gt=[True, False],
        resize_param=[
            {"resize_mode": "WARP", "height": 8, "width": 8},
            {"resize_mode": "FIT_LARGE_SIZE_AND_PAD", "height": 16, "width": 32},
            {"resize_mode": "FIT_SMALL_SIZE", "height_scale": 16, "width_scale": 8},
        ],
    )
    sizes = None
    if seed % 3:
        sizes = rng.integers(3, 20, (4, 2)).tolist()
        Path("sizes").write_text("".join(f"a {height} {width}\n" for height, width in sizes))
        settings["name_size_file"], sizes = '"sizes"', itertools.cycle(sizes)
    labels = [label for label in range(3) if label != settings.get("background_label_id", 0)]
    model, on_grid = evaluator(settings), seed % 3 == 0 and seed % 2
    for _ in range(3):
        found, truths = np.zeros((rng.integers(25), 7), "f"), np.zeros((rng.integers(12), 8), "f")
        for rows in (found, truths):
            rows[:, 0], rows[:, 1] = rng.integers(0, 3, len(rows)), rng.choice(labels, len(rows))
            rows[:, 3:7] = random_boxes(rng, len(rows), on_grid)
        found[:, 2], truths[:, 7] = (
            rng.integers(1, 9, len(found)) / 8,
            rng.random(len(truths)) < 0.3,
        )
        found[::9, 1:], truths[9:10, 0] = -1, -1
        got = model(torch.tensor(found)[None, None], torch.tensor(truths)[None, None])
        assert_near(got, loops.evaluated(found, truths, settings, sizes))


def test_a_background_box_is_refused():
    with pytest.raises(UsageError, match="a truth has class 0, which is the background"):
        evaluator({"num_classes": 2})(-torch.ones(1, 1, 1, 7), torch.zeros(1, 1, 1, 8))


def test_a_name_size_file_that_is_missing_or_bad():
    with pytest.warns(CaffeWarning, match="name_size_file, 'sizes'"):
        model = evaluator({"num_classes": 2, "name_size_file": '"sizes"'})
    bottoms = -torch.ones(1, 1, 1, 7), -torch.ones(1, 1, 1, 8)
    with pytest.raises(FileNotFoundError, match="get_image_size"):
        model(*bottoms)
    Path("sizes").write_text("a 3 4\nb 3\n")
    with pytest.raises(FormatError, match="sizes:2: give a name"):
        model(*bottoms)


def saving_net(kind, names=("cat", "18"), **others):
    """Two images a batch, and three in the file. Each prior is one class's box."""
    items = enumerate(["none", *names])
    Path("labels").write_text("".join(f'item {{ name: "{n}" label: {i} }}' for i, n in items))
    Path("sizes").write_bytes(b"\xef\xbb\xbf007 100 200\r\nb 10 20\r\n9 50 30\r\n\r\n")
    save = {"output_directory": "out/a", "output_name_prefix": "det_", "output_format": kind}
    save |= {"label_map_file": "labels", "name_size_file": "sizes"} | others
    save = {name: f'"{x}"' if isinstance(x, str) else x for name, x in save.items()}
    corners = [0.1234, 0.259, 0.5, 0.757, 0.6, -0.1, 1.2, 0.5]
    given = {
        "loc": np.zeros((2, 8), "f"),
        "conf": np.float32([[0, 0.9, 0, 0, 0, 1 / 3], [0] * 6]),
        "priors": np.float32([[corners, [0.1] * 8]]),
    }
    settings = {"num_classes": 3, "confidence_threshold": 0.1, "save_output_param": save}
    net = torchcaffe.Net(define(detection_net(given, settings)))
    return lambda: net.forward(given)


def written():
    return {path.name: path.read_text() for path in Path("out/a").iterdir()}


def test_voc_files_are_written_only_when_asked_and_after_every_image():
    forward = saving_net("VOC")
    for _ in range(3):
        forward()
    with writing_results():
        forward()
    assert not Path("out").exists()
    with writing_results():
        forward()
    # The first box is 75.32 by 49.8 pixels, from (24.68, 25.9). Each of those is truncated.
    assert written() == {
        "det_cat.txt": "007 0.9 24 25 99 74\n9 0.9 3 12 14 36\n",
        "det_18.txt": "007 0.333333 120 0 200 50\n9 0.333333 18 0 30 25\n",
    }


def test_ilsvrc_and_coco_files():
    with writing_results():
        saving_net("ILSVRC", num_test_image=2)()
        saving_net("COCO", num_test_image=2)()
    assert written()["det_.txt"] == "007 1 0.9 24 25 99 74\n007 2 0.333333 120 0 200 50\n"
    rows = [("cat", [24.68, 25.9, 75.32, 49.8], 0.9), (18, [120, 0, 80, 50], 1 / 3)]
    assert json.loads(written()["det_.json"]) == [
        {"image_id": 7, "category_id": name, "bbox": box, "score": pytest.approx(score)}
        for name, box, score in rows
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"output_name_prefix": "../"}, "would not be in out/a"),
        ({"output_name_prefix": "", "names": ["../../cat", "dog"]}, "would not be in out/a"),
        ({"names": ["cat"]}, "labels has no label 2"),
        ({"num_test_image": 4}, "num_test_image must be 1 to the 3"),
    ],
)
def test_what_cannot_be_saved_writes_nothing(settings, words):
    forward = saving_net("VOC", **{"num_test_image": 2} | settings)
    with writing_results(), pytest.raises(UsageError, match=words):
        forward()
    assert sorted(path.name for path in Path().iterdir()) == ["labels", "sizes"]
