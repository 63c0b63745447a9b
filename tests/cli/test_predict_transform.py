"""`predict` on a net with a data layer prepares its input as that layer would."""

from pathlib import Path

import numpy as np
import pytest

import torchcaffe
from torchcaffe import formats

from ..support.nets import define, inputs, layer, write
from ..support.reference import needs_caffe
from ..support.training import ask_caffe

cv2 = pytest.importorskip("cv2")

PIXELS = np.random.default_rng(0).integers(256, size=(3, 7, 8), dtype=np.uint8)
MEAN = np.arange(3 * 7 * 8, dtype=np.float32).reshape(3, 7, 8)
CENTRE = np.s_[:, 1:5, 2:6]


@pytest.fixture
def predict(run, tmp_path):
    """Gives the blob that the net's first layer receives."""
    cv2.imwrite("a.png", PIXELS.transpose(1, 2, 0))
    np.save("a.npy", PIXELS)
    formats.write_blob("mean", MEAN[None])
    torchcaffe.Net(define(inputs(x=(1, 3, 1, 1)), layer("Bias"))).save("w")

    def call(settings, options="a.png", size="4,4", kind="Data", expect=0):
        write(tmp_path, layer(kind, "", "x label", settings), layer("Bias"))
        shape = f"--input-shape x=1,3,{size}"
        said = run(f"predict net.prototxt w {options} {shape} --blob y -o y.npy", expect)
        return said if expect else np.load("y.npy")[0]

    return call


@needs_caffe
@pytest.mark.slow
def test_images_are_prepared_as_caffes_image_data_does(predict, tmp_path):
    Path("list").write_text(f"{tmp_path}/a.png 0\n")
    cases = [
        ("mean_value: [10, 20, 30] scale: 0.25", "", "7,8"),
        ("crop_size: 4 mean_value: 100", "", "4,4"),
        (f'crop_size: 4 mean_file: "{tmp_path}/mean" scale: 2', "", "4,4"),
        ("crop_size: 3 scale: 0.5", "new_height: 14 new_width: 4", "3,3"),
    ]
    ours, jobs = [], []
    for index, (transform, resize, size) in enumerate(cases):
        settings = f"transform_param {{ {transform} }} "
        settings += f'image_data_param {{ source: "{tmp_path}/list" batch_size: 1 {resize} }}'
        ours.append(predict(settings, size=size, kind="ImageData"))
        text = layer("ImageData", "", "x label", f"{settings} phase: TEST")
        jobs.append({"prototxt": write(tmp_path, text, name=f"{index}.prototxt"), "batches": 1})
    for got, recording in zip(ours, ask_caffe(tmp_path, *jobs), strict=True):
        np.testing.assert_array_equal(got, recording["0/x"][0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("a.png", (PIXELS - MEAN)[CENTRE] / 2),
        ("a.npy", (PIXELS - MEAN)[CENTRE] / 2),
        ("cropped.npy", (PIXELS - MEAN)[CENTRE] / 2),
        ("large.png", (PIXELS - MEAN)[CENTRE] / 2),  # it is resized to the mean
        ("a.png --scale 3", (PIXELS - MEAN)[CENTRE] * 3),
        ("a.png --mean 0", PIXELS[CENTRE] / 2),
        ("a.npy --no-transform", PIXELS),
    ],
    ids=range(7),
)
def test_options_replace_their_part_of_the_transform(predict, options, expected):
    np.save("cropped.npy", PIXELS[CENTRE])
    cv2.imwrite("large.png", PIXELS.repeat(2, 1).repeat(2, 2).transpose(1, 2, 0))
    settings = 'transform_param { crop_size: 4 mean_file: "mean" scale: 0.5 mirror: true }'
    np.testing.assert_array_equal(predict(settings, options), expected)


def test_the_data_layer_of_the_phase_counts_and_old_syntax_too(predict, run, tmp_path):
    old = 'layers {{ type: DATA top: "x" data_param {{ scale: {} }} include {{ phase: {} }} }}'
    last = 'layers { name: "abs" type: ABSVAL bottom: "x" top: "y" }'
    write(tmp_path, old.format(2, "TRAIN"), old.format(3, "TEST"), last)
    for phase, factor in (("train", 2.0), ("test", 3.0)):
        run(f"predict net.prototxt w a.npy --input-shape x=1,3,7,8 --phase {phase} -o y.npy")
        np.testing.assert_array_equal(np.load("y.npy")[0], PIXELS * factor)


def test_a_window_is_warped_and_has_its_own_scale(predict):
    settings = "transform_param { crop_size: 4 mean_value: 1 scale: 9 } window_data_param {}"
    warped = cv2.resize(PIXELS.transpose(1, 2, 0), (4, 4)).transpose(2, 0, 1)
    np.testing.assert_array_equal(predict(settings, kind="WindowData"), warped - 1.0)


def test_what_cannot_be_prepared_is_refused(predict):
    absent = 'transform_param { mean_file: "absent" }'
    assert "or give --mean" in predict(absent, expect=1)
    assert predict(absent, "a.npy --mean 1").min() == PIXELS.min() - 1.0
    assert "too small" in predict("transform_param { crop_size: 8 }", size="8,8", expect=1)
    np.save("y.npy", MEAN)
    assert "also an input" in predict('transform_param { mean_file: "y.npy" }', expect=1)
