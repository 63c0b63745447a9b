"""The layers that pool regions or choose boxes, on random settings, against plain loops."""

import math

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import converters

from ...support import fork_loops as loops
from ...support.nets import FORCE, conv, define, inputs, layer, write
from ...support.opencv_judge import run_in_opencv4
from ...support.recording import as_dict, assert_close
from ...support.reference import FULL, full_only, needs_opencv4

seeds = pytest.mark.parametrize("seed", range(60 if FULL else 6))


def one_layer(kind, settings, tops="y", **given):
    shapes = {name: values.shape for name, values in given.items()}
    return inputs(**shapes) + layer(kind, " ".join(given), tops, settings)


def run_both(text, given, device="cpu", **options):
    """The net's outputs, which the module must share."""
    options |= {"device": device, "dtype": torch.float64}
    results = torchcaffe.Net(define(text), **options).forward(given)
    model = torchcaffe.load(define(text), **options)
    tensors = {name: torch.tensor(values, device=device) for name, values in given.items()}
    for name, result in as_dict(model, model(**tensors)).items():
        assert torch.equal(result, results[name])
    return results


def draw_regions(rng, channels):
    """Maps full of ties; regions on half pixels, beyond the edges, and inside out."""
    x = rng.integers(-3, 3, (2, channels, *rng.integers(1, 24, 2))).astype(float)
    scale = rng.choice([1, 0.5, 0.0625, 0.3])
    corners = rng.integers(-8, 56, (7, 4)) / 2 / (scale if rng.random() < 0.5 else 1)
    corners[:5] = np.sort(corners[:5].reshape(5, 2, 2), 1).reshape(5, 4)
    return x, np.float32(np.column_stack([rng.integers(0, 2, 7), corners])).astype(float), scale


@seeds
def test_roi_pooling(seed, device):
    rng = np.random.default_rng(seed)
    (x, rois, scale), bins = draw_regions(rng, 2), tuple(rng.integers(1, 8, 2))
    block = (
        f"roi_pooling_param {{ pooled_h: {bins[0]} pooled_w: {bins[1]} spatial_scale: {scale} }}"
    )
    text = one_layer("ROIPooling", block, x=x, rois=rois)
    want = loops.roi_pool(x, rois, bins, scale)
    assert_close(run_both(text, {"x": x, "rois": rois}, device)["y"], want)

    net, diff = torchcaffe.Net(define(FORCE, text), device=device), rng.normal(size=want.shape)
    assert_close(net.forward(x=x, rois=rois)["y"], want)
    assert_close(net.backward(y=diff)["x"], loops.roi_pool(x, rois, bins, scale, diff))


@seeds
def test_psroi_pooling(seed, device):
    rng = np.random.default_rng(seed)
    k = int(rng.integers(1, 8))
    x, rois, scale = draw_regions(rng, 2 * k * k)
    block = f"psroi_pooling_param {{ output_dim: 2 group_size: {k} spatial_scale: {scale} }}"
    given = {"x": x, "rois": rois}
    results = run_both(one_layer("PSROIPooling", block, **given), given, device)
    assert_close(results["y"], loops.psroi_pool(x, rois, 2, k, scale))


def test_psroi_pooling_keeps_nan_and_infinity_to_their_bins(device):
    x = np.ones((2, 1, 1, 6))
    x[0, 0, 0, :4] = np.nan, 3, np.inf, -np.inf
    spans = [(0, 0, 1), (0, 1, 1), (0, 1, 2), (0, 2, 3), (0, 3, 4), (0, 4, 5), (1, 0, 5)]
    given = {"x": x, "rois": np.array([[n, left, 0, right, 0] for n, left, right in spans], float)}
    block = "psroi_pooling_param { output_dim: 1 group_size: 1 spatial_scale: 1 }"
    net = torchcaffe.Net(define(one_layer("PSROIPooling", block, **given)), device=device)
    got = net.forward(given)["y"].flatten().cpu()
    np.testing.assert_allclose(got, [np.nan, 3, np.inf, np.nan, -np.inf, 1, 1], 1e-6)


ROI_POOLING = "roi_pooling_param { pooled_h: 1 pooled_w: 2 }"


