"""What the forks' layers do in TRAIN, and where their backward is not the derivative."""

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import formats
from torchcaffe.graph.reports import check_graph

from ...support import fork_loops as loops
from ...support.fork_case import normal
from ...support.fork_cases import CASES
from ...support.nets import FORCE, define, inputs, layer
from ...support.recording import assert_close

BATCHES = [normal(3, 2, 2, 2) + shift for shift in range(4)]
MOMENTS = [np.array(loops.moments(batch)) for batch in BATCHES]


def statistics_after_training(kind, settings, device, **options):
    """Each driver's parameters."""
    definition = define(inputs(x=BATCHES[0].shape), layer(kind, settings=settings))
    options |= {"phase": "train", "device": device}
    net, model = torchcaffe.Net(definition, **options), torchcaffe.load(definition, **options)
    for batch in BATCHES:
        net.forward(x=batch)
        model(batch)
    yield [blob.data.flatten() for blob in net.params["y"]]
    yield [tensor.flatten() for tensor in model.y.tensors()]


@pytest.mark.parametrize("inverse", [False, True])
def test_bn_keeps_moving_averages(inverse, device):
    want = np.array([[0.0, 0.0], [inverse, inverse]])
    for mean, variance in MOMENTS:
        want = 0.75 * want + 0.25 * np.array(
            [mean, (variance + 1e-5) ** -0.5 if inverse else variance]
        )
    options = {"fork_options": ["bn_inverse_std"] * inverse}
    for blobs in statistics_after_training("BN", "bn_param { momentum: 0.75 }", device, **options):
        assert_close(torch.stack(blobs[2:]), want)


def test_nvidias_first_two_batches_replace_its_statistics(device):
    want = (MOMENTS[1] * 0.75 + MOMENTS[2] * 0.25) * 0.75 + MOMENTS[3] * 0.25 + [[0], [0.5]]
    settings = "batch_norm_param { scale_bias: true moving_average_fraction: 0.75 eps: 0.5 }"
    for blobs in statistics_after_training("BatchNorm", settings, device):
        assert_close(torch.stack(blobs[:2]), want)
        assert [blob.tolist() for blob in blobs[2:]] == [[1], [1, 1], [0, 0]]


def test_intel_keeps_sums_as_bvlc_does(device):
    weights = [0.5**age for age in (3, 2, 1, 0)]
    want = sum(w * m for w, m in zip(weights, MOMENTS, strict=True)) * [[1], [12 / 11]]
    settings = "batch_norm_param { use_weight_bias: true moving_average_fraction: 0.5 }"
    for blobs in statistics_after_training("BatchNorm", settings, device):
        assert_close(torch.stack(blobs[:2]), want)
        assert blobs[2] == sum(weights)


@pytest.mark.parametrize(
    ("kind", "settings", "want"),
    [
        ("BN", "", [2, 2, 0, 0]),
        ("BN", "bn_param { frozen: true }", [0, 0, 0, 0]),
        ("BatchNorm", "batch_norm_param { scale_bias: true }", [0, 0, 0, 1, 1]),
    ],
)
def test_some_forks_overrule_param_entries(kind, settings, want):
    entries = "param { lr_mult: 2 decay_mult: 2 }" * 4
    graph = torchcaffe.graph.resolve(
        define(inputs(x=(2, 3)), layer(kind, settings=entries + settings))
    )
    check_graph(graph)
    assert [p.lr_mult for p in graph.params] == [p.decay_mult for p in graph.params] == want


@pytest.mark.parametrize(
    ("setting", "phase", "kept"),
    [
        ("scale_train: false", "train", 1),
        ("sample_weights_test: true", "train", 4),
        ("sample_weights_test: true", "test", 4),
    ],
)
def test_dropout(setting, phase, kept, device):
    dropout = layer("Dropout", settings=f"dropout_param {{ dropout_ratio: 0.75 {setting} }}")
    net = torchcaffe.Net(define(FORCE, inputs(x=(4000,)), dropout), phase=phase, device=device)
    y = net.forward(x=np.ones(4000))["y"]
    assert y.unique().tolist() == [0, kept]
    assert 900 < y.count_nonzero() < 1100
    assert torch.equal(net.backward(y=np.ones(4000))["x"], y)


def test_center_loss_moves_centres_whatever_its_weight(device):
    case = CASES["center_loss"]
    (x, labels), (centers,) = case.bottoms, case.blobs
    pull, dx = np.zeros_like(centers), np.zeros_like(x)
    for n, label in enumerate(labels.astype(int)):
        pull[label] += (centers[label] - x[n].ravel()) / (sum(labels == label) + 1)
        dx[n] = 0.25 * (x[n] - centers[label].reshape(x[n].shape)) / len(x)
    net = case.build(torchcaffe.Net, device=device)
    net.forward(case.inputs)
    assert_close(net.backward(y=0.25)["x0"], dx)
    assert_close(net.params["y"][0].diff, pull)


