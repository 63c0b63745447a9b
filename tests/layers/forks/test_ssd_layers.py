"""SSD's layers against plain loops, and against OpenCV 4 where it keeps the fork's rules."""

import pickle

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import DefinitionError, ShapeError, UnsupportedError

from ...support import ssd_loops
from ...support.nets import FORCE, define, inputs, layer
from ...support.opencv_judge import ask_opencv4
from ...support.opencv_scripts import forward
from ...support.reference import FULL, full_only, needs_opencv4
from ...support.ssd_nets import (
    detection_net,
    fields,
    in_ssd_order,
    random_detection,
    small_ssd,
    some_of,
)

SEEDS = range(600 if FULL else 40)


def assert_near(got, want, tolerance=1e-5):
    got = got.numpy(force=True) if isinstance(got, torch.Tensor) else got
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def tops(text, given, device="cpu"):
    """The one output, from the module and from Net."""
    net = torchcaffe.Net(define(text), device=device)
    tensors = {name: torch.tensor(values, device=device) for name, values in given.items()}
    return torchcaffe.load(define(text), device=device)(**tensors), *net.forward(tensors).values()


def passes(text, x, g, device, scale=None):
    """The top, the bottom's diff and any parameter's diff, in float64 from each driver."""
    x, g = torch.tensor(x, device=device), torch.tensor(g, device=device)
    net = torchcaffe.Net(define(FORCE, text), device=device, dtype=torch.float64)
    model = torchcaffe.load(define(text), device=device, dtype=torch.float64)
    for blob, weight in zip(net.params.get("y", ()), model.parameters(), strict=True):
        for tensor in (blob.data, weight.data):
            tensor.copy_(torch.tensor(scale))
    net.forward(x=x)
    net.backward(y=g)
    yield net.blobs["y"].data, net.blobs["x"].diff, *(b.diff for b in net.params.get("y", ()))
    y = model(x.requires_grad_())
    yield y, *torch.autograd.grad(y, [x, *model.parameters()], g)


@pytest.mark.parametrize(
    ("order", "axes"),
    [
        ([0, 2, 3, 1], (0, 2, 3, 1)),
        ([2], (2, 0, 1, 3)),
        ([3, 0], (3, 0, 1, 2)),
        ([], (0, 1, 2, 3)),
        ([4, 1], (4, 1, 0, 2, 3)),
    ],
)
def test_permute(order, axes, device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 3, 4, 5, 2)[: len(axes)])
    g = rng.normal(size=x.transpose(axes).shape)
    text = inputs(x=x.shape) + layer(
        "Permute", settings=fields({"permute_param": {"order": order}})
    )
    for y, x_diff in passes(text, x, g, device):
        assert_near(y, x.transpose(axes), 0)
        assert_near(x_diff.permute(axes), g, 0)


@pytest.mark.parametrize("shape", [(2, 3, 4, 2), (3, 4), (2, 1, 3)])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("across", [True, False])
def test_normalize(across, shared, shape, device):
    rng = np.random.default_rng(0)
    x, g, scale = *rng.normal(size=(2, *shape)), rng.normal(size=() if shared else shape[1])
    x[0] = 0
    settings = {"across_spatial": across, "channel_shared": shared, "eps": 0.25}
    text = inputs(x=shape) + layer("Normalize", settings=fields({"norm_param": settings}))
    y, x_diff, scale_diff = ssd_loops.normalized(x, np.resize(scale, shape[1]), g, across, 0.25)
    for got in passes(text, x, g, device, scale):
        wanted = y, x_diff, np.asarray(scale_diff.sum()) if shared else scale_diff
        for result, want in zip(got, wanted, strict=True):
            assert_near(result, want, 1e-12)


def test_normalize_starts_at_1_and_survives_half_precision(device):
    definition = define(inputs(x=(1, 2)), layer("Normalize", settings="norm_param {}"))
    model = torchcaffe.load(definition, device=device, dtype=torch.half)
    y = model(torch.tensor([[3000.0, 4000]], device=device).half())
    assert_near(y, np.array([[0.6, 0.8]]), 1e-3)


def prior_net(settings, cells=(3, 4), image=(30, 50)):
    given = {"x": np.zeros((2, 1, *cells), "f"), "image": np.zeros((2, 3, *image), "f")}
    text = inputs(**{name: values.shape for name, values in given.items()})
    return text + layer("PriorBox", "x image", "y", fields({"prior_box_param": settings})), given


