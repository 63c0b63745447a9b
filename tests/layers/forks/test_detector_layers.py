"""The layers of Cascade R-CNN, MS-CNN, MNC, RRPN, R-FCN and YOLOv2, against plain loops."""

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeError, CaffeWarning, ShapeError

from ...support import cascade_loops as cascade
from ...support.detection_draws import DRAWS, anchor_head, normal
from ...support.fork_case import Case
from ...support.nets import define, inputs, layer
from ...support.recording import as_dict, assert_close
from ...support.reference import FULL


@pytest.mark.parametrize("name", DRAWS)
def test_tops_and_diffs_are_the_loops(name, device):
    for seed in range(30 if FULL else 2):
        rng = np.random.default_rng(seed)
        draw = DRAWS[name](rng)
        net, model = (draw.build(kind, device=device) for kind in (torchcaffe.Net, torchcaffe.load))
        given = {key: torch.tensor(x, device=device).float() for key, x in draw.inputs.items()}
        results = net.forward(draw.inputs), as_dict(model, model(**given))
        for top, want in draw.expected().items():
            for result in results:
                assert_close(result[top], want, top)
        if draw.has_backward:
            diffs = {top: normal(rng, *x.shape) for top, x in results[0].items()}
            got = net.backward(diffs)
            for index, want in enumerate(draw.loop(*draw.bottoms, g=diffs["y"])):
                assert_close(got[f"x{index}"], want, f"diff {index}")


@pytest.mark.parametrize("name", DRAWS)
def test_it_builds_and_runs_without_values(name):
    net = DRAWS[name](np.random.default_rng(0)).build(torchcaffe.Net, device="meta")
    assert net.forward()["y"].is_meta
    net.backward()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mean_align", "adaptive_align"])
