"""What the recordings leave out, against OpenCV calls written from the fork's rules."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.annotated import BOX, annotated, annotated_layer, annotated_net, picture, tops
from tests.support.nets import conv, define, layer
from tests.support.training import data_layer, datum, write_database
from torchcaffe import CaffeError, Net
from torchcaffe.data import AnnotatedDataset
from torchcaffe.data.ssd.canvas import Canvas
from torchcaffe.formats import schema, write_blob

cv2 = pytest.importorskip("cv2")
PICTURE = picture()


def jpeg(image, quality=95):
    content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.atleast_3d(cv2.imdecode(content, cv2.IMREAD_UNCHANGED))


def clahe(image):
    y, *others = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2YCrCb))
    return cv2.cvtColor(cv2.merge([cv2.createCLAHE(4).apply(y), *others]), cv2.COLOR_YCrCb2BGR)


def saturated(image):
    h, s, v = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2HSV))
    return cv2.cvtColor(cv2.merge([h, cv2.convertScaleAbs(s, alpha=1.5), v]), cv2.COLOR_HSV2BGR)


PAD = "resize_param {{ resize_mode: FIT_LARGE_SIZE_AND_PAD height: 29 width: 32 pad_mode: {} }}"
SATURATE = "distort_param { saturation_prob: 1 saturation_lower: 1.5 saturation_upper: 1.5 }"
COVER = "resize_param { resize_mode: FIT_SMALL_SIZE height: 10 width: 10 interp_mode: CUBIC }"
STEPS = {
    "noise_param { decolorize: true }": lambda x: cv2.cvtColor(x, cv2.COLOR_BGR2GRAY)[
        ..., None
    ].repeat(3, 2),
    "noise_param { clahe: true }": clahe,
    "noise_param { jpeg: 30 posterize: true }": lambda x: jpeg(x, 30) // 64 * 64 + 32,
    "noise_param { convert_to_hsv: true inverse: true }": lambda x: cv2.cvtColor(
        255 - x, cv2.COLOR_BGR2HSV
    ),
    SATURATE: lambda x: jpeg(saturated(x)),
    PAD.format("MIRRORED"): lambda x: np.pad(x, [(2, 3), (0, 0), (0, 0)], "reflect"),
    PAD.format("REPEAT_NEAREST"): lambda x: np.pad(x, [(2, 3), (0, 0), (0, 0)], "edge"),
    COVER: lambda x: cv2.resize(x, (13, 10), interpolation=cv2.INTER_CUBIC),
    "crop_h: 9 crop_w: 20": lambda x: x[7:16, 6:26],
}


@pytest.mark.parametrize("transform", STEPS)
def test_pixels(transform):
    (image,), _ = tops(annotated_net([annotated(PICTURE)], transform, phase="test"))
    np.testing.assert_array_equal(image, STEPS[transform](PICTURE))


def test_a_grey_picture_takes_every_step():
    transform = (
        "force_gray: true mean_value: 7 expand_param { max_expand_ratio: 2 } "
        "distort_param { hue_prob: 1 hue_delta: 9 brightness_prob: 1 random_order_prob: 1 } "
        "noise_param { decolorize: true gauss_blur: true hist_eq: true clahe: true jpeg: 50 "
        "erode: true saltpepper: true saltpepper_param { fraction: 0.5 value: 255 } } "
    )
    net = annotated_net(
        [annotated(PICTURE)], transform + PAD.format("CONSTANT"), "batch_sampler {}"
    )
    (image,), _ = tops(net)
    assert image.shape == (29, 32, 1)
    assert 0.3 < (image == 255 - 7).mean() < 0.5  # 1 - exp(-0.5), as pixels are drawn again


@pytest.mark.parametrize("channels", [1, 3])
def test_a_canvas_coded_in_parts_is_the_whole_one_coded(channels):
    rng, colour = np.random.default_rng(0), [104.4, 117, 223][:channels]
    for _ in range(30):
        image = picture(*rng.integers(1, 50, 2), channels)
        top, left, bottom, right = rng.integers(90, size=4).tolist()
        whole = cv2.copyMakeBorder(
            image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=colour
        )
        canvas, whole = (
            Canvas(image, whole.shape[:2], top, left, colour).through_jpeg(),
            jpeg(whole),
        )
        np.testing.assert_array_equal(canvas.pixels(), whole)
        window = np.float32([*rng.uniform(0, 0.45, 2), *rng.uniform(0.55, 1, 2)])
        x0, y0, x1, y1 = window * np.float32(whole.shape[1::-1] * 2)
        expected = jpeg(whole[int(y0) :, int(x0) :][: int(y1 - y0), : int(x1 - x0)])
        np.testing.assert_array_equal(canvas.cut(window).through_jpeg().pixels(), expected)


def test_boxes_follow_the_pixels_of_an_unencoded_record():
    image = np.zeros((40, 40, 1), np.uint8)
    image[10:20, 10:30] = 255
    transform = "expand_param { max_expand_ratio: 2 } crop_size: 36 mirror: true"
    images, rows = tops(annotated_net([annotated(image, encoded=False)], transform, batch=30))
    assert set(np.unique(images)) == {0, 32, 255}
    for index, image in enumerate(images):
        ys, xs, _ = np.nonzero(image == 255)
        seen = [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]] if len(xs) else np.empty((0, 4))
        boxes = rows[rows[:, 0] == index, 3:7] * 36
        np.testing.assert_allclose(
            boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) > 0.01], seen, atol=1e-4
        )


@pytest.mark.parametrize(("least", "kept"), [(0.2, [1, 2]), (0.3, [1])])
def test_min_overlap_keeps_boxes_by_their_share_inside(least, kept):
    records = [annotated(picture(32, 32), [BOX, (2, 0.5, 0.5, 1, 1)])]
    transform = f"crop_size: 16 emit_constraint {{ emit_type: MIN_OVERLAP emit_overlap: {least} }}"
    assert tops(annotated_net(records, transform, phase="test"))[1][:, 1].tolist() == kept


@pytest.mark.parametrize(
    ("constraint", "least_area"),
    [
        ("min_sample_coverage: 0.4", 0.4),
        ("min_sample_coverage: 0.4 min_object_coverage: 2", 0.4),  # only the first kind counts
        ("min_object_coverage: 0.999", 0.125 / 0.36 * 0.999),
    ],
)
def test_samplers_meet_their_constraint(constraint, least_area):
    sampler = (
        "batch_sampler { sampler { min_scale: 0.5 max_scale: 0.6 } max_trials: 400 "
        f"sample_constraint {{ {constraint} }} }}"
    )
    net = annotated_net(
        [annotated(PICTURE)], "resize_param { height: 4 width: 4 }", sampler, batch=9
    )
    rows = tops(net)[1]
    assert len(rows) == 9
    assert ((rows[:, 5] - rows[:, 3]) * (rows[:, 6] - rows[:, 4]) >= least_area - 1e-5).all()


def test_height_scale_and_width_scale_are_the_unit_of_boxes():
    fit = "resize_mode: FIT_SMALL_SIZE height: 12 width: 12 height_scale: 6 width_scale: 4"
    _, rows = tops(annotated_net([annotated(PICTURE)], f"resize_param {{ {fit} }}"))
    np.testing.assert_allclose(rows[0, 3:7], np.multiply(BOX[1:], [4, 2, 4, 2]), rtol=1e-6)


def test_faceboxes_samples_squares_and_drops_small_boxes():
    records = [annotated(picture(40, 80), [(1, 0, 0, 1, 1), (2, 0.45, 0.45, 0.55, 0.55)])]
    sampler = "batch_sampler { max_sample: 1 sampler { min_scale: 0.75 max_scale: 0.75 } }"
    transform = "emit_constraint { emit_type: MIN_OVERLAP }"
    assert tops(annotated_net(records, transform, sampler))[0].shape[1:3] == (30, 60)
    images, _ = tops(annotated_net(records, transform, sampler, fork_options=["faceboxes_data"]))
    assert abs(images.shape[1] - images.shape[2]) <= 1
    net = annotated_net(records, "emit_constraint {}", fork_options=["faceboxes_data"])
    assert tops(net)[1][:, 1].tolist() == [1]


@pytest.mark.parametrize(("options", "classes"), [([], [1]), (["faceboxes_priors"], [1, 2])])
def test_faceboxes_heads_tell_its_data_layer_too(options, classes):
    boxes = [(1, 0, 0, 1, 1), (2, 0.45, 0.45, 0.55, 0.55)]
    write_database("db", [annotated(picture(40, 80), boxes)], "LEVELDB")
    parts = [annotated_layer("emit_constraint {}")]
    for name, values in (("loc", 4), ("conf", 3)):
        parts.append(conv("image", f"{name}_map", f"num_output: {21 * values} kernel_size: 40"))
        parts.append(layer("Flatten", f"{name}_map", name))
    definition = define(
        *parts,
        layer("PriorBox", "loc_map image", "priors", "prior_box_param { min_size: [32, 64, 128] }"),
        layer("MultiBoxLoss", "loc conf priors label", "y", "multibox_loss_param{num_classes: 3}"),
    )
    net = Net(definition, phase="train", fork_options=options)
    net.forward()
    assert net.blobs["label"].data[0, 0, :, 1].tolist() == classes
    assert AnnotatedDataset(definition, fork_options=options)[0][1][:, 0].tolist() == classes


def test_a_mean_file_is_not_mirrored():
    mean = np.float32(picture(seed=1))
    write_blob("mean", mean.transpose(2, 0, 1)[None])
    images, _ = tops(
        annotated_net([annotated(PICTURE)], 'mean_file: "mean" mirror: true', batch=20)
    )
    expected = {(PICTURE[:, ::step] - mean).tobytes() for step in (1, -1)}
    assert {image.tobytes() for image in images} == expected


def test_data_and_image_data_resize_and_add_noise():
    cv2.imwrite("a.png", PICTURE)
    Path("list.txt").write_text("a.png 0")
    record = schema.bvlc().Datum(data=Path("a.png").read_bytes(), encoded=True).SerializeToString()
    write_database("plain", [record], "LEVELDB")
    steps = "resize_param { height: 8 width: 10 } noise_param { inverse: true } crop_h: 4 crop_w: 8"
    block = f'image_data_param {{ source: "list.txt" }} transform_param {{ {steps} }}'
    expected = (255 - cv2.resize(PICTURE, (10, 8)))[2:6, 1:9].transpose(2, 0, 1)
    for text in (
        data_layer("plain", 1, "LEVELDB", steps),
        layer("ImageData", "", "data label", block),
    ):
        assert torch.equal(Net(define(text)).forward()["data"][0], torch.tensor(expected).float())


@pytest.mark.parametrize(
    ("kind", "transform", "complaint"),
    [
        ("Data", "distort_param {}", "does not apply 'distort_param'"),
        ("ImageData", "expand_param {}", "does not apply 'expand_param'"),
        ("WindowData", "crop_h: 3 resize_param {}", "does not apply 'resize_param', 'crop_h'"),
        ("Data", "crop_h: 3", "both crop_h and crop_w"),
        ("Data", "resize_param { height: 3 width: 3 }", "not encoded, so as in the SSD fork"),
    ],
)
def test_other_layers_refuse_what_they_do_not_apply(kind, transform, complaint):
    write_database("plain", [datum(PICTURE.transpose(2, 0, 1))], "LEVELDB")
    text = data_layer("plain", 1, "LEVELDB", transform).replace('type: "Data"', f'type: "{kind}"')
    text = text.replace("transform_param", "window_data_param { batch_size: 1 } transform_param")
    with pytest.raises(CaffeError, match=re.escape(complaint)):
        Net(define(text))


@pytest.mark.parametrize(
    ("transform", "samplers", "complaint"),
    [
        ("resize_param { height: 3 }", "", "a height and a width"),
        ("resize_param { resize_mode: FIT_SMALL_SIZE height: 3 width: 3 }", "", "batch_size 1"),
        (PAD.format("CONSTANT pad_value: [1, 2]"), "", "one pad_value"),
        ("expand_param {}", "", "max_expand_ratio above 1"),
        ("expand_param { max_expand_ratio: 1e9 }", "", "too large once expanded"),
        ("distort_param { contrast_prob: 1 contrast_lower: 2 }", "", "contrast_lower <="),
        ("distort_param { hue_prob: 1 hue_delta: -1 }", "", "0 <= hue_delta"),
        ("noise_param { convert_to_lab: true }", "", "convert_to_lab is not supported"),
        ("noise_param { saltpepper: true }", "", "give saltpepper_param"),
        ("", "batch_sampler { sampler { max_scale: 2 } }", "max_scale <= 1"),
        ("", "batch_sampler { sampler { min_aspect_ratio: 0 } }", "0 < min_aspect_ratio"),
        ("", "batch_sampler { max_trials: 4000000000 }", "max_trials"),
    ],
)
def test_bad_settings_are_refused_with_the_layers_name(transform, samplers, complaint):
    with pytest.raises(CaffeError, match=f"AnnotatedData.*{re.escape(complaint)}"):
        annotated_net([annotated(PICTURE)], transform, samplers, batch=2).forward()


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (lambda: datum(PICTURE), "not an AnnotatedDatum"),
        (lambda: b"\xff", "not an AnnotatedDatum"),
        (lambda: annotated(PICTURE, [(1, 0, 0, np.nan, 1)]), "NaN"),
        (lambda: annotated(PICTURE, [])[:-2], "-anno_type detection"),
        (lambda: annotated(picture(channels=1)), "force_color"),
    ],
)
def test_a_bad_record_is_named(bad, complaint):
    net = annotated_net([annotated(PICTURE), bad()], batch=2)
    with pytest.raises(CaffeError, match=f"db: record '00000001': .*{complaint}"):
        net.forward()
