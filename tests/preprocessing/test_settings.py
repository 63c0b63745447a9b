"""Where `transform` takes its settings from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeError, CaffeWarning, formats, transform

from ..support.nets import conv, define, inputs, layer, write
from ..support.reference import MODELS, needs_caffe, needs_shared
from ..support.training import ask_caffe

cv2 = pytest.importorskip("cv2")

PIXELS = np.random.default_rng(0).integers(256, size=(3, 7, 8), dtype=np.uint8)
MEAN = np.arange(3 * 7 * 8, dtype=np.float32).reshape(3, 7, 8)
CENTRE = np.s_[:, 1:5, 2:6]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("a.png", PIXELS.transpose(1, 2, 0))
    Path("zoo").mkdir()
    return torchcaffe.load(write(Path("zoo"), inputs(x=(1, 3, 4, 4)), conv(), name="net.prototxt"))


def training(settings, name="train_val", rest="", body=None):
    data = layer("Data", "", "data label", f"transform_param {{ {settings} }} {rest}")
    return write(Path("zoo"), data, body or conv("data"), name=f"{name}.prototxt")


@needs_caffe
@pytest.mark.slow
def test_a_deploy_net_gets_what_caffe_gave_its_training_net(model, tmp_path):
    Path("list").write_text(f"{tmp_path}/a.png 0\n")
    formats.write_blob("mean", MEAN[None])
    formats.write_blob("grey", MEAN[None, :1])
    cases = [
        (3, 4, f'crop_size: 4 mean_file: "{tmp_path}/mean" scale: 0.017', ""),
        (1, 4, f'crop_size: 4 mean_file: "{tmp_path}/grey"', "is_color: false"),
        (3, 4, "crop_size: 4 mean_value: [104, 117, 123]", ""),
        (3, 3, "crop_size: 3 mean_value: 1.5", "new_height: 4 new_width: 13"),
        (1, 5, "scale: 0.00390625", "is_color: false new_height: 5 new_width: 5"),
    ]
    ours, jobs = [], []
    for index, (channels, side, settings, reading) in enumerate(cases):
        (folder := tmp_path / str(index)).mkdir()
        source = f'image_data_param {{ source: "{tmp_path}/list" batch_size: 1 {reading} }}'
        data = f"transform_param {{ {settings} }} {source} phase: TEST"
        parts = layer("ImageData", "", "data label", data), layer("Power", "data")
        jobs.append({"prototxt": write(folder, *parts, name="val.prototxt"), "batches": 1})
        deploy = write(folder, inputs(x=(1, channels, side, side)), layer("Power"))
        ours.append(transform(torchcaffe.load(deploy))(["a.png"]))
    for got, recording in zip(ours, ask_caffe(tmp_path, *jobs), strict=True):
        np.testing.assert_array_equal(got, recording["0/y"])


def test_the_training_file_serves_every_form_of_the_model(model, monkeypatch):
    formats.write_blob("zoo/mean.binaryproto", MEAN[None])
    path = training('crop_size: 4 scale: 2 mean_file: "/elsewhere/mean.binaryproto"')
    headed = torchcaffe.load("zoo/net.prototxt", num_outputs={"y": 5})
    copies = torchcaffe.optimize(model), torchcaffe.to_torch(model)
    for form in model, *copies, headed, "zoo/net.prototxt", path:
        np.testing.assert_array_equal(transform(form)("a.png"), (PIXELS - MEAN)[CENTRE] * 2)
    np.testing.assert_array_equal(transform(model, 1, 3)("a.png"), (PIXELS[CENTRE] - 1.0) * 3)
    larger = transform(model, resize=False)(torch.zeros(3, 9, 9))
    np.testing.assert_array_equal(larger[:, 0, 0], -2 * MEAN.mean((1, 2)))
    monkeypatch.chdir("zoo")
    assert transform(model).scale == 2


def test_the_test_phase_counts(model):
    phases = [
        layer("Data", "", "data", f"transform_param {{ scale: {x} }} include {{ phase: {phase} }}")
        for x, phase in ((2, "TRAIN"), (3, "TEST"))
    ]
    write(Path("zoo"), *phases, conv("data"), name="both.prototxt")
    assert transform(model).scale == 3


def test_other_nets_and_broken_files_beside_it_are_passed_over(model):
    other = training("scale: 2", body=conv("data", settings="num_output: 7 kernel_size: 3"))
    Path("zoo/broken.prototxt").write_bytes(b"transform_param { \xff")
    Path("zoo/folder.prototxt").mkdir()
    Path("zoo/mean.binaryproto").touch()
    with pytest.warns(CaffeWarning, match="no file tells the mean.*104,117,123.*mean.binaryproto"):
        assert transform(model).scale == 1
    assert transform(model, train_val=other).scale == 2


def test_training_files_that_disagree_are_not_used(model):
    training("scale: 2")
    training("scale: 2 mirror: true", "train")
    assert transform(model).scale == 2
    assert transform(model, train_val=False).scale == 1
    training("scale: 3", "retrain")
    with pytest.warns(CaffeWarning, match="'retrain.prototxt'.*differently"):
        assert transform(model, 0).scale == 1


def test_a_mean_file_that_is_missing(model):
    path = training('mean_file: "mine"')
    with pytest.warns(CaffeWarning, match="mine, which is not here, so none"):
        transform(model)
    with pytest.raises(FileNotFoundError, match="train_val.prototxt.*104,117,123"):
        transform(model, train_val=path)
    source = 'data_param { source: "examples/cifar10/cifar10_test_lmdb" }'
    training('mean_file: "examples/cifar10/mean.binaryproto" crop_size: 4', rest=source)
    with pytest.warns(CaffeWarning, match="CIFAR-10's usual mean stands in"):
        got = transform(model)("a.png")
    want = PIXELS[CENTRE][::-1] - np.reshape([125.3, 123.0, 113.9], (3, 1, 1))
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    ["no_such_field: 1", "resize_param { resize_mode: FIT_SMALL_SIZE height: 4 width: 4 }"],
)
def test_settings_that_are_not_followed_are_told(model, settings):
    path = training(settings)
    with pytest.warns(CaffeWarning, match="no_such_field|FIT_SMALL_SIZE"):
        transform(model)
    with pytest.raises(torchcaffe.UnsupportedError):
        transform(model, train_val=path)


def test_a_photo_is_shrunk_before_a_crop_of_unknown_origin(model):
    training("crop_size: 4")
    photo = np.zeros((40, 40, 3), np.uint8)
    photo[:10] = 255  # which a crop at the photo's own size would miss
    assert transform(model)(photo)[:, 0].min() > 200
    assert transform(model)(photo[:2, :3].transpose(2, 0, 1)).shape == (3, 4, 4)


def test_means_of_any_form(model):
    np.save("chw.npy", MEAN)
    np.save("hwc.npy", MEAN.transpose(1, 2, 0))
    formats.write_blob("blob", MEAN[None])
    picture = torch.zeros(3, 4, 4)
    for mean in "chw.npy", "hwc.npy", Path("blob"), MEAN[None], torch.from_numpy(MEAN):
        np.testing.assert_array_equal(transform(model, mean)(picture), -MEAN[CENTRE])
    np.testing.assert_array_equal(
        transform(model, "blob", crop=4)("a.png"), (PIXELS - MEAN)[CENTRE]
    )


def test_the_input_that_takes_pictures_is_found():
    shapes = {"label": (1, 1, 1, 1), "info": (1, 3), "x": (1, 3, 4, 5), "mask": (1, 1, 2, 2)}
    model = torchcaffe.load(define(inputs(**shapes), conv()))
    assert transform(model, 0)(PIXELS).shape == (3, 4, 5)
    assert transform(model, 0, input_name="mask")(PIXELS).shape == (1, 2, 2)
    with pytest.raises(torchcaffe.UsageError, match="four axes"):
        transform(model, input_name="info")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [1, 2]}, "mean of shape"),
        ({"mean": [1, "a", 3]}, "mean must be"),
        ({"mean": float("nan")}, "mean must be"),
        ({"mean": np.ones((3, 2, 2))}, "one value for each channel, which for this mean is 1,1,1"),
        ({"scale": 0}, "scale must be"),
        ({"channel_order": "grb"}, "'bgr' or 'rgb'"),
        ({"resize": 3}, "too small for the crop"),
        ({"resize": (1, 2, 3)}, "resize must be"),
        ({"resize": False, "crop": 8}, "a.png: a picture of 7x8 is too small"),
        ({"input_range": 0}, "input_range"),
        ({"input_name": "data"}, "the inputs are 'x'"),
        ({"train_val": "zoo/net.prototxt"}, "no data layer"),
    ],
    ids=range(12),
)
def test_wrong_options_are_refused(model, options, message):
    with pytest.raises(CaffeError, match=message):
        transform(model, **{"mean": 0, **options})("a.png")


@needs_shared
@pytest.mark.slow
def test_caffenets_files(tmp_path):
    folder = MODELS / "definitions/caffenet"
    for name in "deploy.prototxt", "train_val.prototxt":
        shutil.copy(folder / name, tmp_path)
    with pytest.warns(CaffeWarning, match="ImageNet's usual mean"):
        assert "cover 256x256 with smoothing, centre 227x227, mean 104,117,123" in repr(
            transform(tmp_path / "deploy.prototxt")
        )
    shutil.copy(
        folder / "imagenet_256x256_mean.binaryproto", tmp_path / "imagenet_mean.binaryproto"
    )
    assert "to 256x256 with smoothing, centre 227x227, mean image" in repr(
        transform(tmp_path / "deploy.prototxt")
    )
