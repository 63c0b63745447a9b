"""The data layers with a label for each pixel, and the layers that write maps to files."""

import struct
from pathlib import Path

import numpy as np
import pytest

from tests.support.nets import conv, define, inputs, layer, write
from torchcaffe import CaffeError, Net, Solver

cv2 = pytest.importorskip("cv2")

IMAGES = np.random.default_rng(0).integers(256, size=(3, 3, 6, 8), dtype=np.uint8)
MAPS = IMAGES[:, :1]  # so that a crop or a mirror that differs shows


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, (image, labels) in enumerate(zip(IMAGES, MAPS, strict=True)):
        cv2.imwrite(f"{index}.png", image.transpose(1, 2, 0))
        cv2.imwrite(f"{index}_map.png", labels[0])
    Path("list.txt").write_text("".join(f"{i}.png {i}_map.png\n" for i in range(3)))


def source(kind, settings="", transform="", tops="data label"):
    block = f'image_data_param {{ source: "list.txt" batch_size: 3 {settings} }}'
    return layer(kind, "", tops, f"{block} transform_param {{ {transform} }}")


def segments(settings="", transform="", kind="ImageSegData", tops="data label"):
    return source(kind, f"label_type: PIXEL {settings}", transform, tops)


@pytest.mark.parametrize(
    ("settings", "options", "want"),
    [
        ("", ["hed_loss"], MAPS >= 128),
        ("", ["rcf_loss"], np.where(MAPS / 255 > 0.5, 1, MAPS / 255)),
        ("normalize: true", [], MAPS >= 128),
        ("normalize: false", [], MAPS),
    ],
)
def test_each_fork_reads_grey_values_its_own_way(settings, options, want):
    text = source("ImageLabelmapData", settings, "mean_value: 10 scale: 0.5")
    tops = Net(define(text), fork_options=options).forward()
    np.testing.assert_array_equal(tops["data"], (IMAGES - 10.0) * 0.5)
    np.testing.assert_allclose(tops["label"], want, rtol=1e-6)


def test_auto_crop_tells_rcfs_labels_and_nothing_else_is_guessed():
    text = source("ImageLabelmapData")
    with pytest.raises(CaffeError, match="'rcf_loss' or 'hed_loss'"):
        Net(define(text))
    labels = Net(define(text, layer("AutoCrop", "data data"))).forward()["label"]
    np.testing.assert_allclose(labels, np.where(MAPS > 127, 1, MAPS / 255), rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        source("ImageLabelmapData", "normalize: false shuffle: true", "crop_size: 3 mirror: true"),
        segments("shuffle: true", "crop_size: 3 mirror: true"),
        segments("", "crop_height: 2 crop_width: 5 mirror: true"),
    ],
)
def test_a_map_gets_its_images_crop_and_mirror(text):
    net, seen = Net(define(text), phase="train"), set()
    for _ in range(10):
        tops = net.forward()
        np.testing.assert_array_equal(tops["label"], tops["data"][:, :1])
        seen |= {item.numpy().tobytes() for item in tops["label"]}
    assert len(seen) > 15


def test_a_small_image_is_padded_with_the_mean_and_the_ignored_label():
    text = segments("ignore_label: 250", "crop_size: 9 mean_value: 7.5", tops="data label size")
    tops, margins = Net(define(text)).forward(), [(0, 0), (0, 0), (0, 3), (0, 1)]
    np.testing.assert_array_equal(tops["data"], np.pad(IMAGES - 7.5, margins))
    np.testing.assert_array_equal(tops["label"], np.pad(MAPS, margins, constant_values=250))
    assert tops["size"].tolist() == [[[[6, 8]]]] * 3


def test_a_zoom_blends_the_image_but_not_its_labels():
    tops = Net(define(segments("", "crop_height: 12 crop_width: 16 scale_factors: 2"))).forward()
    want = [cv2.resize(image.transpose(1, 2, 0), (16, 12)).transpose(2, 0, 1) for image in IMAGES]
    np.testing.assert_array_equal(tops["data"], want)
    np.testing.assert_array_equal(tops["label"], MAPS.repeat(2, 2).repeat(2, 3))