def test_a_region_of_no_image_is_refused():
    given = {"x": np.zeros((1, 1, 2, 2)), "rois": np.array([[1, 0, 0, 1, 1]])}
    with pytest.raises(torchcaffe.UsageError, match=r"'y' \(ROIPooling\): batch index 1 is out"):
        run_both(one_layer("ROIPooling", ROI_POOLING, **given), given)


@full_only
def test_roi_pooling_exports_with_a_free_size(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    given = {"x": np.zeros((1, 2, 5, 6)), "rois": np.zeros((1, 5))}
    model = torchcaffe.load(define(one_layer("ROIPooling", ROI_POOLING, **given)))
    converters.to_onnx(model, tmp_path / "net.onnx", free_size=True, verify=False)
    session = runtime.InferenceSession(str(tmp_path / "net.onnx"))
    x = np.random.default_rng(0).normal(size=(2, 2, 300, 9)).astype(np.float32)
    rois = np.float32([[1, 0, 10, 8, 265], [0, 0, 10, 8, 266]])
    (y,) = session.run(None, {"x": x, "rois": rois})
    assert_close(y[:1], loops.roi_pool(x, rois[:1], (1, 2), 1))
    assert np.isnan(y[1]).all()  # 257 rows


def draw_rpn(rng, anchors, info):
    size = rng.integers(3, 7, 2)
    return {
        "scores": rng.random((1, 2 * anchors, *size)),
        "deltas": rng.normal(size=(1, 4 * anchors, *size)) * 0.6,
        "info": np.array([info], float),
    }


def python_proposal(param_str):
    module = 'module: "rpn.proposal_layer" layer: "ProposalLayer"'
    return f'python_param {{ {module} param_str: "{param_str}" }}'


def test_the_first_anchor_is_the_published_one():
    assert loops.anchors(16, [0.5], [8], round)[0].tolist() == [-84, -40, 99, 55]


@seeds
def test_python_proposal(seed, device):
    scales, written = [
        ((8, 16, 32), "'feat_stride': 24"),
        ((2, 4), r"'feat_stride': 24 \n'scales': !!python/tuple [2, 4]"),
        ((1, 2.5), "{'scales': [1, 2.5], 'feat_stride': 24}"),
    ][seed % 3]
    anchors = loops.anchors(16, (0.5, 1, 2), scales, round)
    given = draw_rpn(np.random.default_rng(seed), len(anchors), (130, 110, 1.25))
    text = one_layer("Python", python_proposal(written), "rois score", **given)
    results = run_both(text, given, device)
    rois, scores = loops.proposals(*given.values(), anchors, 24, 20, (6000, 300), 0.7, drop=True)
    assert_close(results["rois"], rois)
    assert_close(results["score"], scores)


@pytest.mark.parametrize(("phase", "count"), [("test", 300), ("train", 2000)])
def test_python_proposal_keeps_more_in_train(phase, count):
    given = {"scores": torch.rand(1, 6, 46, 46), "deltas": torch.zeros(1, 12, 46, 46)}
    given["info"] = torch.tensor([[4600.0, 4600, 0.1]])
    settings = python_proposal("'feat_stride': 100, 'scales': [1]")
    net = torchcaffe.Net(define(one_layer("Python", settings, **given)), phase=phase)
    assert net.forward(given)["y"].shape == (count, 5)
    assert net.layers[-1].type == "Python"


def native_proposal(least):
    settings = "feat_stride: 12 base_size: 9 ratio: [0.5, 2] scale: [1, 3] nms_thresh: 0.4"
    return f"proposal_param {{ {settings} pre_nms_topn: 30 post_nms_topn: 12 min_size: {least} }}"


@seeds
@pytest.mark.parametrize("scales", [(2, 1), (1.5,)])
def test_native_proposal(seed, scales, device):
    anchors = loops.anchors(9, (0.5, 2), (1, 3), lambda v: math.floor(v + 0.5))
    given = draw_rpn(np.random.default_rng(seed), 4, (60, 70, *scales))
    text = one_layer("Proposal", native_proposal(8), "rois score", **given)
    results, least = run_both(text, given, device), 8 * np.array(scales[::-1])
    rois, scores = loops.proposals(*given.values(), anchors, 12, least, (30, 12), 0.4, drop=False)
    assert_close(results["rois"], rois)
    assert_close(results["score"], scores)


@needs_opencv4
def test_opencv_agrees_on_proposals_of_any_size(tmp_path):
    given = draw_rpn(np.random.default_rng(0), 9, (90, 100, 1))
    block = "proposal_param { ratio: [0.5, 1, 2] scale: [1, 2, 4] min_size: 0 post_nms_topn: 20 }"
    text = one_layer("Proposal", block, **given)
    ((want, *_),) = run_in_opencv4(tmp_path, [(write(tmp_path, text), None, given, ["y"])])
    np.testing.assert_allclose(run_both(text, given)["y"], want, atol=1e-4)


def second_stage():
    return define(
        inputs(x=(1, 2, 4, 4), info=(1, 3)),
        conv("x", "features", "num_output: 3 kernel_size: 1"),
        conv("features", "scores", "num_output: 18 kernel_size: 1"),
        conv("features", "deltas", "num_output: 36 kernel_size: 1"),
        layer("Python", "scores deltas info", "rois", python_proposal("'feat_stride': 16")),
        layer("ROIPooling", "features rois", "pooled", ROI_POOLING),
        layer("Reduction", "pooled", "loss", "loss_weight: 1"),
    )


@pytest.mark.parametrize("scale", [1, 100], ids=["some", "none"])
def test_gradients_go_around_proposals(scale):
    net = torchcaffe.Net(second_stage())
    model = torchcaffe.load(second_stage(), net._parameters.stored(diff=False))
    given = {"x": torch.randn(1, 2, 4, 4), "info": torch.tensor([[64.0, 64, scale]])}
    loss = net.forward(given)["loss"]
    net.backward()
    assert bool(net.blobs["rois"].count()) == (scale == 1)
    assert not net.params["deltas"][0].diff.any()
    assert_close(model(**given), loss.numpy())
    if scale == 1:
        model(**given).backward()
        assert model.deltas.weight.grad is None
        assert_close(model.features.weight.grad, net.params["features"][0].diff.numpy())


def yolo_settings(confidence=0.3):
    anchors = "biases: [10, 14, 23, 27, 37, 58, 81, 82] mask: [2, 3, 0, 1] anchors_scale: [32, 16]"
    choice = f"confidence_threshold: {confidence} nms_threshold: 0.3"
    return f"yolov3_detection_output_param {{ num_classes: 3 num_box: 2 {anchors} {choice} }}"


@seeds
def test_yolo(seed, device):
    rng, confidence = np.random.default_rng(seed), 0.3 if seed else 1
    given = {"a": rng.normal(size=(2, 16, 2, 3)), "b": rng.normal(size=(2, 16, 4, 6))}
    text = one_layer("Yolov3DetectionOutput", yolo_settings(confidence), **given)
    anchors = [[(37, 58), (81, 82)], [(10, 14), (23, 27)]]
    want = loops.yolo(list(given.values()), anchors, (32, 16), 3, confidence, 0.3)
    assert_close(run_both(text, given, device)["y"], want)


def test_exports_refuse_layers_that_choose_boxes(tmp_path):
    given = {"a": np.zeros((1, 16, 2, 2)), "b": np.zeros((1, 16, 4, 4))}
    model = torchcaffe.load(define(one_layer("Yolov3DetectionOutput", yolo_settings(), **given)))
    with pytest.raises(torchcaffe.ConversionError, match=r"net.prototxt: layer 'y' .*outputs="):
        converters.to_pt2(model, tmp_path / "net.pt2")


@pytest.mark.slow
@full_only
def test_a_compiled_net_runs_its_proposals_outside_the_graph():
    torch.compiler.reset()
    model = torchcaffe.load(second_stage())
    compiled = torch.compile(model, backend="eager")
    for size in (30.0, 64.0):
        given = {"x": torch.randn(1, 2, 4, 4), "info": torch.tensor([[size, size, 1]])}
        torch.testing.assert_close(compiled(**given), model(**given))
