"""Caffe's weights to state_dicts and back."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeWarning, ConversionError, FormatError, UsageError, WeightsError
from torchcaffe.converters import convert, from_state_dict, state_files, to_state_dict

from ..support.nets import conv, define, fc, inputs, layer, write
from ..support.recording import CASE_NAMES, Recording
from ..support.reference import (
    listed_shapes,
    model_files,
    model_rows,
    needs_caffe,
    needs_shared,
    record_all,
    require_recorded,
    sampled,
    with_input_layers,
)

TRAINED = [
    r
    for r in model_rows()
    if r["kind"] == "trained" and r.get("layer_types_outside_bvlc", "-") == "-"
]
BODY = (
    conv("x", "a", name="stem-conv.1"),
    layer("BatchNorm", "a", "a", name="bn"),
    layer("PReLU", "a", "a", "prelu_param { channel_shared: true }", "prelu"),
    fc("a", "b", settings='param { name: "w" }'),
    fc("a", "c", settings='param { name: "w" }'),
)
NET = inputs(x=(2, 3, 5, 5)), *BODY


def bits(state):
    return {
        key: (tuple(t.shape), t.dtype, t.detach().numpy().tobytes()) for key, t in state.items()
    }


@pytest.fixture
def files(tmp_path):
    prototxt = write(tmp_path, *NET)
    net = torchcaffe.Net(prototxt)
    for blob in net.learnable_params:
        blob.data.uniform_(0.1, 1)
    net.params["c"][1].data = [-0.0, 1e-42]
    net.save(tmp_path / "weights")
    return prototxt, tmp_path / "weights"


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".h5", ".caffemodel"])
@pytest.mark.parametrize(
    "head", [inputs(x=(2, 3, 5, 5)), layer("Data", "", "x")], ids=["shaped", "shapeless"]
)
def test_there_and_back(files, tmp_path, suffix, head):
    want = bits(torchcaffe.load(*files).state_dict())
    definition = define(head, *BODY)
    assert bits(to_state_dict(definition, files[1])) == want
    check = convert(definition, files[1], tmp_path / f"there{suffix}")
    assert ("a run on" in str(check)) == ("Input" in head)
    nameless = (tmp_path / f"there{suffix}").rename(tmp_path / "there")
    convert(definition, nameless, tmp_path / "back.caffemodel")
    assert bits(torchcaffe.load(files[0], tmp_path / "back.caffemodel").state_dict()) == want


@pytest.mark.filterwarnings("ignore::torchcaffe.CaffeWarning")
@pytest.mark.parametrize("shapeless", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in CASE_NAMES if Recording.of_case(name).arrays["param"]]
)
def test_every_layer_with_parameters(tmp_path, name, shapeless):
    case = Recording.of_case(name)
    case.net().save(tmp_path / "weights")
    definition = torchcaffe.formats.read_definition(case.prototxt)
    for each in definition.message.layer if shapeless else ():
        each.ClearField("input_param")
    state = to_state_dict(definition, tmp_path / "weights", phase=case.phase)
    assert bits(state) == bits(case.module().state_dict())
    from_state_dict(definition, state, tmp_path / "back", phase=case.phase)
    assert bits(to_state_dict(case.prototxt, tmp_path / "back", phase=case.phase)) == bits(state)


def test_duplicate_names(tmp_path):
    definition = define(inputs(x=(1, 2)), fc("x", "a", 3, name="f"), fc("a", "b", name="f"))
    state = torchcaffe.load(definition).state_dict()
    from_state_dict(definition, state, tmp_path / "w")
    with pytest.warns(CaffeWarning, match="matched in order"):
        assert bits(to_state_dict(definition, tmp_path / "w")) == bits(state)
    with pytest.raises(UsageError, match="w.h5: .*is repeated"):
        from_state_dict(definition, state, tmp_path / "w.h5")


@pytest.mark.slow
def test_a_pt_file_opens_without_torchcaffe(files, tmp_path):
    convert(*files, tmp_path / "w.pt")
    script = """import sys, torch
