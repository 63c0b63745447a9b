import copy
import logging
import re

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeWarning, Net, UsageError, WeightsError

from ..support.nets import FORCE, conv, define, fc, inputs, layer, shape, write
from ..support.recording import Recording, assert_close
from ..support.reference import needs_caffe, record, run_caffe_python


def times(bottom, top, factor, settings=""):
    return layer("Power", bottom, top, f"power_param {{ scale: {factor} }} {settings}")


CHAIN = FORCE, inputs(x=(2,)), times("x", "a", 2), times("a", "b", 3), times("b", "c", 5)
TRAINABLE = (
    inputs(x=(2, 3), t=(2, 2)),
    fc("x", "h", 3, 'param { name: "w" }'),
    fc("h", "g", 3, 'param { name: "w" }'),
    fc("g", "y"),
    layer("EuclideanLoss", "y t", "loss", "loss_weight: 2"),
)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, ["not_a", "file_stage"]),
        ({"phase": "TRAIN", "level": 2}, ["train", "high", "not_a", "file_stage"]),
        ({"stages": ["a"]}, ["file_stage"]),
        ({"stages": ["a", "b"], "level": 3}, ["both", "file_stage"]),
    ],
)
def test_phase_stage_and_level(options, kept):
    rules = {
        "train": "include { phase: TRAIN }",
        "high": "include { min_level: 1 max_level: 2 }",
        "both": 'include { stage: "a" stage: "b" }',
        "not_a": 'exclude { stage: "a" }',
        "file_stage": 'include { stage: "f" not_stage: "g" }',
    }
    layers = [layer("ReLU", "x", "x", rule, name) for name, rule in rules.items()]
    definition = define('state { phase: TRAIN level: 2 stage: "f" }', inputs(x=(1,)), *layers)
    assert [each.name for each in Net(definition, **options).layers][1:] == kept


def test_ranges_read_the_blobs_as_they_are(device):
    net = Net(define(*CHAIN), device=device)
    assert net.forward(x=[1, 2], end="a")["a"].tolist() == [2, 4]
    assert not net.blobs["b"].data.any()
    net.blobs["a"].data[0] = 10
    assert net.forward(start="b")["c"].tolist() == [150, 60]
    assert net.backward(b=[1, -1], start="b", end="b")["a"].tolist() == [3, -3]
    assert not net.blobs["x"].diff.any()
    assert net.backward(start=1)["x"].tolist() == [6, -6]
    with pytest.raises(UsageError, match="swapped"):
        net.forward(start="c", end="a")
    with pytest.raises(UsageError, match="no layer 'cc'"):
        net.forward(end="cc")


def test_backward_sees_data_edited_after_forward(device):
    net = Net(define(FORCE, inputs(x=(2,)), times("x", "a", 1), layer("ReLU", "a")), device=device)
    net.forward(x=[1, 1])
    net.blobs["a"].data[1] = -1
    assert net.backward(y=[1, 1])["x"].tolist() == [1, 0]


def test_backward_without_its_forward_is_refused():
    pooling = layer("Pooling", settings="pooling_param { kernel_size: 2 }")
    net = Net(define(FORCE, inputs(x=(1, 1, 4, 4)), pooling))
    with pytest.raises(UsageError, match="layer 'y'.*forward"):
        net.backward()
    net.forward()
    net.blobs["x"].reshape(1, 1, 6, 6)
    with pytest.raises(UsageError, match="layer 'y'.*forward"):
        net.backward()
    net.reshape()
    with pytest.raises(UsageError, match="layer 'y'.*forward"):
        net.backward()


def test_views_stay_live_and_results_are_copies(device):
    net = Net(define(*CHAIN), device=device)
    view = net.blobs["c"].data
    first = net.forward(x=[1, 2])["c"]
    net.forward(x=[3])
    assert (view.tolist(), first.tolist()) == ([90, 60], [30, 60])


def test_an_identity_does_not_tie_two_blobs():
    net = Net(define(FORCE, inputs(x=(2,)), layer("Dropout")))
    net.forward(x=[1, 2])
    net.backward(y=[3, 4])
    net.blobs["x"].data.zero_()
    net.blobs["y"].diff.zero_()
    assert (net.blobs["y"].data.tolist(), net.blobs["x"].diff.tolist()) == ([1, 2], [3, 4])


def test_the_callers_tensors_are_left_alone():
    net = Net(define(inputs(x=(2,)), layer("ReLU", "x", "x", name="relu")))
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    with torch.inference_mode():
        assert net.forward(x=x)["x"].tolist() == [0, 1]
    assert not net.forward(x=x)["x"].requires_grad
    assert x.tolist() == [-1, 1]