@pytest.mark.parametrize(
    ("option", "method"),
    [("nearest_labels", cv2.INTER_NEAREST), ("blended_labels", cv2.INTER_LINEAR)],
)
def test_the_user_chooses_how_labels_are_resized(option, method):
    text = define(segments("new_height: 9 new_width: 5"))
    with pytest.raises(CaffeError, match=option):
        Net(text)
    want = [[cv2.resize(labels[0], (5, 9), interpolation=method)] for labels in MAPS]
    np.testing.assert_array_equal(Net(text, fork_options=[option]).forward()["label"], want)


@pytest.mark.parametrize(
    ("kind", "line", "want"), [("IMAGE", "0.png 4", 4), ("NONE", "0.png", 255)]
)
def test_one_label_for_all_pixels(kind, line, want):
    Path("list.txt").write_text(line)
    labels = Net(define(source("ImageSegData", f"label_type: {kind}"))).forward()["label"]
    np.testing.assert_array_equal(labels, np.full((3, 1, 6, 8), want))


def test_a_window_may_reach_beyond_its_image():
    Path("list.txt").write_text("1.png 1_map.png -1 2 3 6\n")
    tops, margins = Net(define(segments(kind="WindowSegData"))).forward(), [(0, 0), (0, 1), (1, 0)]
    np.testing.assert_array_equal(tops["data"][0], np.pad(IMAGES[1, :, 2:, :4], margins))
    want = np.pad(MAPS[1, :, 2:, :4], margins, constant_values=255)
    np.testing.assert_array_equal(tops["label"][0], want)


@pytest.mark.parametrize(
    ("line", "message"),
    [("0.png", r"list.txt:1.*PIXEL"), ("0.png small.png", r"0.png.*small.png"), ("", "empty")],
)
def test_a_bad_list_is_named(line, message):
    cv2.imwrite("small.png", MAPS[0, 0, :2])
    Path("list.txt").write_text(line)
    with pytest.raises(CaffeError, match=message):
        Net(define(segments()))


def test_a_solver_learns_edges_from_a_list(tmp_path):
    text = source("ImageLabelmapData", transform="mean_value: 127.5 scale: 0.01")
    text += conv("data", "y", "num_output: 1 kernel_size: 1")
    write(tmp_path, text, layer("SigmoidCrossEntropyLoss", "y label", "loss"))
    settings = 'net: "net.prototxt" base_lr: 0.2 lr_policy: "fixed" solver_mode: CPU'
    solver = Solver(write(tmp_path, settings, name="solver.prototxt"), fork_options=["hed_loss"])
    solver.step(60)
    assert np.mean((solver.net.blobs["y"].data.numpy() > 0) == (MAPS >= 128)) > 0.9


def test_mat_write_reverses_the_axes_and_takes_names_from_a_list():
    scipy_io = pytest.importorskip("scipy.io")
    settings = 'mat_write_param { prefix: "out_" source: "list.txt" strip: 4 }'
    net = Net(define(inputs(x=IMAGES.shape), layer("MatWrite", "x", "", settings)))
    for forward in range(3):
        net.forward(x=IMAGES / (forward + 1))
    np.testing.assert_array_equal(scipy_io.loadmat("out_1_blob_0.mat")["data"], IMAGES.T / 2)
    with pytest.raises(CaffeError, match="names for only 3"):
        net.forward()


def test_flo_writer_writes_middleburys_format_and_spares_other_files():
    flow = np.float32(IMAGES[:1, :2])

    def run(file):
        writer = layer("FLOWriter", "x", "", f'writer_param {{ file: "{file}" }}')
        Net(define(inputs(x=flow.shape), writer)).forward(x=flow)
        return Path(file).read_bytes()

    assert run("a.flo") == struct.pack("<f2i", 202021.25, 8, 6) + flow[0].T.swapaxes(0, 1).tobytes()
    with pytest.raises(CaffeError, match=r"no \.flo file"):
        run("list.txt")
