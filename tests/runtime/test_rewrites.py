"""Each rewrite: what it takes, what it leaves, and that the results stay."""

import pytest
import torch

import torchcaffe
from torchcaffe.kernels import onednn
from torchcaffe.layers.forks.detection.ssd import PriorBox
from torchcaffe.runtime.net_module import program_of

from ..support.nets import conv, fc, inputs, layer
from ..support.ssd_nets import small_ssd
from .support import SCALE, assert_alike, drawn, kinds, norm, relu

X = inputs(x=(2, 4, 7, 6))
SAME = "num_output: 4 kernel_size: 3 pad: 1"
NORM = "BatchNorm + Scale"
SIZES = [(1, 3, 9), (3, 12, 5), (2, 1, 1)]


def check(parts, expected, device, sizes=SIZES, **options):
    model = drawn(X, *parts, device=device, **options)
    fast = torchcaffe.optimize(model)
    assert kinds(fast) == expected
    assert_alike(fast, model, *sizes, device=device)


def test_dropout_and_split_are_dropped(device):
    parts = [layer("Split", "x", "a b"), layer("Dropout", "a", "c"), layer("Concat", "c b")]
    check(parts, ["Concat"], device)


def test_a_dropout_that_drops_or_scales_in_test_stays():
    parts = [layer("Dropout", "x", "a", "phase: TRAIN")]
    parts += [layer("Dropout", "a", "b", "dropout_param { scale_train: false }")]
    assert len(torchcaffe.optimize(drawn(X, *parts)).steps) == 2


@pytest.mark.parametrize("bias", ["true", "false"])
@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
def test_norms_fold_into_a_convolution(kind, bias, kernels, device):
    block = (
        f"convolution_param {{ num_output: 6 group: 2 kernel_size: 3 pad: 1 bias_term: {bias} }}"
    )
    ends = layer("Bias", "y", "z") + layer("Scale", "z", "out", "scale_param { num_axes: 0 }")
    check(
        [layer(kind, "x", "y", block), norm("y"), ends], [f"{kind} + {NORM} + Bias + Scale"], device
    )


@pytest.mark.parametrize("transpose", ["true", "false"])
def test_norms_fold_into_an_inner_product(transpose, kernels, device):
    product = fc().replace("num_output", f"transpose: {transpose} num_output")
    check([product, norm("y"), relu("y")], [f"InnerProduct + {NORM} + ReLU"], device, [(5, 6, 7)])


def test_norms_without_a_product_fold_into_each_other(device):
    check([layer("TanH"), norm("y"), relu("y")], ["TanH", NORM, "ReLU"], device)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BatchNorm", "batch_norm_param { use_global_stats: false }"),
        ("Scale", "scale_param { axis: 2 }"),
        ("Bias", "bias_param { num_axes: 2 }"),
    ],
)
def test_what_is_not_one_number_for_each_channel_stays(kind, settings, device):
    check([conv(settings=SAME), layer(kind, "y", "z", settings)], ["Convolution", kind], device, [])


def test_a_blob_with_another_use_is_not_folded_away(kernels, device):
    parts = [conv(settings=SAME), layer("Scale", "y", "z", SCALE), relu("z")]
    check(parts, ["Convolution", "Scale", "ReLU"], device, outputs=["y", "z"])


def test_layers_that_share_weights_fold_apart(kernels, device):
    shared = [conv("x", top, SAME)[:-2] + 'param { name: "w" } }' + norm(top) for top in "ab"]
    check(shared, [f"Convolution + {NORM}"] * 2, device)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("ReLU", ""), ("ReLU", "relu_param { negative_slope: -0.3 }"), ("ReLU6", "")],
)
def test_an_activation_is_fused(kind, settings, kernels, device):
    strided = conv(settings="num_output: 4 kernel_size: 3 stride: 4")  # it overshoots size 1
    check([strided, layer(kind, "y", "z", settings)], [f"Convolution + {kind}"], device)


