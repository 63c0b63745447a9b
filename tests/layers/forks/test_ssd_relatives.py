"""RefineDet, TextBoxes, TextBoxes++, FaceBoxes and PriorBoxClustered, against plain loops."""

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import DefinitionError, ShapeError, converters

from ...support import ssd_loops, ssd_training_loops
from ...support.nets import conv, define, inputs, layer
from ...support.opencv_judge import ask_opencv4
from ...support.opencv_scripts import forward
from ...support.reference import FULL, full_only, needs_opencv4
from ...support.ssd_nets import detection_net, fields, in_ssd_order, random_relative
from .test_multibox_loss import random_loss
from .test_ssd_layers import assert_near, prior_net, tops


@pytest.mark.parametrize("seed", range(300 if FULL else 15))
def test_detections(seed, device):
    given, settings = random_relative(seed)
    for top in tops(detection_net(given, settings), given, device):
        assert_near(top, ssd_loops.detections(**given, **settings))


@needs_opencv4
def test_refinedet_is_opencvs_ssd_on_moved_priors(tmp_path):
    rng = np.random.default_rng(0)
    centre, size = rng.uniform(0.3, 0.7, (12, 2)), rng.uniform(0.1, 0.2, (12, 2))
    coarse, fine = rng.normal(size=(2, 12, 4))
    scores, objectness = rng.dirichlet([1, 1, 1], 12), np.where(np.arange(12) % 3, 0.8, 0.001)

    def bottoms(centre, size, scores, **others):
        corners = np.hstack([centre - size / 2, centre + size / 2]).ravel()
        rows = {name: np.float32(x).reshape(1, -1) for name, x in others.items()}
        priors = np.float32([[corners, np.tile([0.1, 0.1, 0.2, 0.2], 12)]])
        heads = {"loc": np.float32(fine).reshape(1, -1), "conf": np.float32(scores).reshape(1, -1)}
        return heads | {"priors": priors} | rows

    settings = {"num_classes": 3, "share_location": True, "background_label_id": 0}
    settings |= {"code_type": "CENTER_SIZE", "keep_top_k": 50, "confidence_threshold": 0.1}
    settings["nms_param"] = {"nms_threshold": 0.45}
    moved = centre + 0.1 * coarse[:, :2] * size, size * np.exp(0.2 * coarse[:, 2:])
    plain = bottoms(*moved, np.where(objectness[:, None] < 0.01, [1, 0, 0], scores))
    (want,) = ask_opencv4(tmp_path, [(forward, detection_net(plain, settings), plain)])
    five = bottoms(centre, size, scores, a=np.stack([1 - objectness, objectness], 1), b=coarse)
    assert_near(tops(detection_net(five, settings), five)[0], in_ssd_order(want))


def laid_out(cells, image, step, boxes):
    """Corners, from each box's move from its cell's first corner, and its size."""
    corners = []
    for row, column in np.ndindex(*cells):
        for dx, dy, width, height in boxes:
            x, y = column * step[0] + dx, row * step[1] + dy
            corners.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    return (np.array(corners) / [image[1], image[0], image[1], image[0]]).ravel()


def test_clustered_priors_are_not_clipped():
    text, given = prior_net({"width": [2.5, 40], "height": [7, 3], "step": 8, "offset": 0.25})
    want = laid_out((3, 4), (30, 50), (8, 8), [(2, 2, 2.5, 7), (2, 2, 40, 3)])
    for top in tops(text.replace('"PriorBox"', '"PriorBoxClustered"'), given):
        assert_near(top, np.array([[want, np.full_like(want, 0.1)]]))
    with pytest.raises(DefinitionError, match="at least one width"):
        torchcaffe.load(define(prior_net({"min_size": 3})[0].replace("Box", "BoxClustered")))


def test_denser_priors_repeat_on_the_lower_edge():
    settings = {"min_size": 6.5, "aspect_ratio": 4, "flip": False, "offset": 0.25, "step": 8}
    top = tops(*prior_net(settings | {"denser_prior_boxes": True}))[0]
    boxes = [(2, 2, 6, 6), (2, 8, 6, 6), (2, 2, 12, 3), (2, 8, 12, 3)]
    assert_near(top[0, 0], laid_out((3, 4), (30, 50), (8, 8), boxes))