print(*torch.load(sys.argv[1], weights_only=True), "torchcaffe" in sys.modules)"""
    out = subprocess.check_output([sys.executable, "-c", script, tmp_path / "w.pt"], text=True)
    assert out.split() == [*torchcaffe.load(*files).state_dict(), "False"]


def test_a_model_loaded_with_outputs(files, tmp_path):
    state = torchcaffe.load(*files, outputs="c").double().state_dict()
    with pytest.raises(WeightsError, match="missing: 'b.bias'"):
        from_state_dict(files[0], state, tmp_path / "w")
    from_state_dict(files[0], state, tmp_path / "w", outputs="c")
    assert bits(to_state_dict(files[0], tmp_path / "w", outputs="c")) == bits(
        to_state_dict(*files, outputs="c")
    )


@pytest.mark.parametrize(
    "head", [inputs(x=(2, 3, 5, 5)), layer("Data", "", "x")], ids=["shaped", "shapeless"]
)
def test_every_fault_of_a_state_dict_is_listed(files, tmp_path, head):
    state = to_state_dict(*files)
    del state["bn.weight_sum"], state["prelu.weight"]
    state |= {"extra": torch.ones(1), "b.bias": torch.ones(3), "c.weight": state["c.weight"] + 1}
    state["stem-conv_1.weight"] = torch.ones(2, 3, 5, 5)
    with pytest.raises(WeightsError) as caught:
        from_state_dict(define(head, *BODY), state, tmp_path / "out")
    assert str(caught.value).splitlines()[1:-1] == [
        "  misshapen: 'stem-conv_1.weight' is (2, 3, 5, 5), not (2, 3, 3, 3)",
        "  misshapen: 'b.bias' is (3), not (2)",
        "  untied: 'c.weight' is shared with layer 'b' (InnerProduct), but differs",
        "  missing: 'bn.weight_sum', 'prelu.weight'",
        "  unexpected: 'extra'",
    ]
    assert not (tmp_path / "out").exists()


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a .pt file ran code",)


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        ({"a": Payload()}, FormatError, "more than tensors"),
        ({"epoch": 1, "state_dict": {}}, WeightsError, "missing: "),
        (torch.ones(1), WeightsError, "is a Tensor"),
    ],
)
def test_pt_files_that_are_no_state_dict(files, tmp_path, content, error, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(error, match=message):
        convert(files[0], tmp_path / "w.pt", tmp_path / "out.h5")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_cut_off_files(files, tmp_path, suffix):
    path = tmp_path / f"w{suffix}"
    convert(*files, path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(FormatError, match=path.name):
        convert(files[0], path, tmp_path / "out.h5")


def test_nothing_is_left_out_silently(files, tmp_path):
    with pytest.warns(CaffeWarning, match="no layers 'c'; their weights are left out"):
        convert(define(*NET[:-1]), files[1], tmp_path / "w.pt")
    with pytest.warns(CaffeWarning, match="do not cover these layers: 'new'"):
        convert(define(*NET, fc("c", "new")), files[1], tmp_path / "new.pt", strict=False)
    shapeless = define(layer("Data", "", "x"), *BODY, fc("c", "new"))
    with pytest.raises(WeightsError, match="'new'.*known shapes"):
        convert(shapeless, files[1], tmp_path / "w.pt", strict=False)


def test_a_mismatch_leaves_no_output(files, tmp_path, monkeypatch):
    write_file = state_files.write
    monkeypatch.setattr(
        state_files, "write", lambda p, s: write_file(p, s | {"b.bias": s["b.bias"] + 1e-7})
    )
    with pytest.raises(ConversionError, match="'b.bias' changed"):
        convert(*files, tmp_path / "out.pt")
    assert sorted(tmp_path.iterdir()) == sorted(files)
    assert convert(*files, tmp_path / "out.pt", verify=False) is None


def test_an_input_is_never_overwritten(files, tmp_path):
    before = files[1].read_bytes()
    for name in ("link.caffemodel", "link.onnx"):
        (tmp_path / name).symlink_to(files[1])
        with pytest.raises(UsageError, match="also an input"):
            convert(*files, tmp_path / name)
    assert files[1].read_bytes() == before


@needs_caffe
@needs_shared
@pytest.mark.parametrize("row", sampled(TRAINED, 3), ids=lambda row: row["name"])
@pytest.mark.slow
def test_trained_models_come_back_identical_in_real_caffe(row, tmp_path):
    prototxt, weights = model_files(row)
    backs = []
    small = {"data": (1, 1, 20, 20)} if row["name"] == "vdsr" else None  # for the checks' runs
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*their weights are left out")
        for suffix in (".pt", ".safetensors", ".h5"):
            backs.append(tmp_path / f"back{suffix}.caffemodel")
            convert(prototxt, weights, tmp_path / f"there{suffix}", input_shapes=small)
            convert(prototxt, tmp_path / f"there{suffix}", backs[-1], input_shapes=small)
    runnable = with_input_layers(prototxt, listed_shapes(row), tmp_path)
    if row["reference"] == "caffe":
        backs += [tmp_path / "there.h5", weights]
    jobs = [{"prototxt": runnable, "weights": path, "forward": False} for path in backs]
    *results, last = (dict(np.load(require_recorded(path))) for path in record_all(tmp_path, jobs))
    if (
        row["reference"] != "caffe"
    ):  # Caffe cannot read this fork's file, so compare with its values
        for stored in torchcaffe.formats.read_weights(weights).layers:
            for index, blob in stored.blobs.items():
                assert np.array_equal(last[f"param/{stored.name}/{index}"], blob.data)
    for result in results:
        assert {k: v.tobytes() for k, v in result.items()} == {
            k: v.tobytes() for k, v in last.items()
        }
