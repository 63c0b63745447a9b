"""Fork fields, and names that have several meanings."""

import copy
import csv
import pickle

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeWarning, UnsupportedError, WeightsError, converters
from torchcaffe.formats import schema, write_weights
from torchcaffe.formats.prototxt import parse_solver
from torchcaffe.graph.dialects import settle
from torchcaffe.layers import registry
from torchcaffe.layers.registry import readers_of

from ..support.fork_case import stored
from ..support.fork_cases import CASES, SCALE, X, nd
from ..support.nets import conv, define, inputs, layer, write
from ..support.recording import assert_close
from ..support.reference import SHARED, needs_shared

SETTLED = ["segnet_bn_by_weights", "nvidia_old_order", "intel_by_weights", "intel_without_bias"]


def test_harmless_fields_are_accepted():
    text = 'engine: "MKLDNN" default_forward_type: FLOAT16 global_grad_scale: 100\n'
    block = "pooling_param { kernel_size: 2 pool: AVE engine: MKL2017 avg_include_pad: true }"
    pooling = layer("Pooling", settings=f'engine: "CAFFE" forward_math: FLOAT16 {block}')
    model = torchcaffe.load(define(text, inputs(x=(1, 1, 2, 2)), pooling))
    assert model(torch.tensor([[[[1, 2], [3, 2049.5]]]])).item() == 513.875
    solver = 'solver_data_type: FLOAT16 store_blobs_in_old_format: true eval_type: "classification"'
    assert parse_solver(f"base_lr: 0.5 {solver}", "solver").base_lr == 0.5


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("Convolution", "convolution_param { relu: true }", "convolution_param.relu: true"),
        ("Convolution", "convolution_param { fusion_type : 1 }", "fusion_type: 1"),
        ("Convolution", "convolution_param { tf_pad: SAME }", "convolution_param.tf_pad"),
        ("InnerProduct", "inner_product_param { relu: true }", "relu: true"),
        ("Pooling", "pooling_param { avg_include_pad: false }", "avg_include_pad: false"),
        ("BatchNorm", "batch_norm_param { stats_batch_size: 2 }", "stats_batch_size: 2"),
        ("SoftmaxWithLoss", "loss_param { normalization: PRE_FIXED }", "PRE_FIXED"),
        ("Yolov3DetectionOutput", "yolov3_detection_output_param { gaussian_box: true }", "gauss"),
        ("ReLU", "forward_type: INT", "forward_type: INT"),
        ("RegionLoss", "", "YOLO detectors can be run, but not trained"),
    ],
)
def test_fields_that_change_results_are_refused_by_name(kind, settings, named):
    with pytest.raises(UnsupportedError, match=f"net.prototxt:2: layer 'y' .*{named}"):
        torchcaffe.load(define(inputs(x=(1, 1, 2, 2)), layer(kind, settings=settings)))


@pytest.mark.parametrize(
    "setting",
    [
        "warmup_iter: 5",
        "rampup_interval: 5",
        "net_param { layer { data_param { shuffle: true } } }",
    ],
)
def test_solver_fields_that_change_results_are_refused(setting):
    with pytest.raises(UnsupportedError, match=r"solver:2: .*(eval_type|up_i|shuffle)"):
        parse_solver(f"base_lr: 1\n{setting}", "solver")


def test_every_block_of_a_fork_has_its_reader():
    ours, stock = (view.LayerParameter.DESCRIPTOR for view in (schema.text(), schema.bvlc()))
    blocks = {f.name for f in ours.fields if f.message_type} - set(stock.fields_by_name)
    blocks -= {"annotated_data_param", "video_data_param", "sequence_data_param"}  # of feeds
    assert [b for b in blocks - {"split_param", *schema._custom_blocks} if not readers_of(b)] == []