def test_reshape_and_free_sizes(device):
    net = Net(define(inputs(x=(1, 3, 5, 5)), conv()), device=device)
    net.blobs["x"].reshape(4, 3, 7, 9)
    net.reshape()
    assert net.blobs["y"].shape == (4, 2, 5, 7)
    assert net.forward(x=np.ones((2, 3, 3, 3)))["y"].shape == (2, 2, 1, 1)


def test_a_weighted_top_keeps_its_weight_when_it_grows(device):
    net = Net(define(inputs(x=(2,)), times("x", "y", 1, "loss_weight: 0.5")), device=device)
    net.forward(x=[1, 2, 3])
    assert net.loss == 3
    net.blobs["y"].diff[0] = 10  # as in Caffe, the diff is the weight
    net.forward()
    assert net.loss == 12.5


def test_callbacks_surround_every_layer():
    net, calls = Net(define(inputs(x=(2,)), times("x", "y", 2))), []
    for name in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, name)(lambda index, name=name: calls.append(f"{name} {index}"))
    net.forward_backward()
    assert calls == [
        *(f"{when}_forward {index}" for index in (0, 1) for when in ("before", "after")),
        *(f"{when}_backward {index}" for index in (1, 0) for when in ("before", "after")),
    ]


def test_diffs_add_up_until_cleared_and_update_subtracts_once(device):
    net = Net(define(*TRAINABLE), device=device)
    net.forward(x=torch.ones(2, 3), t=torch.zeros(2, 2))
    net.backward()
    shared = net.params["h"][0]
    data, diff = shared.data.clone(), shared.diff.clone()
    net.forward_backward()
    net.update()
    torch.testing.assert_close(net.params["g"][0].data, data - 2 * diff)
    net.clear_param_diffs()
    assert len(net.learnable_params) == 5
    assert not any(blob.diff.any() for blob in net.learnable_params)
    assert net.blobs["loss"].diff == 2


def test_permissive_sharing_and_inline_blobs():
    first = fc("x", "a", 2, 'param { name: "w" }')
    second = fc("a", "y", 3, 'param { name: "w" share_mode: PERMISSIVE }')
    inline = layer("Bias", "y", "z", f"blobs {{ {shape((3,))} data: [1, 2, 3] }}")
    net = Net(define(inputs(x=(1, 3)), first, second, inline))
    assert net.params["y"][0].shape == (3, 2)
    assert net.params["y"][0].data.data_ptr() == net.params["a"][0].data.data_ptr()
    assert net.params["z"][0].data.tolist() == [1, 2, 3]


def test_copying_and_sharing_by_name(device):
    source, copied, sharing = (Net(define(*TRAINABLE), device=device) for _ in range(3))
    view = copied.params["g"][0].data
    copied.copy_from(source)
    sharing.share_with(source)
    assert torch.equal(view, source.params["h"][0].data)
    source.params["h"][0].data.fill_(7)
    source.params["h"][0].diff.fill_(1)
    assert (sharing.params["g"][0].data == 7).all()
    assert not (view == 7).any()
    assert not sharing.params["g"][0].diff.any()


@pytest.mark.parametrize("method", ["copy_from", "share_with"])
def test_a_misfit_changes_nothing(method):
    source, net = (Net(define(inputs(x=(1, 2)), fc("x", "a"), fc("a", "b", n))) for n in (2, 3))
    before = net.params["a"][0].data.clone()
    with pytest.raises(WeightsError, match=r"'b'.*\(3, 2\).*\(2, 2\)"):
        getattr(net, method)(source)
    assert torch.equal(net.params["a"][0].data, before)


def test_namesakes_are_matched_in_order(tmp_path):
    layers = fc("x", "a", name="f"), layer("ReLU", "a", "a", name="f"), fc("a", "b", name="f")
    definition = define(inputs(x=(1, 2)), *layers)
    source = Net(definition)
    source.save(tmp_path / "w")
    with pytest.warns(CaffeWarning, match="named 'f'"):
        net = Net(definition, tmp_path / "w")
    for index in (1, 3):
        assert torch.equal(net.layers[index].blobs[0].data, source.layers[index].blobs[0].data)
    assert net.params["f"] is net.layers[3].blobs


def test_look_up():
    net = Net(define(*TRAINABLE))
    assert net.blob_by_name("h") is net.blobs["h"]
    assert net.layer_by_name("loss").type == "EuclideanLoss"
    assert [net.has_blob("t"), net.has_blob("w"), net.has_layer("g"), net.has_layer("w")] == [
        1,
        0,
        1,
        0,
    ]
    assert (net.inputs, net.outputs, net.bottom_names["loss"]) == (["x", "t"], ["loss"], ["y", "t"])
    with pytest.raises(UsageError, match="no blob 'los' .did you mean 'loss'"):
        net.blob_by_name("los")


def test_two_automatic_tops():
    losses = [layer("EuclideanLoss", "x t", "", name=name) for name in "ab"]
    net = Net(define(inputs(x=(1, 1), t=(1, 1)), *losses, times("x", "y", 1)))
    assert list(net.forward(x=[[2]], t=[[0]])) == ["y"]
    assert net.loss == 4