def detector(*heads):
    """Each head is a PriorBox's settings, and the boxes that each cell predicts."""
    text = inputs(data=(1, 1, 8, 12)) + conv("data", "x", "num_output: 1 kernel_size: 4 stride: 4")
    for i, (settings, boxes) in enumerate(heads):
        for name, values in (("loc", 4), ("conf", 2)):
            text += conv("x", f"{name}{i}_map", f"num_output: {values * boxes} kernel_size: 1")
            text += layer("Flatten", f"{name}{i}_map", f"{name}{i}")
        text += layer("PriorBox", "x data", f"priors{i}", fields({"prior_box_param": settings}))
    for name, axis in (("loc", 1), ("conf", 1), ("priors", 2)):
        parts = " ".join(f"{name}{i}" for i in range(len(heads)))
        text += layer("Concat", parts, name, f"concat_param {{ axis: {axis} }}")
    block = "detection_output_param { num_classes: 2 }"
    return text + layer("DetectionOutput", "loc conf priors", "found", block)


def results(text, *outputs, **options):
    torch.manual_seed(0)
    model = torchcaffe.load(define(text), outputs=outputs, **options)
    return model(torch.randn(1, 1, 8, 12) * 9)


def test_textboxes_is_told_by_its_heads():
    text = detector(({"min_size": 4.5}, 2), ({"min_size": 4, "max_size": 9}, 4))
    got = results(text, "priors0", "priors1", "loc", "conf", "priors", "found")
    for name, sides in (("priors0", [4.5]), ("priors1", [4, 6])):
        boxes = [(2, down, side, side) for side in sides for down in (2, 4)]
        assert_near(got[name][0, 0], laid_out((2, 3), (8, 12), (4, 4), boxes).clip(0, 1))
    bottoms = [got[name].numpy(force=True) for name in ("loc", "conf", "priors")]
    assert_near(got["found"], ssd_loops.detections(*bottoms, 2, {}, clip_results=True))


def test_faceboxes_is_told_by_its_heads():
    got = results(
        detector(({"min_size": [32, 64, 128]}, 21), ({"min_size": 256}, 1)), "priors", "found"
    )
    boxes = [(2 + 8 * j, 2 + 8 * i, 31, 31) for i in range(-2, 2) for j in range(-2, 2)]
    boxes += [(2 + 16 * j, 2 + 16 * i, 63, 63) for i in (-1, 0) for j in (-1, 0)]
    heads = [*boxes, (2, 2, 127, 127)], [(2, 2, 255, 255)]
    want = np.concatenate([laid_out((2, 3), (8, 12), (4, 4), head) for head in heads])
    assert_near(got["priors"][0, 0], want)


@pytest.mark.parametrize(
    "heads",
    [[({"min_size": 4}, 2), ({"min_size": 5}, 1)], [({"min_size": 4, "step": 4}, 2)]],
)
def test_other_heads_that_are_too_large_stay_an_error(heads):
    with pytest.raises(ShapeError, match=r"priors need .*'textboxes_priors'"):
        torchcaffe.load(define(detector(*heads)))


@pytest.mark.parametrize(("option", "boxes"), [("textboxes_priors", 2), ("faceboxes_priors", 16)])
def test_options_serve_a_net_without_heads(option, boxes):
    text, given = prior_net({"min_size": 32}, cells=(1, 1))
    top = torchcaffe.Net(define(text), fork_options=option).forward(given)["y"]
    assert top.shape == (1, 2, 4 * boxes)


def test_refinedets_first_loss_takes_any_object_for_class_1():
    given, _ = next(
        case
        for case in map(random_loss, range(5, 999, 12))
        if case[0]["truths"][..., 1].max(initial=0) > 1
    )
    text = inputs(**{name: values.shape for name, values in given.items()})
    classes = given["conf"].shape[1] // 24
    for top, bottoms, count in [
        ("first", "coarse_loc coarse_conf priors truths", 2),
        ("second", " ".join(given), classes),
    ]:
        text += layer(
            "MultiBoxLoss", bottoms, top, f"multibox_loss_param {{ num_classes: {count} }}"
        )
    got = torchcaffe.Net(define(text), dtype=torch.float64).forward(given)
    coarse = {"loc": given["coarse_loc"], "conf": given["coarse_conf"]}
    coarse |= {"priors": given["priors"], "truths": given["truths"].copy()}
    coarse["truths"][..., 1] = 1
    assert_near(got["first"], ssd_training_loops.multibox_loss(coarse, {"num_classes": 2})[0])


@pytest.mark.filterwarnings("ignore:.*no other batch size")
@full_only
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_onnx_gives_the_loops_rows_or_refuses(seed, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    given, settings = random_relative(seed)
    settings["nms_param"]["eta"] = 1
    model, file = torchcaffe.load(define(detection_net(given, settings))), tmp_path / "net.onnx"
    if "use_polygon" in settings:
        with pytest.raises(torchcaffe.ConversionError, match="nms=False"):
            converters.to_onnx(model, file)
    else:
        converters.to_onnx(model, file, verify=False)
        (rows,) = runtime.InferenceSession(str(file)).run(None, given)
        assert_near(rows, ssd_loops.detections(**given, **settings))