@needs_shared
def test_defaults_are_the_forks():
    """For each block, as the fork that we follow has them."""
    forks = "weiliu89/caffe@48 rbgirshick sanghoon hszhao farmingyard ydwen eric612 BVLC".split()  # noqa: SIM905
    with (SHARED / "spec/schema-forks.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["default"]]
    checked = 0
    for row in rows:
        kind = getattr(schema.text(), row["message"], None)
        field = kind and kind.DESCRIPTOR.fields_by_name.get(row["field"])
        if field and row["fork"].startswith(tuple(forks)) and row["message"] != "UpsampleParameter":
            ours, theirs = getattr(kind(), field.name), row["default"].strip("'")
            if field.enum_type:
                assert schema.enum_name(kind(), field.name) == theirs, row
            elif isinstance(ours, bool | str):
                assert str(ours).lower() == theirs.lower(), row
            else:
                assert ours == pytest.approx(float(theirs)), row
            checked += 1
    assert checked > 50


@pytest.mark.parametrize(
    ("kind", "bottoms", "settings", "message"),
    [
        (
            "Pooling",
            "x",
            "pooling_param { kernel_size: 2 ceil_mode: true round_mode: FLOOR }",
            "disagree",
        ),
        ("Pooling", "x", nd("pooling", "kernel_size: 3", kernel=(2, 2)), "or as a list, not both"),
        ("Convolution", "x", nd("convolution", "num_output: 1", pad=(1, 1)), "'pad_shape'"),
        (
            "NdPooling",
            "x",
            nd("pooling", "pool: AVE", kernel=(3, 3), stride=(2, 2)),
            "past the end",
        ),
        ("NdPooling", "x", nd("pooling", kernel=(1, 1), stride=(4, 4)), "past the end"),
        ("NdPooling", "x", nd("pooling", kernel=(2, 2, 2)), "must have 5 axes"),
        ("NdConvolution", "x", nd("convolution", "num_output: 1", kernel=(2,)), "must have 3 axes"),
        ("NdConvolution", "x", nd("convolution", kernel=(2, 2), pad=(1,)), "as many sizes"),
        ("BN", "x", "bn_param { bn_mode: LEARN eps: 0.1 }", "mixes SegNet's"),
        ("BatchNorm", "x", "batch_norm_param { scale_bias: true bias_term: false }", "mixes NV"),
        ("Normalize", "x", "norm_param {} normalize_param {}", "give either"),
        ("Normalize", "x", 'normalize_param { normalize_type: "L3" }', "must be"),
        ("Dropout", "x", "dropout_param { scale_train: false sample_weights_test: true }", "both"),
        ("Upsample", "x", "upsample_param { upsample_h: 8 upsample_w: 8 }", "second bottom"),
        ("Upsample", "x", "", "give a scale"),
        ("Upsample", "x", "upsample_param {}", "give a scale"),
        ("Upsample", "x", "interp_param { zoom_factor: 2 }", "give a scale"),
        ("Upsample", "x x", "upsample_param { scale: 3 pad_out_h: true }", "scale of 2"),
        ("Upsample", "x x", "upsample_param { scale_h: 2 }", "both scale_h and scale_w"),
        ("Interp", "x", "interp_param { height: 3 }", "both height and width"),
        ("Interp", "x", "interp_param { zoom_factor: 2 pad_beg: 1 }", "not be above 0"),
        ("Interp", "x", "interp_param { zoom_factor: 2 pad_end: -4 }", "leave nothing"),
        ("Reorg", "x", "", "give a stride"),
        ("Reorg", "x", "reorg_param { stride: 3 }", "multiple of 9"),
        ("ShuffleChannel", "x", "shuffle_channel_param { group: 3 }", "do not divide"),
        ("Axpy", "x x x", "", "one value for each channel"),
        ("CropCenter", "x", "crop_center_param { crop_size: 1 }", "for each axis"),
        ("CropCenter", "x", "crop_center_param { crop_size: [0, 0, 2, 0] }", "leaves nothing"),
        ("ROIPooling", "x x", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", r"\(R, 5\)"),
        ("PSROIPooling", "x x", "", "give spatial_scale"),
        ("SmoothL1Loss", "x x", "loss_param { normalization: FULL }", "forks disagree"),
        ("SmoothL1Loss", "x x x", "", "forks disagree.*'fast_rcnn_loss' or 'rfcn_loss'"),
        ("SmoothL1Loss", "x x x x", "loss_param { normalization: NONE }", "forks disagree"),
        ("Proposal", "x x x", "", "at least one ratio"),
        ("Proposal", "x x x", "proposal_param { ratio: 1 scale: 1 }", "one image at a time"),
        (
            "Yolov3DetectionOutput",
            "x",
            "yolov3_detection_output_param { num_classes: 1 }",
            "mask_g",
        ),
        (
            "Python",
            "x x x",
            'python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" '
            "param_str: \"'feat_stride': 16, 'top': 5\" }",
            "'top': 5. in param_str",
        ),
    ],
)
def test_bad_settings(kind, bottoms, settings, message):
    with pytest.raises(torchcaffe.CaffeError, match=f"net.prototxt:2: layer 'y' .*{message}"):
        torchcaffe.load(define(inputs(x=X.shape), layer(kind, bottoms, settings=settings)))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("ConvolutionDepthwise", "convolution_param { num_output: 8 kernel_size: 1 }", "4 outputs"),
        (
            "DepthwiseConvolution",
            "convolution_param { num_output: 4 group: 4 kernel_size: 2 dilation: 2 }",
            "on a GPU the fork ignores it",
        ),
        ("ReLU", "relu6_param { negative_slope: 1 }", "only type 'ReLU6' reads"),
        ("NdPooling", nd("pooling", "stride: 2", kernel=(2, 2)), "does not read 'stride'"),
        ("BatchNorm", "batch_norm_param { scale_bias: true use_global_stats: false }", "phase"),
    ],
)
def test_settings_that_a_fork_passes_over_give_a_warning(kind, settings, message):
    with pytest.warns(CaffeWarning, match=message):
        torchcaffe.load(define(inputs(x=X.shape), layer(kind, settings=settings)))