@pytest.mark.parametrize("seed", SEEDS)
def test_prior_box(seed, device):
    rng = np.random.default_rng(seed)
    smallest = rng.uniform(2, 20, rng.integers(1, 4)).round(2)
    settings = some_of(
        rng,
        max_size=[(smallest + 7.3).tolist()],
        aspect_ratio=[[2], [2, 3], [1, 2, 0.5, 2]],
        flip=[True, False],
        clip=[True, False],
        variance=[[0.3], [0.1, 0.2, 0.3, 0.4]],
        offset=[0, 0.25],
    )
    settings |= [{}, {"step": 7.5}, {"step_h": 6, "step_w": 9}][seed % 3]
    settings |= [{}, {}, {"img_size": 41}, {"img_h": 20, "img_w": 70}][seed % 4]
    settings["min_size"] = smallest.tolist()
    cells, image = tuple(rng.integers(1, 5, 2)), tuple(rng.integers(20, 60, 2))
    for top in tops(*prior_net(settings, cells, image), device):
        assert_near(top, ssd_loops.prior_boxes(cells, image, **settings))


def test_priors_follow_the_input_and_outlast_edits_to_a_result():
    model = torchcaffe.load(define(prior_net({"min_size": 8})[0]))
    for cells, image in [((2, 2), (9, 9)), ((2, 2), (9, 20)), ((1, 3), (9, 20)), ((2, 2), (9, 9))]:
        top = model(torch.zeros(1, 1, *cells), torch.zeros(1, 3, *image))
        assert_near(top, ssd_loops.prior_boxes(cells, image, [8]))
        top.zero_()


@pytest.mark.parametrize("seed", SEEDS)
def test_detection_output(seed, device):
    given, settings = random_detection(seed, ties=seed % 2)
    for top in tops(detection_net(given, settings), given, device):
        assert_near(top, ssd_loops.detections(**given, **settings))


def test_only_an_empty_batch_gets_stand_in_rows():
    priors = np.array([[[0, 0, 1, 1], [0.1] * 4]], "f")
    given = {"loc": np.zeros((2, 4), "f"), "conf": np.eye(2, dtype="f"), "priors": priors}
    for floor, rows in [(0, [[1, 1, 1, 0, 0, 1, 1]]), (1, [[0, *[-1] * 6], [1, *[-1] * 6]])]:
        text = detection_net(given, {"num_classes": 2, "confidence_threshold": floor})
        assert [top.tolist() for top in tops(text, given)] == [[[rows]]] * 2


@needs_opencv4
def test_prior_fields_of_opencv(tmp_path):
    cases = [
        {"width": [2.5, 40], "height": [7, 3]},
        {"width": [9], "height": [7], "offset_h": [0.1, 0.6], "offset_w": [0, 1], "clip": False},
        {"min_size": 35.8, "max_size": 40.5, "aspect_ratio": 2, "offset_h": 0.2, "offset_w": 0.7},
    ]
    nets = [prior_net({**settings, "variance": 0.2}) for settings in cases]
    for net, want in zip(nets, ask_opencv4(tmp_path, [(forward, *n) for n in nets]), strict=True):
        assert_near(tops(*net)[0], want)


@needs_opencv4
def test_detections_match_opencv(tmp_path):
    nets = []
    for seed in SEEDS:
        given, settings = random_detection(seed)
        spelled_out = {"share_location": True, "background_label_id": 0, "keep_top_k": 200}
        settings = {**spelled_out, **settings, "clip": seed % 3 == 0}
        settings["code_type"] = "CENTER_SIZE" if seed % 2 else "CORNER"
        settings["nms_param"] = {"nms_threshold": 0.3, **settings["nms_param"], "eta": 1}
        if seed % 5 < 2:  # boxes of a few pixels, between which gaps of under 1 are common
            settings["normalized_bbox"] = False
            given["priors"][:, 0] *= 4
            given["image"] = np.zeros((1, 1, 3, 4), "f")
        if settings["background_label_id"] == -1:  # on which OpenCV fails
            settings["background_label_id"] = 9
        if settings.get("variance_encoded_in_target"):  # OpenCV then wants no variances
            given["priors"] = given["priors"][:, :1]
        nets.append((detection_net(given, settings), given))
    for net, want in zip(nets, ask_opencv4(tmp_path, [(forward, *n) for n in nets]), strict=True):
        got = tops(*net)[0]
        assert_near(got[:, :, got[0, 0, :, 1] >= 0], in_ssd_order(want))