def test_a_copy_is_independent():
    net = Net(define(*CHAIN))
    net.forward(x=[1, 2])
    twin = copy.deepcopy(net)
    assert twin.forward(x=[2, 2])["c"].tolist() == [60, 60]
    assert net.blobs["c"].data.tolist() == [30, 60]


@needs_caffe
@pytest.mark.parametrize(
    "layers",
    [
        # BatchNorm without `param` entries switches backward on for all that follows it.
        layer("BatchNorm", "x", "a") + layer("TanH", "a", "y", "loss_weight: 1"),
        # A frozen LSTM still gets parameter diffs when it runs backward.
        layer("Bias", "x", "a")
        + layer(
            "LSTM",
            "a c",
            "y",
            "recurrent_param { num_output: 2 } loss_weight: 1 param { lr_mult: 0 }",
        ),
        # A loss that is also read has its weight on the Split, and the default 1 on itself.
        fc("x", "a")
        + layer("EuclideanLoss", "a c", "b", "loss_weight: 3")
        + times("b", "y", 2, "loss_weight: 1"),
        # Flatten cuts the diff that Reshape shares with its bottom.
        fc("x", "a")
        + layer("Reshape", "a", "b", f"reshape_param {{ {shape((1, 4))} }}")
        + layer("Flatten", "b", "f")
        + fc("f", "y", settings="loss_weight: 1"),
    ],
    ids=["batch_norm", "frozen_lstm", "read_loss", "reshape_flatten"],
)
@pytest.mark.slow
def test_caffes_less_known_backward_rules(tmp_path, layers):
    prototxt = write(tmp_path, inputs(x=(2, 2, 3), c=(2, 2)), layers)
    Recording(prototxt, record(tmp_path, prototxt=prototxt, phase=0, backward=True)).replay_net()


def test_the_gradient_that_flatten_loses_is_warned_of():
    views = (
        layer("Reshape", "x", "a", f"reshape_param {{ {shape((1, 4))} }}"),
        layer("Flatten", "a"),
    )
    with pytest.warns(CaffeWarning, match="no gradient gets past"):
        Net(define(FORCE, inputs(x=(2, 2)), *views))


DEBUGGED = "debug_info: true\n", *TRAINABLE


@needs_caffe
@pytest.mark.slow
def test_debug_info_is_caffes(tmp_path, caplog):
    prototxt, weights = write(tmp_path, *DEBUGGED), tmp_path / "w"
    net = Net(prototxt, phase="train")
    net.save(weights)
    net.forward(x=torch.ones(2, 3))
    net.backward()
    script = f"""import caffe
net = caffe.Net({str(prototxt)!r}, caffe.TRAIN, weights={str(weights)!r})
net.blobs['x'].data[...] = 1
net.forward(); net.backward()"""
    theirs = re.findall(r"\] (    \[.*)", run_caffe_python("-c", script).stderr)
    ours = caplog.messages[:-1]  # pycaffe's backward leaves the norms out
    assert [line.rpartition(" ")[0] for line in ours] == [
        line.rpartition(" ")[0] for line in theirs
    ]
    assert_close(*([float(line.split()[-1]) for line in lines] for lines in (ours, theirs)))


def test_debug_info_for_update_shows_without_logging_set_up(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torchcaffe.debug_info"), "propagate", False)
    net = Net(define(*DEBUGGED))
    for blob in net.learnable_params:
        blob.data, blob.diff = 2, -0.5
    net.backward(start=0)
    net.update()
    assert capsys.readouterr().err.splitlines()[:3] == [
        "    [Update] Layer h, param w data: 2; diff: 0.5",
        "    [Update] Layer h, param 1 data: 2; diff: 0.5",
        "    [Update] Layer g, param blob w (owned by layer h, param w) diff: 0.5",
    ]


@pytest.mark.parametrize("target", ["net.prototxt", "net.caffemodel", "other.h5"])
def test_hdf5_output_spares_the_nets_own_files(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.h5").write_bytes(b"another phase's data")
    (tmp_path / "list.txt").write_text("other.h5\n")
    source = 'include { phase: TRAIN } hdf5_data_param { source: "list.txt" batch_size: 1 }'
    parts = [inputs(x=(1, 2)), fc(), layer("HDF5Data", "", "z", source)]
    Net(define(*parts)).save("net.caffemodel")
    writer = layer("HDF5Output", "x y", "", f'hdf5_output_param {{ file_name: "{target}" }}')
    (tmp_path / "net.prototxt").write_text("".join([*parts, writer]))
    before = (tmp_path / target).read_bytes()
    with pytest.raises(torchcaffe.CaffeError, match=target):
        Net("net.prototxt", "net.caffemodel").forward()
    assert (tmp_path / target).read_bytes() == before