@pytest.mark.parametrize("name", [*SETTLED, "bn_inverse_std"])
def test_a_settled_definition_stands_alone(name):
    case = CASES[name]
    original = define(case.text)
    before = copy.deepcopy(original)
    settled, _ = settle(original, case.weights, case.fork_options)
    assert original.message == before.message != settled.message
    net = torchcaffe.Net(pickle.loads(pickle.dumps(settled)))
    net.copy_from(case.weights)
    assert_close(net.forward(case.inputs)["y"], case.expected()["y"])


@pytest.mark.parametrize("name", SETTLED)
def test_weights_that_come_too_late_to_choose_are_refused(name):
    case = CASES[name]
    net = torchcaffe.Net(define(case.text.replace("param { lr_mult: 1 }", "")))
    with pytest.raises(WeightsError, match=r"layer 'y' .*give them when the net is built"):
        net.copy_from(case.weights)


def test_late_weights_may_be_in_nvidias_old_order_but_not_intels():
    filler = layer("BatchNorm", "x0", settings="batch_norm_param { bias_filler {} }")
    definition = define(inputs(x0=X.shape), filler)
    net, old, intel = (
        torchcaffe.Net(definition),
        CASES["nvidia_old_order"],
        CASES["intel_by_weights"],
    )
    net.copy_from(old.weights)
    assert_close(net.forward(x0=X)["y"], old.expected()["y"])
    with pytest.raises(WeightsError, match="are Intel's"):
        net.copy_from(intel.weights)
    assert_close(torchcaffe.load(definition, intel.weights)(X), intel.expected()["y"])


