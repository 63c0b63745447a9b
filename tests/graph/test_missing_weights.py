"""Nothing infers on made-up weights."""

import pytest
import torch

from torchcaffe import CaffeWarning, Net, WeightsError, load

from ..support.nets import conv, define, inputs, layer

START = inputs(x=(1, 2, 4, 4)) + conv("x", "a", "num_output: 2 kernel_size: 1")
FROZEN = "param { lr_mult: 0 }"


def upsampling(filler, more=FROZEN):
    block = f"num_output: 2 group: 2 kernel_size: 2 stride: 2 bias_term: false {filler}"
    return layer("Deconvolution", "a", "y", f"{more} convolution_param {{ {block} }}")


def scale(name):
    return layer("Scale", "a", "y", f"{FROZEN} scale_param {{ filler {{ value: 3 }} }}", name)


@pytest.fixture
def weights(tmp_path):
    Net(define(START)).save(tmp_path / "w")
    return tmp_path / "w"


@pytest.mark.parametrize(
    "missing",
    [
        upsampling('weight_filler { type: "bilinear" }', ""),
        upsampling('weight_filler { type: "xavier" }'),
        upsampling(""),
        layer("BatchNorm", "a", "y", FROZEN * 3),
    ],
)
def test_a_layer_that_the_file_leaves_out_is_refused_but_for_training(missing, weights):
    with pytest.raises(WeightsError, match="'y'.*made up.*phase=\"train\" or strict=False"):
        load(define(START, missing), weights)
    for options in ({"phase": "train"}, {"strict": False}):
        with pytest.warns(CaffeWarning, match="do not cover these layers: 'y'"):
            load(define(START, missing), weights, **options)


def test_a_frozen_layer_that_the_prototxt_fills_needs_none(weights):
    x = torch.randn(1, 2, 4, 4)
    a = load(define(START), weights)(x)
    torch.testing.assert_close(load(define(START, scale("y")), weights)(x), 3 * a)
    model = load(define(START, upsampling('weight_filler { type: "bilinear" }')), weights)
    assert model.y.weight.flatten().tolist() == [0.25] * 8


def test_unless_the_file_has_it_under_another_name(tmp_path):
    Net(define(START, scale("gain"))).save(tmp_path / "w")
    with pytest.raises(WeightsError, match="'gian'.*'gain' went unused"):
        load(define(START, scale("gian")), tmp_path / "w")


def test_a_start_at_zero_is_announced(weights):
    with pytest.warns(CaffeWarning, match="'y' start at zero"):
        load(define(START, upsampling("", "")), weights, phase="train")