def test_onnx_runtime_aligns_as_detectron_does(name):
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx").helper
    draw = DRAWS[name](np.random.default_rng(3))
    (x, rois), settings = draw.bottoms, draw.loop.keywords
    node = helper.make_node(
        *("RoiAlign", ["x", "corners", "images"], ["y"]),
        output_height=int(settings["bins"][0]),
        output_width=int(settings["bins"][1]),
        sampling_ratio=max(settings["ratio"], 0),
        spatial_scale=settings["scale"],
        coordinate_transformation_mode="output_half_pixel",
    )
    given = {"x": np.float32(x), "corners": np.float32(rois[:, 1:]), "images": np.int64(rois[:, 0])}
    declared = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(v.dtype), None)
        for key, v in (given | {"y": given["x"]}).items()
    ]
    graph = helper.make_graph([node], "align", declared[:3], declared[3:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    (want,) = runtime.InferenceSession(model.SerializeToString()).run(None, given)
    assert_close(draw.build(torchcaffe.Net).forward(draw.inputs)["y"], want)


def test_a_sample_outside_the_map_is_0_beside_a_nan():
    block = "roi_pooling_param { pooled_h: 1 pooled_w: 1 pad_ratio: 0 }"
    bottoms = [np.full((1, 1, 2, 2), np.nan), np.array([[0, 1, 1, 9, 9.0]])]
    case = Case("ROIAlign", block, bottoms, None)
    got = case.build(torchcaffe.Net).forward(case.inputs)["y"]
    np.testing.assert_array_equal(got.flatten(), [np.nan, 0, 0, 0])


def run_targets(settings, rois, truth, more=""):
    text = f"proposal_target_param {{ cls_num: 3 {settings} }} {more}"
    tops = "y labels targets inside outside matched"
    case = Case("ProposalTarget", text, [np.float64(rois), np.float64(truth)], None, tops=tops)
    tops = case.build(torchcaffe.Net).forward(case.inputs)
    return tops["y"].flatten(1), tops["labels"].flatten()


def test_proposal_target_samples_its_share_of_objects():
    rois = [[0, 0, 0, 20, 20 + n] for n in [*range(1, 11), *range(40, 60)]]
    (first, labels), (second, _) = (
        run_targets("batch_size: 10", rois, [[0, 0, 0, 20, 20, 2, 0]]) for _ in range(2)
    )
    assert labels.tolist() == [2] * 3 + [0] * 7
    assert ((first[:, 4] <= 30) == (labels > 0)).all()
    assert len(first.unique(dim=0)) == 10
    assert not torch.equal(first, second)


@pytest.mark.parametrize(("more", "rows"), [("", 1), ("bbox_reg_param { ms_cnn: true }", 8)])
def test_proposal_target_draws_background_where_it_finds_none(more, rows):
    true = [0, 0, 0, 40, 40, 1, 1]
    settings = "batch_size: 8 num_img_per_batch: 1 img_width: 60 img_height: 50"
    rois, labels = run_targets(settings, [true[:5]], [true], more)
    assert labels.tolist() == [0] * rows
    for roi in rois.numpy():
        box = cascade.box_of(roi[1:])
        assert (box >= [0, 0, 32, 32]).all()
        assert (roi < [1, 60, 50, 60, 50]).all()
        assert cascade.overlap(box, [0, 0, 41, 41], bool(more)) < 0.5


def test_proposal_target_passes_over_an_image_without_objects():
    rois, labels = run_targets("batch_size: -1 bg_thr_lw: 0", [[0, 1, 2, 3, 4]], [[-1] * 8])
    assert (rois.tolist(), labels.tolist()) == ([[0, 1, 2, 3, 4]], [0])


@pytest.mark.parametrize("mining", ["random", "mixture"])
@pytest.mark.parametrize("ms_cnn", [False, True])
def test_random_mining_takes_some_of_the_background(ms_cnn, mining):
    bottoms, _, text = anchor_head(np.random.default_rng(0), ms_cnn, 2, (8, 9))
    kind, block, text = "DetectionLoss", "detection_loss_param", f"{text} bg_multiple: 2"
    if ms_cnn:
        text += f' sample_mode: "{mining}"'
    else:
        kind, block = "DetectionGroupLoss", "detection_group_loss_param"
        text += f' neg_mining_type: "{mining}" batch_size: 20'
    case = Case(kind, f"{block} {{ {text} }}", bottoms, None)
    net, taken = case.build(torchcaffe.Net), []
    for _ in range(2):
        net.forward(case.inputs)
        taken.append(net.backward()["x0"][:, 0].numpy().reshape(2, -1) != 0)
    labels, shares = (bottoms[-1][:, index].reshape(2, -1) for index in (0, 5))
    objects, background = (taken[0] & (labels > 0)).sum(1), (taken[0] & (labels == 0)).sum(1)
    assert not (taken[0] & (labels == 0) & (shares >= 0.5)).any()
    assert (taken[0] != taken[1]).any()
    if ms_cnn:
        assert (objects == (labels > 0).sum(1)).all()
        assert ((background > objects / 2) & (background <= 2 * objects)).all()
    else:
        assert (objects.tolist(), background.tolist()) == ([7, 7], [13, 13])


def test_a_nets_proposal_layer_tells_its_fork():
    fields = "field_w: 8 field_h: 8 downsample_rate: 4"
    bins = "roi_pooling_param { pooled_h: 2 pooled_w: 2 }"
    text = inputs(x=(1, 6, 4, 4)) + layer("ROIAlign", "x rois", "y", bins)
    with pytest.warns(CaffeWarning, match="as in Cascade R-CNN, with a top of 3 by 3"):
        torchcaffe.load(define(inputs(rois=(1, 5)), text))
    model = torchcaffe.load(
        define(
            inputs(x=(1, 6, 4, 4), truth=(1, 7)),
            layer("BoxOutput", "x", "rois", f"box_output_param {{ {fields} }}"),
            layer("ROIAlign", "x rois", "y", bins),
            layer(
                "ProposalTarget", "rois truth", "a b c d e f", "proposal_target_param {cls_num: 2}"
            ),
        )
    )
    assert model.a.layer.ms_cnn


def test_a_placeholder_for_regions_is_checked_when_it_runs():
    pooling = layer("ROIPooling", "x rois", "y", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }")
    model = torchcaffe.load(define(inputs(x=(1, 1, 4, 4), rois=(1, 4)), pooling))
    x = torch.arange(16.0).view(1, 1, 4, 4)
    assert model.input_shapes["rois"] == (1, 5)
    assert model(x, torch.tensor([[0.0, 0, 0, 1, 1]])).item() == 5
    with pytest.raises(ShapeError, match=r"'y' \(ROIPooling\).* \(R, 5\), but have \(1, 4\)"):
        model(x, torch.zeros(1, 4))


@pytest.mark.parametrize(
    ("indices", "other", "joined"),
    [((2, 1), (2, 3), (2, 7)), ((1,), (1, 3), (1, 7)), ((2, 1), (2, 3, 4), (2, 4, 4))],
)
def test_embed_loses_an_axis_only_where_bvlcs_could_not_be_joined(indices, other, joined):
    embed = layer("Embed", "i", "e", "embed_param { input_dim: 3 num_output: 4 }")
    model = torchcaffe.load(define(inputs(i=indices, x=other), embed, layer("Concat", "x e")))
    assert model(torch.zeros(indices), torch.zeros(other)).shape == joined


def test_fpns_proposal_layer_is_not_taken_for_faster_rcnns():
    block = 'python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" }'
    with pytest.raises(torchcaffe.UnsupportedError, match="allow_python"):
        torchcaffe.load(define(inputs(x=(1, 3)), layer("Python", "x x x x x", "y", block)))


BINS = "pooled_h: 2 pooled_w: 2"


@pytest.mark.parametrize(
    ("kind", "bottoms", "settings", "said"),
    [
        ("ROIAlign", "x r", f"roi_align_param {{ {BINS} }}", "give its sampling_ratio"),
        ("ROIAlign", "x r", f"roi_align_param {{ {BINS} sampling_ratio: 2 roi_end_mode: 1 }}", "0"),
        ("ROIWarping", "x x", f"roi_warping_param {{ {BINS} }}", r"shape \(R, 5\)"),
        ("RotateROIPooling", "x r r", f"rotate_pooling_param {{ {BINS} }}", r"shape \(R, 6\)"),
        ("MaskPooling", "x x", "", r"masks must have shape \(2, 1, 4, 4\)"),
        ("Upsample", "x", "upsample_param { stride: 2 stride_h: 3 }", "either stride"),
        ("Upsample", "x", "upsample_param { scale: 2 mode: NEAREST }", "mixes"),
        ("Upsample", "x", "upsample_param { height_scale: 2 }", "height_scale and width_scale"),
        ("DetectionOutput", "x", "detection_output_param { side: 4 keep_top_k: 1 }", "mixes"),
        ("DetectionOutput", "x", "detection_output_param { side: 4 num_classes: 1 }", "biases"),
        ("SoftmaxWithLossOHEM", "r r", "loss_param { normalization: PRE_FIXED }", "PRE_FIXED"),
        ("DecodeBBox", "r r", "", r"deltas must have shape \(R, 8\)"),
        ("DecodeBBox", "r r", "bbox_reg_param { bbox_mean: 0 bbox_std: 1 }", "4 values"),
        ("ScaleRoute", "r", "scale_route_param { low_scale: 9 high_scale: 3 }", "in that order"),
        ("BoxGroupOutput", "x x", "", "a box_group_param for each pair"),
    ],
)
def test_what_a_fork_would_not_take_is_refused(kind, bottoms, settings, said):
    text = inputs(x=(2, 6, 4, 4), r=(2, 5)) + layer(kind, bottoms, "y", settings)
    with pytest.raises(CaffeError, match=rf"layer 'y' \({kind}\): .*{said}"):
        torchcaffe.load(define(text))