@pytest.mark.parametrize(
    ("block", "error", "words"),
    [
        ("", DefinitionError, "min_size"),
        ("min_size: 4 max_size: 4", DefinitionError, "max_size must be above"),
        ("min_size: [4, 5] max_size: 9", DefinitionError, "one max_size for each"),
        ("min_size: 4 aspect_ratio: 0", DefinitionError, "aspect_ratio"),
        ("min_size: 4 variance: [1, 2]", DefinitionError, "variance"),
        ("min_size: 4 step: 2 step_h: 2 step_w: 2", DefinitionError, "either step"),
        ("min_size: 4 img_h: 2", DefinitionError, "img_w"),
        ("min_size: 4 width: 2 height: 2", DefinitionError, "width and height, or"),
        ("width: 2", DefinitionError, "one height"),
        ("min_size: 4 offset_h: 0", DefinitionError, "offset_w"),
        ("min_size: 4 offset_h: [0, 1, 2] offset_w: [0, 1, 2]", UnsupportedError, "offset_h"),
    ],
)
def test_bad_prior_settings(block, error, words):
    box = layer("PriorBox", "x x", "y", f"prior_box_param {{ {block} }}")
    with pytest.raises(error, match=f"net.prototxt:2: layer 'y' .*{words}"):
        torchcaffe.load(define(inputs(x=(1, 1, 2, 2)), box))


@pytest.mark.parametrize(
    ("old", "new", "error", "words"),
    [
        ("num_classes: 3", "", DefinitionError, "num_classes"),
        ("num_classes: 3", "num_classes: 4", ShapeError, "240 priors need .* 960 scores"),
        ("keep_top_k: 20", "use_polygon: true", ShapeError, "2880 location values"),
        ("CENTER_SIZE", "CORNER use_polygon: true", UnsupportedError, "needs code_type"),
        ("share_location: true", "share_location: false", ShapeError, "2880 location values"),
        ("top_k: 30", "eta: 1.5", DefinitionError, "eta"),
        ("keep_top_k: 20", "clip: true normalized_bbox: false", DefinitionError, "fourth bottom"),
        ('top: "found"', 'bottom: "conf" top: "found"', ShapeError, "must be the image"),
        ('top: "found"', 'bottom: ["conf", "loc"] top: "found"', ShapeError, "coarse scores"),
        ("[0, 2, 3, 1]", "[0, 2, 2]", DefinitionError, "at most once"),
        ("[0, 2, 3, 1]", "[4]", ShapeError, "names an axis"),
    ],
)
def test_bad_detectors(old, new, error, words):
    with pytest.raises(error, match=words):
        torchcaffe.load(define(small_ssd().replace(old, new)))


def test_saving_and_drawing_fields_touch_nothing(tmp_path):
    extra = f'visualize: true save_output_param {{ output_directory: "{tmp_path.as_posix()}/x" }}'
    torchcaffe.load(define(small_ssd(extra)))(torch.rand(1, 3, 24, 32))
    assert not list(tmp_path.iterdir())


def test_gradients_pass_by_priors_and_detections(device):
    x = torch.randn(1, 3, 24, 32, device=device, requires_grad=True)
    model = torchcaffe.load(define(small_ssd()), outputs=["loc", "priors", "found"], device=device)
    assert [top.requires_grad for top in model(x).values()] == [True, False, False]
    net = torchcaffe.Net(define(FORCE, small_ssd()), device=device)
    assert net.blobs["found"].shape == (1, 1, 1, 7)
    net.forward(data=x.detach())
    net.backward()
    assert not net.blobs["data"].diff.any()


def test_a_detector_runs_on_meta():
    model = torchcaffe.load(define(small_ssd()), outputs=["loc", "found"], device="meta")
    results = model(torch.empty(2, 3, 30, 30, device="meta"))
    results["loc"].sum().backward()
    assert results["found"].shape == (1, 1, 1, 7)
    assert model.n.weight.grad.shape == (6,)


@pytest.mark.parametrize("outputs", [["n_loc_hwc", "n_priors"], ["loc", "found"]])
@pytest.mark.slow
@full_only
def test_a_detector_pickles_and_compiles(outputs):
    model, x = torchcaffe.load(define(small_ssd()), outputs=outputs), torch.randn(2, 3, 24, 32)
    copy = pickle.loads(pickle.dumps(model))
    results = (
        model(x),
        torch.compile(copy, fullgraph="found" not in outputs, backend="aot_eager")(x),
    )
    torch.testing.assert_close(*results)
    for result in results:
        result[outputs[0]].square().sum().backward()
    torch.testing.assert_close(model.n.weight.grad, copy.n.weight.grad)
