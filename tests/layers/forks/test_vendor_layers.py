"""The layers of Synopsys' Caffe, Intel's training toolbox and SkimCaffe, against plain loops."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeError, ConversionError
from torchcaffe.solvers import from_solver

from ...support.fork_case import Case, normal
from ...support.nets import conv, define, inputs, layer, write
from ...support.recording import assert_close
from ...support.reference import FULL
from ...support.vendor_draws import DRAWS

PICTURE = inputs(x=(1, 2, 6, 6))


@pytest.mark.parametrize("name", DRAWS)
def test_every_way_in_gives_the_loops_top(name, device):
    for seed in range(30 if FULL else 1):
        draw = DRAWS[name](np.random.default_rng(seed))
        want, model = draw.expected()["y"], draw.build(torchcaffe.load, device=device)
        assert_close(draw.build(torchcaffe.Net, device=device).forward(draw.inputs)["y"], want)
        given = [torch.tensor(x, device=device).float() for x in draw.bottoms]
        forms = [model, torchcaffe.optimize(model)] if draw.phase == "test" else [model]
        if name.endswith("detections"):
            with pytest.raises(ConversionError, match=rf"layer 'y' \({draw.kind}\)"):
                torchcaffe.to_torch(model)
        elif name != "darknet_batch_norm_train":
            forms.append(torchcaffe.to_torch(model))
        for form in forms:
            with torch.no_grad():
                assert_close(form(*given), want, f"{draw.settings} in {type(form).__name__}")


def test_same_padding_follows_the_size():
    draw = DRAWS["convolution_true"](np.random.default_rng(2))
    model = draw.build(torchcaffe.load)
    plain = torchcaffe.to_torch(model)
    for size in (5, 6, 7):
        x = normal(1, 2, size, size + 1)
        want = replace(draw, bottoms=[x]).expected()["y"]
        for form in (model, plain):
            assert_close(form(torch.tensor(x).float()), want)


def diffs(case, g):
    net = case.build(torchcaffe.Net)
    net.forward(case.inputs)
    return net.backward({"y": g})["x0"]


def test_a_relus_limits_cut_its_gradient_by_the_bottom():
    x, block = np.array([-9, -2, -0.5, 1, 5.0]), "negative_slope: 0.25 minimum: -1 maximum: 4"
    case = Case("ReLU", f"relu_param {{ {block} }}", [x], None)
    assert_close(diffs(case, np.ones(5)), np.array([0, 0, 0.25, 1, 0]))


def test_grns_dummy_backward_passes_the_diff_on():
    draw = DRAWS["grn_true"](np.random.default_rng(0))
    assert_close(diffs(draw, g := normal(*draw.bottoms[0].shape)), g)


def test_scale_filter_draws_a_factor_for_each_channel_of_each_item():
    block = "scale_filter_param { min_scale: 2 max_scale: 3 }"
    case = Case("ScaleFilter", block, [np.ones((4, 5, 2, 2))], None, phase="train")
    net = case.build(torchcaffe.Net)
    y = net.forward(case.inputs)["y"].clone()
    assert len(y.unique()) == len(y[:, :, 0, 0].unique()) == 20
    assert 2 <= y.min() <= y.max() <= 3
    assert torch.equal(net.backward({"y": torch.ones_like(y)})["x0"], y)


def test_a_parameter_starts_from_its_filler():
    block = "parameter_param { shape { dim: 2 } filler { value: 3 } }"
    assert torchcaffe.load(define(layer("Parameter", "", "y", block)))().tolist() == [3, 3]


def test_skimcaffes_fields_do_not_change_a_forward_pass():
    text = conv(settings="num_output: 2 kernel_size: 3 conv_mode: DIRECT_SCONV")
    masked = text.replace(
        "convolution_param", "connectivity_mode: DISCONNECTED_GRPWISE convolution_param"
    )
    model, x = torchcaffe.load(define(PICTURE, masked)), torch.randn(1, 2, 6, 6)
    assert_close(model(x), torch.conv2d(x, model.y.weight, model.y.bias).numpy(force=True))
    with pytest.raises(torchcaffe.UnsupportedError, match=r"layer 'y'.*torch\.nn\.utils\.prune"):
        torchcaffe.load(define(PICTURE, masked), phase="train")


def window(block, more):
    return f"{block}_param {{ kernel_size: 3 {'num_output: 2' * (block != 'pooling')} {more} }}"


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("Convolution", window("convolution", "pad: 1 pad_l: 1"), "only one of pad"),
        ("Convolution", window("convolution", "pad_type: 2"), "pad_type must be"),
        ("Convolution", window("convolution", "pad_l: -9"), "cut more than there is"),
        ("Deconvolution", window("convolution", "pad_type: 1"), "Convolution only"),
        ("ConvolutionDepthwise", window("convolution", "pad_l: 1"), "a Pad layer"),
        ("Pooling", window("pooling", "pad_r: 3"), "smaller than the kernel"),
        ("Pooling", "pooling_param { global_pooling: true pad_l: 1 }", "take no padding"),
        ("NdPooling", "pooling_param { pool: AVE_EXC_PAD }", "over two axes"),
        ("Squeeze", "squeeze_param { axis: 1 }", "must have size 1"),
        ("Pad", "pad_param { paddings: [1, 1] }", "two paddings for each axis"),
        ("DepthToSpace", "depth_to_space_param { block_size: 2 }", "no multiple of 4"),
        ("ResizeBilinear", 'resize_bilinear_param { data_format: "NCHWD" }', "data_format"),
        ("Mul", "mul_param { mul_shape: 4 }", "do not broadcast"),
        ("ReLU", "relu_param { output_scale: 0.5 }", "output_scale"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_place(kind, settings, words):
    with pytest.raises(CaffeError, match=rf"net\.prototxt:2: layer 'y'.*{words}"):
        torchcaffe.load(define(PICTURE, layer(kind, settings=settings)))


def test_jacintos_rounding_and_pruning_are_refused_with_the_way_out(tmp_path):
    relu = PICTURE + layer("ReLU")
    assert torchcaffe.load(define("quantize: false\n", relu))(-torch.ones(1, 2, 6, 6)).sum() == 0
    with pytest.raises(torchcaffe.UnsupportedError, match=r":1: .*quantize.*run in floats"):
        torchcaffe.load(define("quantize: true\n", relu))
    text = 'base_lr: 0.5 lr_policy: "fixed" display_sparsity: 9 ignore_shape_mismatch: true\n'
    optimizer, _ = from_solver(write(tmp_path, text), torch.nn.Linear(1, 1))
    assert optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(torchcaffe.UnsupportedError, match=r":2: .*sparse_mode.*train all weights"):
        from_solver(write(tmp_path, text, "sparse_mode: SPARSE_UPDATE"), torch.nn.Linear(1, 1))