def test_unpooling_lets_the_last_value_win_and_gives_each_the_gradient(device):
    text = inputs(x=(1, 1, 1, 3), mask=(1, 1, 1, 3)) + layer("Upsample", "x mask")
    net = torchcaffe.Net(define(FORCE, text), device=device)
    x, mask = np.array([[[[5.0, 6, 2]]]]), np.array([[[[3.0, 7, 3]]]])
    assert_close(net.forward(x=x, mask=mask)["y"], loops.unpool(x, mask, (2, 6)))
    assert net.backward(y=np.arange(12).reshape(1, 1, 2, 6))["x"].flatten().tolist() == [3, 7, 3]


def test_unpooling_undoes_pooling_and_explains_a_wrong_size():
    pooling = layer("Pooling", "x", "p mask", "pooling_param { kernel_size: 2 stride: 2 }")
    model = torchcaffe.load(define(inputs(x=(1, 1, 2, 4)), pooling, layer("Upsample", "p mask")))
    x = torch.tensor([[[[1.0, 4, 7, 0], [2, 3, 5, 6]]]], requires_grad=True)
    assert model(x).tolist() == [[[[0, 4, 7, 0], [0, 0, 0, 0]]]]
    model(x).sum().backward()
    assert x.grad.tolist() == [[[[0, 1, 1, 0], [0, 0, 0, 0]]]]

    small = layer("Upsample", "p mask", settings="upsample_param { upsample_h: 1 upsample_w: 2 }")
    with pytest.raises(torchcaffe.UsageError, match=r"mask index 2 .*set upsample_h"):
        torchcaffe.load(define(inputs(x=(1, 1, 2, 4)), pooling, small))(x)


def test_relu6_has_no_gradient_at_its_corners():
    net = torchcaffe.Net(define(FORCE, inputs(x=(5,)), layer("ReLU6", tops="x", name="relu")))
    net.forward(x=[-1, 0, 3, 6, 7])
    assert net.backward(x=np.ones(5))["x"].tolist() == [0, 0, 1, 0, 0]


def test_the_norm_passes_no_gradient_without_bp_norm():
    net = torchcaffe.Net(define(FORCE, inputs(x=(1, 2)), layer("Normalize", tops="y norm")))
    assert_close(net.forward(x=[[3, 4]])["norm"], [[[[5]]]])
    assert not net.backward(y=np.zeros((1, 2, 1, 1)), norm=np.ones((1, 1, 1, 1)))["x"].any()


@pytest.mark.parametrize(
    "name", ["mish", "bn", "bn_train", "segnet_bn_inference", "nvidia_train", "unit_norm"]
)
def test_working_in_place_changes_no_gradient(name):
    case, found = CASES[name], []
    for top in ("y", "x0"):
        text = case.text.replace('top: "y"', f'top: "{top}"') + layer("ReLU", top, top, name="relu")
        net = torchcaffe.Net(define(FORCE, text), case.weights, phase=case.phase)
        y = net.forward(case.inputs)[top]
        dx = net.backward({top: y.sin()})["x0"]
        found.append([dx.flatten(), *(blob.diff for blob in net.learnable_params)])
    torch.testing.assert_close(*found)


def loss_net(kind, bottoms, settings="", shape=(2, 4, 3, 5)):
    return define(FORCE, inputs(a=shape, b=shape), layer(kind, bottoms, settings=settings))


@pytest.mark.parametrize(
    ("bottoms", "settings", "options", "divisor"),
    [
        ("a b", "", ["rfcn_loss"], 30),
        ("a b a", "loss_param { normalize: true }", ["rfcn_loss"], 30),
        ("a b", "loss_param { normalize: false }", ["rfcn_loss"], 2),
        ("a b", "loss_param { normalization: NONE }", ["rfcn_loss"], 1),
        ("a b", "loss_param { normalization: NONE }", ["fast_rcnn_loss"], 2),
        ("a b", "loss_param { normalization: BATCH_SIZE }", [], 2),
        ("a b", "", [], 2),
        ("a b a a", "", [], 2),
        ("a b a a", "", ["rfcn_loss"], 2),
        ("a b", "smooth_l1_loss_param { sigma: 1 }", [], 2),
    ],
)
def test_smooth_l1_divides_as_its_fork_does(bottoms, settings, options, divisor):
    net = torchcaffe.Net(loss_net("SmoothL1Loss", bottoms, settings), fork_options=options)
    loss = net.forward(a=np.ones((2, 4, 3, 5)), b=np.full((2, 4, 3, 5), -2))["y"]
    assert loss.item() == pytest.approx(120 * 2.5 / divisor)
    assert_close(net.backward()["b"], np.full((2, 4, 3, 5), -1 / divisor))


