"""The two layers named VideoData. Each frame's pixels tell its number."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.nets import define, fc, layer, write
from torchcaffe import CaffeError, Net, Solver

cv2 = pytest.importorskip("cv2")

FRAMES = 12
RAMP = np.arange(8 * 12, dtype=np.uint8).reshape(8, 12)


@pytest.fixture(autouse=True)
def videos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for video in range(2):
        Path(f"v{video}").mkdir()
        for number in range(1, FRAMES + 1):
            grey = RAMP + number + 20 * video
            colour = np.dstack([grey, grey + 50, grey + 100])
            pictures = {f"image_{number:04}": colour, f"{number:06}": colour}
            pictures |= {f"flow_x_{number:04}": grey, f"flow_y_{number:04}": grey + 100}
            for name, pixels in pictures.items():  # OpenCV goes by the content, which is lossless
                Path(f"v{video}/{name}.jpg").write_bytes(cv2.imencode(".png", pixels)[1])
    Path("list.txt").write_text(f"v0 {FRAMES} 1\nv1 {FRAMES} 0\n")


def source(settings, transform=""):
    block = f'video_data_param {{ source: "list.txt" batch_size: 2 {settings} }}'
    return layer("VideoData", "", "data label", f"{block} transform_param {{ {transform} }}")


def planes(values):
    return RAMP + np.array(values, float)[..., None, None]


def clips(text, phase="train", batches=40):
    net = Net(define(text), phase=phase)
    return [net.forward()["data"][0].numpy().copy() for _ in range(batches)]


def test_a_test_net_takes_the_middle_of_each_segment():
    text = source("modality: RGB num_segments: 3 new_length: 2", "mean_value: [1, 2, 3]")
    tops = Net(define(text)).forward()
    first = [n + colour for n in (2, 3, 6, 7, 10, 11) for colour in (-1, 48, 97)]
    np.testing.assert_array_equal(tops["data"], planes([first, np.add(first, 20)]))
    assert tops["label"].tolist() == [[[[1]]], [[[0]]]]


def test_training_draws_every_snippet_that_lies_in_its_segment():
    text = source("modality: RGB num_segments: 2 new_length: 4")
    starts = {tuple(clip[::12, 0, 0]) for clip in clips(text, batches=80)}
    assert starts == {(a, b) for a in (1, 2, 3) for b in (7, 8, 9)}


def test_segments_that_are_too_short_all_start_at_the_first_frame():
    (clip,) = clips(source("modality: RGB num_segments: 3 new_length: 5"), batches=1)
    assert clip[::3, 0, 0].tolist() == [1, 2, 3, 4, 5] * 3


def test_a_mirrored_flow_points_the_other_way():
    text = source("modality: FLOW new_length: 2", "mirror: true is_flow: true mean_value: 128")
    plain = planes([6, 106, 7, 107])
    mirrored = np.stack([255 - plain[0], plain[1], 255 - plain[2], plain[3]])[..., ::-1]
    want = {np.float32(clip - 128).tobytes() for clip in (plain, mirrored)}
    assert {clip.tobytes() for clip in clips(text, "test")} == want


def test_fixed_crops_are_the_corners_and_the_centre():
    text = source(f"modality: RGB new_length: {FRAMES}", "crop_size: 4 fix_crop: true")
    starts = {divmod(int(clip[0, 0, 0]) - 1, 12) for clip in clips(text)}
    assert starts == {(0, 0), (0, 8), (4, 0), (4, 8), (2, 4)}


def test_several_scales_are_cut_out_and_then_resized():
    scales = "multi_scale: true scale_ratios: [1, 0.5] max_distort: 0"
    text = source(f"modality: RGB new_length: {FRAMES}", f"crop_size: 4 {scales}")
    windows = [
        (RAMP + 1)[row : row + side, column : column + side]
        for side in (8, 4)
        for row in range(9 - side)
        for column in range(13 - side)
    ]
    sides = {cv2.resize(window, (4, 4)).tobytes(): len(window) for window in windows}
    assert {sides[np.uint8(clip[0]).tobytes()] for clip in clips(text)} == {8, 4}


def test_eco_puts_frames_inside_channels():
    (clip,) = clips(source("modality: RGB new_length: 2 length_first: true"), "test", 1)
    np.testing.assert_array_equal(clip, planes([6, 7, 56, 57, 106, 107]))


def test_c3d_gives_five_axes_from_the_listed_frame():
    Path("list.txt").write_text("v0 2 5\nv1 4 6\n")
    tops = Net(define(source("use_image: true new_length: 3 sampling_rate: 2"))).forward()
    want = [
        [[n + c for n in numbers] for c in (0, 50, 100)] for numbers in ((2, 4, 6), (24, 26, 28))
    ]
    np.testing.assert_array_equal(tops["data"], planes(want))
    assert tops["label"].tolist() == [5, 6]


def test_c3d_reads_a_video_file():
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (16, 16))
    for number in range(8):
        writer.write(np.full((16, 16, 3), 30 * number, np.uint8))
    writer.release()
    Path("list.txt").write_text("clip.avi 2 0\n")
    (clip,) = clips(source("use_image: false new_length: 3 sampling_rate: 2"), batches=1)
    assert (clip.mean((0, 2, 3)) / 30).round().tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("settings", "line", "message"),
    [
        ("new_length: 1", "v0 12 0", "forks differ"),
        ("modality: RGB use_image: true", "v0 12 0", "mixes"),
        ('modality: RGB name_pattern: "%s%n"', "v0 12 0", "name_pattern"),
        ("modality: RGB", "v0 12", "list.txt:1"),
        ("modality: RGB", "v0 99 0", "image_0050.jpg"),
    ],
)
def test_what_cannot_be_read_is_named(settings, line, message):
    Path("list.txt").write_text(line)
    with pytest.raises((CaffeError, FileNotFoundError), match=message):
        Net(define(source(settings)))


def test_a_solver_tells_the_videos_apart(tmp_path):
    text = source("modality: RGB num_segments: 2 shuffle: true", "mean_value: [64, 114, 164]")
    text += layer("Pooling", "data", "means", "pooling_param { pool: AVE global_pooling: true }")
    write(tmp_path, text, fc("means"), layer("SoftmaxWithLoss", "y label", "loss"))
    settings = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" solver_mode: CPU'
    solver = Solver(write(tmp_path, settings, name="solver.prototxt"))
    solver.step(50)
    blobs = solver.net.blobs
    assert blobs["y"].data.argmax(1).tolist() == blobs["label"].data.flatten().tolist()