def test_one_channel_goes_by_the_order_of_the_other_layers():
    text = inputs(x=(1, 1), wide=(1, 2)) + layer("BatchNorm") + layer("BatchNorm", "wide", "z")
    weights = stored(y=[[3], [1], [5], [4], [9]], z=[*np.ones((4, 2)), [9]])
    assert_close(torchcaffe.Net(define(text), weights).forward(x=[[7]])["y"], [[4]])


NORM_AND_SCALE = (
    inputs(x=X.shape)
    + layer("BatchNorm")
    + layer("Scale", "y", "y", "scale_param { bias_term: true }", "scale")
)


@pytest.mark.parametrize("name", ["intel_by_weights", "nvidia_old_order"])
def test_a_scale_without_weights_takes_the_last_blobs_of_its_batch_norm(name):
    case = CASES[name]
    late = torchcaffe.Net(define(NORM_AND_SCALE))
    late.copy_from(case.weights)
    model = torchcaffe.load(define(NORM_AND_SCALE), case.weights)
    assert_close(late.forward({"x": X})["y"], case.expected()["y"])
    assert_close(model(torch.tensor(X).float()), case.expected()["y"])
    assert_close(model.scale.weight, SCALE)


def test_a_scale_with_weights_comes_on_top_of_five_blobs():
    case = CASES["intel_by_weights"]
    weights = stored(y=case.blobs, scale=[np.full(4, 2), np.ones(4)])
    model = torchcaffe.load(define(NORM_AND_SCALE), weights)
    for loaded in (model, torchcaffe.load(define(NORM_AND_SCALE), model.state_dict())):
        assert_close(loaded(torch.tensor(X).float()), 2 * case.expected()["y"] + 1)


@pytest.mark.parametrize("name", ["intel_by_weights", "intel_without_bias", "nvidia_old_order"])
def test_a_vendors_batch_norm_has_torchs_own_as_its_stock_form(name):
    case = CASES[name]
    plain = torchcaffe.to_torch(case.build(torchcaffe.load))
    assert type(plain.y) is torch.nn.BatchNorm2d
    assert_close(plain(torch.tensor(X).float()), case.expected()["y"])


def test_intels_fields_on_three_blobs_are_bvlcs_layer():
    text = inputs(x=(1, 1)) + layer(
        "BatchNorm", settings="batch_norm_param { filler { value: 5 } }"
    )
    net = torchcaffe.Net(define(text), stored(y=[[2], [8], [2]]))
    assert_close(net.forward(x=[[7]])["y"], [[3]])


def test_a_blob_makes_normalize_ssds():
    definition, x = define(inputs(x=(1, 1, 1, 2)), layer("Normalize")), np.array([[[[3.0, 4]]]])
    assert_close(torchcaffe.load(definition, stored(y=[10]))(x), [[[[6, 8]]]])
    assert_close(torchcaffe.load(definition, stored(y=[]))(x), [[[[1, 1]]]])
    with pytest.raises(WeightsError, match="when the net is built"):
        torchcaffe.Net(definition).copy_from(stored(y=[10]))


def crop_net(up="kernel_size: 4 stride: 2", crop=""):
    """Its deconvolution's cell p lies over the input's p - 3 and p - 5."""
    return (
        inputs(x=(1, 1, 8, 8))
        + conv("x", "a", "num_output: 1 kernel_size: 3 pad_h: 3 pad_w: 5")
        + layer("ReLU", "a", "a", name="relu")
        + layer("Pooling", "a", "b", "pooling_param { kernel_size: 2 stride: 2 }")
        + conv("b", "c", f"num_output: 1 {up}").replace("Convolution", "Deconvolution")
        + layer("Crop", "c x", settings=crop)
    )


def test_hed_crop_aligns_the_bottoms():
    net = torchcaffe.Net(define(crop_net()), fork_options=["hed_crop"])
    y = net.forward(x=torch.randn(1, 1, 8, 8))["y"]
    assert torch.equal(y, net.blobs["c"].data[:, :, 3:11, 5:13])


