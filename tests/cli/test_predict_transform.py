"""`predict` on a net with a data layer prepares its input as that layer would."""

from pathlib import Path

import numpy as np
import pytest

import torchcaffe
from torchcaffe import formats

from ..support.nets import define, inputs, layer, write
from ..support.reference import MODELS, needs_caffe, needs_shared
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
        ("large.png --no-antialias", (PIXELS - MEAN)[CENTRE] / 2),  # it is resized to the mean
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


@pytest.fixture
def deployed(run, tmp_path):
    """Gives what predict said and the blob, for a deploy file whose y is its input."""
    cv2.imwrite("a.png", PIXELS.transpose(1, 2, 0))
    torchcaffe.Net(write(tmp_path, inputs(x=(1, 3, 4, 4)), layer("Bias"))).save("w")

    def call(options):
        said = run(f"predict net.prototxt w {options} -o y.npy")
        return said, np.load("y.npy")[0]

    return call


def test_an_unknown_mean_is_told_with_the_usual_one(deployed):
    said = deployed("a.png")[0]
    assert "no file tells the mean" in said and "104,117,123" in said
    assert "warning" not in deployed("a.png --mean 0")[0]


def test_a_training_file_beside_the_model_prepares_images_but_no_arrays(deployed, tmp_path):
    data = layer("Data", "", "x", "transform_param { crop_size: 4 mean_value: 9 scale: 2 }")
    write(tmp_path, data, layer("Bias"), name="train_val.prototxt")
    said, blob = deployed("a.png")
    np.testing.assert_array_equal(blob, (PIXELS[CENTRE] - 9.0) * 2)
    assert "mean 9, scale 2; by layer 'x' of train_val.prototxt" in said and "warning" not in said
    np.save("a.npy", PIXELS[CENTRE])
    np.testing.assert_array_equal(deployed("a.npy")[1], PIXELS[CENTRE])
    np.testing.assert_array_equal(deployed("a.npy --train-val train_val.prototxt")[1], blob)
    np.testing.assert_array_equal(deployed("a.png --keep-size")[1], (PIXELS - 9.0) * 2)
    np.testing.assert_array_equal(deployed("a.png --keep-size --no-transform")[1], PIXELS)


def test_the_centre_can_be_cropped(deployed):
    cv2.imwrite("wide.png", PIXELS[:, :4].transpose(1, 2, 0))
    np.testing.assert_array_equal(deployed("wide.png --crop")[1], PIXELS[:, :4, 2:6])
    np.testing.assert_array_equal(deployed("a.png --resize 7")[1], PIXELS[CENTRE])
    assert deployed("a.png --resize 5,3")[1].shape == (3, 5, 3)


def test_images_shrink_with_smoothing(deployed):
    cv2.imwrite("lines.png", np.tile(np.uint8([255, 0, 0, 0]), (16, 4)))
    assert deployed("lines.png")[1][0, 1, 1] == pytest.approx(255 / 4)
    assert deployed("lines.png --no-antialias")[1].max() == 0


@needs_shared
@pytest.mark.slow
def test_a_cifar_net_calls_a_cat_no_vehicle(run, tmp_path):
    """Its training file tells that it has a mean, and that it learned from CIFAR's RGB planes."""
    folder = MODELS / "trained/arm-cifar10"
    text = (folder / "cifar10_m4_train_test.prototxt").read_text()
    write(tmp_path, text, name="train_test.prototxt")
    deploy = formats.parse_definition(inputs(data=(1, 3, 32, 32)) + text).message
    del deploy.layer[1:3], deploy.layer[-2:]
    formats.write_definition("deploy.prototxt", deploy)
    Path("w.h5").symlink_to(folder / "cifar10_m4_iter_70000.caffemodel.h5")
    Path("cat.png").symlink_to(MODELS / "images/chelsea.png")
    said = run("predict deploy.prototxt w.h5 cat.png -o y.npy")
    assert set(np.load("y.npy")[0].argsort()[-2:]) == {3, 5}  # cat and dog; raw pixels are a ship
    assert "CIFAR-10's usual mean stands in" in said and "rgb" in said