@pytest.mark.parametrize("outputs", [["sum"], ["a", "sum"]], ids=["spare", "kept"])
@pytest.mark.parametrize("shortcut", ["x", "a"])
def test_a_residual_sum_is_fused(shortcut, outputs, kernels, device):
    parts = [conv("x", "a", SAME), conv("a", "b", SAME), conv("b", "c", SAME), norm("c")]
    parts += [layer("Eltwise", f"{shortcut} c", "sum"), relu("sum")]
    check(
        parts,
        ["Convolution"] * 2 + [f"Convolution + {NORM} + Eltwise + ReLU"],
        device,
        outputs=outputs,
    )


def test_a_sum_with_the_convolutions_own_bottom(kernels, device):
    parts = [conv("x", "a", SAME), conv("a", "b", SAME), layer("Eltwise", "b a", "sum")]
    leaky = relu("sum", "relu_param { negative_slope: 0.5 }")
    check([*parts, leaky], ["Convolution", "Convolution + Eltwise", "ReLU"], device)


def test_the_later_of_two_convolutions_takes_their_sum(kernels, device):
    parts = [conv("x", "a", SAME), conv("x", "b", SAME), layer("Eltwise", "a b", "sum")]
    check(parts, ["Convolution", "Convolution + Eltwise"], device)


def test_max_pooling_trusts_finite_values(device):
    pooling = layer("Pooling", settings="pooling_param { kernel_size: 3 stride: 2 pad: 1 }")
    check([pooling], ["Pooling"], device)
    parts = [inputs(raw=(2, 4, 7, 6)), conv("raw", "x", SAME), relu("x"), pooling]
    assert program_of(torchcaffe.optimize(drawn(*parts))).steps[-1].trusted


def test_values_are_measured_only_now_and_then():
    parts = [conv(f"b{i}", f"b{i + 1}", SAME) + relu(f"b{i + 1}") for i in range(60)]
    fast = torchcaffe.optimize(drawn(inputs(b0=(1, 4, 3, 3)), *parts))
    steps = program_of(fast).steps
    assert all(step.trusted for step in steps)
    assert 2 <= sum(len(step.gauged) for step in steps) <= 6


def test_priors_are_computed_when_the_size_changes(monkeypatch):
    model, calls, forward = drawn(small_ssd()), [], PriorBox.forward
    fast, x = torchcaffe.optimize(model), torch.randn(1, 3, 24, 32)
    want = [model(x), model(x[..., :20])]
    monkeypatch.setattr(PriorBox, "forward", lambda *args: calls.append(1) or forward(*args))
    torch.testing.assert_close(fast(x), want[0])
    once = len(calls)
    torch.testing.assert_close(fast(x), want[0])
    assert len(calls) == once > 0
    torch.testing.assert_close(fast(x[..., :20]), want[1])
    assert len(calls) == 2 * once


def test_priors_that_the_caller_gets_are_not_remembered():
    box = layer("PriorBox", "x x", "y", "prior_box_param { min_size: 2 variance: 0.1 }")
    fast, x = torchcaffe.optimize(drawn(X, box)), torch.zeros(2, 4, 7, 6)
    fast(x).zero_()
    assert fast(x).any()


def test_weights_are_packed_once_for_a_size(kernels, monkeypatch):
    packed = []
    for name in ("packed_convolution", "packed_linear"):
        pack = getattr(onednn, name)
        monkeypatch.setattr(onednn, name, lambda *args, pack=pack: packed.append(1) or pack(*args))
    fast, x = torchcaffe.optimize(drawn(X, conv(), fc("y", "z"))), torch.randn(2, 4, 7, 6)
    assert torch.equal(fast(x), fast(x))
    assert len(packed) == (0 if kernels == "plain" else 2)


def test_bfloat16_is_for_the_products_and_results_are_float32(kernels, device):
    parts = [conv(settings=SAME), norm("y"), relu("y"), layer("PReLU", "y", "p"), fc("p", "z")]
    model = drawn(X, *parts, device=device)
    fast = torchcaffe.optimize(model, dtype=torch.bfloat16)
    assert [k.weight.dtype for k in fast.steps[::2]] == [torch.bfloat16] * 2
    assert_alike(fast, model, tolerance=0.03, device=device)