def test_a_crop_that_the_forks_cut_differently_needs_a_choice():
    with pytest.raises(torchcaffe.DefinitionError, match=r"'y' \(Crop\) at \(3, 5\).*hed_crop"):
        torchcaffe.Net(define(crop_net()))
    net = torchcaffe.Net(define(crop_net()), fork_options="bvlc_crop")
    y = net.forward(x=torch.randn(1, 1, 8, 8))["y"]
    assert torch.equal(y, net.blobs["c"].data[:, :, :8, :8])
    torchcaffe.Net(define(crop_net(crop="crop_param {}")))
    torchcaffe.load(define(crop_net()), outputs="c")


@pytest.mark.parametrize("up", ["kernel_size: 3 stride: 2", "kernel_size: 4 stride: 4"])
def test_hed_crop_refuses_what_no_offset_aligns(up):
    torchcaffe.Net(define(crop_net(up)))
    with pytest.raises(torchcaffe.DefinitionError, match=r"net.prototxt:6: layer 'y' .*no whole"):
        torchcaffe.Net(define(crop_net(up)), fork_options="hed_crop")


def test_a_solver_takes_a_bare_option_as_a_net_does(tmp_path):
    solver = write(tmp_path, f"net_param {{ {crop_net()} }}", name="solver")
    net = torchcaffe.Solver(solver, fork_options="hed_crop").net
    y = net.forward(x=torch.randn(1, 1, 8, 8))["y"]
    assert torch.equal(y, net.blobs["c"].data[:, :, 3:11, 5:13])


def test_an_unknown_option_is_refused():
    with pytest.raises(torchcaffe.UsageError, match="did you mean 'hed_crop'"):
        torchcaffe.load(define(crop_net()), fork_options=["hed-crop"])


@pytest.mark.parametrize("options", [["hed_crop", "bvlc_crop"], ["rfcn_loss", "fast_rcnn_loss"]])
def test_options_that_contradict_are_refused(options):
    with pytest.raises(torchcaffe.UsageError, match="choose one"):
        torchcaffe.load(define(crop_net()), fork_options=options)


def test_the_commands_take_fork_options(run, tmp_path):
    write(tmp_path, crop_net())
    assert "hed_crop" in run("inspect net.prototxt", expect=1)
    assert "Notes" not in run("inspect net.prototxt --fork-option hed_crop")

    case = CASES["bn_inverse_std"]
    write(tmp_path, case.text)
    write_weights("w", case.weights)
    np.save("x.npy", X)
    run("predict net.prototxt w x.npy -o y.npy --fork-option bn_inverse_std")
    assert_close(np.load("y.npy"), case.expected()["y"])


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", ["ceil_mode", "scale_train", "nvidia", "intel_by_weights"])
@pytest.mark.slow
def test_to_caffe_never_drops_a_forks_setting(name, wrapped, tmp_path):
    case, files = CASES[name], (tmp_path / "net.prototxt", tmp_path / "net.caffemodel")
    model = case.build(torchcaffe.load)
    model = torch.nn.Sequential(model) if wrapped else model
    try:
        converters.to_caffe(model, (torch.tensor(X).float(),), *files, verify=False)
    except torchcaffe.ConversionError:
        assert not files[0].exists()
    else:
        assert_close(torchcaffe.load(*files)(X), case.expected()["y"])


def test_a_users_type_and_block_take_the_place_of_a_forks(monkeypatch, request):
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    monkeypatch.setattr(schema, "_custom_blocks", {})
    request.addfinalizer(schema.text.cache_clear)

    @torchcaffe.register_layer("Normalize", blocks={"norm_param": {"gain": 2.0}})
    class Own(torchcaffe.Layer):
        def __init__(self, spec):
            self.gain = spec.norm_param.gain

        def forward(self, ctx, x):
            return x * self.gain

    assert torchcaffe.load(define(inputs(x=(1,)), layer("Normalize")))(torch.ones(1)) == 2