def test_smooth_l1_is_refused_once_a_size_makes_the_forks_differ():
    model = torchcaffe.load(loss_net("SmoothL1Loss", "a b a", shape=(2, 4, 1, 1)))
    assert model(torch.ones(2, 4, 1, 1), torch.zeros(2, 4, 1, 1)) == 2
    with pytest.raises(torchcaffe.DefinitionError, match=r"by 2, and R-FCN's by 6"):
        model(torch.ones(2, 4, 1, 3), torch.zeros(2, 4, 1, 3))


def test_smooth_l1_of_two_bottoms_is_in_doubt_beside_rfcns_pooling():
    block = "psroi_pooling_param { spatial_scale: 1 output_dim: 1 group_size: 2 }"
    definition = define(
        inputs(x=(1, 4, 6, 6), rois=(3, 5), goal=(3, 1, 2, 2)),
        layer("PSROIPooling", "x rois", "pooled", block),
        layer("SmoothL1Loss", "pooled goal"),
    )
    with pytest.raises(torchcaffe.DefinitionError, match=r"by 3, and R-FCN's by 12"):
        torchcaffe.Net(definition)


def test_heds_loss_passes_over_other_labels_but_gives_them_a_gradient():
    x, labels = normal(2, 1, 2, 3), np.array([1, 0, 0, 0, 0.5, 0, 1, 1, 0, 1, 2, 0])
    definition = loss_net("SigmoidCrossEntropyLoss", "a b", shape=x.shape)
    net = torchcaffe.Net(definition, fork_options=["hed_crop", "hed_loss"])
    loss, diff = loops.balanced_loss(x, labels.reshape(x.shape))
    assert_close(net.forward(a=x, b=labels.reshape(x.shape))["y"], loss)
    assert_close(net.backward()["a"], diff)


def test_hed_crop_leaves_the_loss_to_be_chosen():
    definition = loss_net("SigmoidCrossEntropyLoss", "a b")
    with pytest.raises(torchcaffe.DefinitionError, match=r"layer 'y' .*'hed_loss'"):
        torchcaffe.Net(definition, fork_options="hed_crop")
    assert torchcaffe.load(definition, outputs="a", fork_options="hed_crop").output_names == ["a"]
    plain = loss_net("SigmoidCrossEntropyLoss", "a b", "loss_param { normalization: BATCH_SIZE }")
    loss = torchcaffe.Net(plain, fork_options="hed_crop").forward()["y"]
    assert loss.item() == pytest.approx(60 * np.log(2))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("file", ["w.caffemodel", "w.h5"])
@pytest.mark.parametrize(
    ("given", "legacy", "saved"),
    [
        ((1, 3), False, (1, 3)),
        ((1, 1, 1, 3), True, (1, 3)),
        ((1, 3, 1, 1), False, (1, 3, 1, 1)),
        ((1, 3, 1, 1), True, (1, 3, 1, 1)),
    ],
)
def test_bn_is_saved_in_the_shape_that_its_fork_loads(given, legacy, saved, file, late, tmp_path):
    values = np.arange(12, dtype="f").reshape(4, *given)
    blobs = {index: formats.StoredBlob(blob, legacy=legacy) for index, blob in enumerate(values)}
    weights = formats.StoredWeights([formats.StoredLayer("y", blobs)])
    definition = define(inputs(x=(1, 3, 2, 2)), layer("BN"))
    net = torchcaffe.Net(definition, None if late else weights)
    if late:
        net.copy_from(weights)
    net.save(tmp_path / file)
    (written,) = (one for one in formats.read_weights(tmp_path / file).layers if one.blobs)
    assert [blob.data.tolist() for blob in written.blobs.values()] == [
        blob.reshape(saved).tolist() for blob in values
    ]
    state = torchcaffe.load(definition, weights).state_dict()
    assert {tensor.shape for tensor in state.values()} == {(1, 3, 1, 1)}


@pytest.mark.parametrize(("name", "passes"), [("segnet_bn_inference", 1), ("bn", 2)])
def test_only_segnets_bn_overwrites_its_parameter_diffs(name, passes):
    case = CASES[name]
    net, diff = case.build(torchcaffe.Net), np.ones_like(case.bottoms[0])
    for _ in range(2):
        net.forward(case.inputs)
        net.backward(y=diff)
    assert_close(net.params["y"][1].diff, passes * diff.sum((0, 2, 3), keepdims=True))
