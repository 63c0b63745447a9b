"""`predict` on a detector."""

from pathlib import Path

import numpy as np
import pytest

import torchcaffe

from ..support.nets import inputs, layer, write

cv2 = pytest.importorskip("cv2")

LABEL_MAP = """\ufeff# classes\r
item { name: "n2" label: 2 display_name: "chat\\033" }\r
item { name: "none" label: 0 }\r
item { name: "dog" label: 1 }\r
"""


def constant(name, *values):
    """A blob of one row, whatever the picture."""
    blob = f"blobs {{ shape {{ dim: [1, {len(values)}] }} data: {list(values)} }}"
    shape = f"parameter_param {{ shape {{ dim: [1, {len(values)}] }} }}"
    return layer("Parameter", "", name, f"{shape} {blob}")


@pytest.fixture
def detector(run, tmp_path):
    """Finds the middle half of its input: as class 1 with 0.25, and as class 2 with 0.75."""
    cv2.imwrite("a.png", np.zeros((80, 200, 3), np.uint8))
    Path("map").write_text(LABEL_MAP, encoding="utf-8", newline="")

    def call(options, settings="", expect=0):
        found = f"num_classes: 3 code_type: CORNER confidence_threshold: 0.1 {settings}"
        net = write(
            tmp_path,
            inputs(x=(1, 3, 8, 8)),
            layer("Pooling", "x", "cell", "pooling_param { global_pooling: true }"),
            layer("PriorBox", "cell x", "priors", "prior_box_param { min_size: 4 }"),
            constant("loc", 0, 0, 0, 0),
            constant("conf", 0, 0.25, 0.75),
            layer("DetectionOutput", "loc conf priors", "y", f"detection_output_param {{{found}}}"),
        )
        torchcaffe.Net(net).save("w")
        said = run(f"predict net.prototxt w {options} --mean 0", expect)
        return said if expect else [" ".join(line.split()) for line in said.splitlines()[1:-1]]

    return call


def test_boxes_are_printed_in_the_pictures_pixels_with_their_names(detector):
    assert detector("a.png --labels map") == [
        "y: 1 box (left, top, right, bottom, in pixels), and 1 below --threshold 0.5",
        "0.750000 50 20 150 60 2 chat\\x1b",
    ]
    assert detector("a.png --labels map --threshold 0.2")[2] == "0.250000 50 20 150 60 1 dog"
    assert detector("a.png --crop")[1] == "0.750000 80 20 120 60 2"
    assert detector("a.png --transpose")[1] == "0.750000 50 20 150 60 2"
    np.save("a.npy", np.zeros((3, 8, 8)))
    assert detector("a.npy")[1] == "0.750000 0.2500 0.2500 0.7500 0.7500 2"


def test_names_come_from_lines_or_from_the_map_that_the_net_names(detector):
    for lines in "background\ndog\ncat\n", "dog\ncat\n":
        Path("names").write_text(lines)
        assert detector("a.png --labels names")[1].endswith("2 cat")
    named = 'save_output_param { label_map_file: "data/VOC/map" }'
    assert detector("a.png", named)[1].endswith("2 chat\\x1b")


def test_boxes_are_drawn(detector):
    detector("a.png --labels map --draw boxes.png")
    drawn = cv2.imread("boxes.png").any(2)
    assert drawn.shape == (80, 200) and drawn[60, 50:151].all() and drawn[20:61, 150].all()
    assert not drawn[22:59, 52:149].any() and not drawn[62:].any()
    Path("out").mkdir()
    cv2.imwrite("b.jpg", np.zeros((9, 9, 3), np.uint8))
    detector("a.png b.jpg --draw out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.png", "b.jpg"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a.png --draw a.png", "also an input"),
        ("a.png --draw .", "also an input"),
        ("a.png a.png --draw b.png", "takes a folder that exists"),
        ("a.png --draw b.txt", "such as boxes.png"),
        ("a.png --blob cell --draw b.png", "needs boxes"),
        ("a.npy --draw b.png", "needs an image"),
        ("a.png --labels one", "has 1 labels, but layer 'y' has 3 classes"),
        ("a.png --labels cut", "cut: this is not a whole label map"),
    ],
)
def test_mistakes_are_refused(detector, options, message):
    np.save("a.npy", np.zeros((3, 8, 8)))
    Path("one").write_text("dog")
    Path("cut").write_text("item { name:")
    assert message in detector(options, expect=1)
