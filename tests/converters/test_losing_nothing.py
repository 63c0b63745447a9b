"""No conversion drops trained weights, makes some up, or writes over them."""

from pathlib import Path

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import CaffeWarning, UsageError, WeightsError
from torchcaffe.converters import convert, from_state_dict, to_caffe, to_pt2, to_state_dict
from torchcaffe.formats import read_weights

from ..support.nets import conv, define, fc, inputs, layer, write

NET = inputs(x=(1, 3)), fc("x", "a", 3), fc("a", "y")


@pytest.fixture
def trained(tmp_path):
    """Files that must come through a test unchanged."""
    prototxt, weights = write(tmp_path, *NET), tmp_path / "net.caffemodel"
    torchcaffe.Net(prototxt).save(weights)
    content = weights.read_bytes()
    names = ("net.caffemodel", "net_iter_9", "net.pt", "net.h5", "net.pt2")
    for name in names:
        (tmp_path / name).write_bytes(content)
    yield prototxt, weights
    assert [name for name in names if (tmp_path / name).read_bytes() != content] == []
    assert prototxt.read_text() == "".join(NET)


def test_a_layer_without_weights_is_refused(trained, run):
    write(Path(), *NET[:2], fc("a", "renamed"), name="new")
    for output in (
        "out.pt",
        "out.caffemodel",
        "out.pt2",
        "out.pt --strict",
        "out.pt --phase train",
    ):
        assert "--no-strict" in run(f"convert new net.caffemodel -o {output}", expect=1)
    with pytest.raises(WeightsError, match="'renamed'"):
        to_state_dict("new", "net.caffemodel")
    assert "warning" in run("convert new net.caffemodel -o out.pt --no-strict")
    assert "fillers would" in run("convert new net.caffemodel -o net.pt --no-strict", expect=1)


@pytest.mark.parametrize("output", ["net.caffemodel", "net.pt", "net.h5", "net.pt2"])
def test_fillers_replace_no_file(trained, run, output):
    assert "no weights were given for 'a', 'y'" in run(
        f"convert net.prototxt -o {output}", expect=1
    )


def test_nan_replaces_no_file(trained, run):
    model = torchcaffe.load("net.prototxt")
    model.y.bias.data[0] = torch.nan
    from_state_dict("net.prototxt", model.state_dict(), "diverged.caffemodel")
    for attempt in (
        lambda: from_state_dict("net.prototxt", model.state_dict(), "net.caffemodel"),
        lambda: to_caffe(model, torch.ones(1, 3), "out.prototxt", "net.caffemodel"),
        lambda: to_pt2(model, "net.pt2"),
        lambda: convert("net.prototxt", "diverged.caffemodel", "net.pt"),
        lambda: torchcaffe.converters.upgrade("diverged.caffemodel", "net.caffemodel"),
    ):
        with pytest.raises(UsageError, match="exists.*NaN"):
            attempt()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("upgrade net.prototxt net.caffemodel", "in place of weights"),
        ("upgrade net.prototxt net_iter_9", "in place of weights"),
        ("upgrade net.prototxt net.pt", "in place of weights"),
        ("upgrade net.caffemodel net.prototxt", "would replace this file"),
        ("upgrade net.caffemodel net.pt", "name this one .caffemodel"),
        ("upgrade net.caffemodel net.h5", "keeps the format"),
        ("draw net.prototxt net.caffemodel", "extension"),
    ],
)
def test_a_file_is_not_written_under_another_kinds_name(trained, run, command, words):
    assert words in run(command, expect=1)


def test_to_caffe_with_its_files_swapped(trained):
    with pytest.raises(UsageError, match="order of the files"):
        to_caffe(torch.nn.ReLU(), torch.ones(1, 3), *trained[::-1])


def test_hdf5_refuses_names_that_caffe_would_skip(tmp_path):
    model = torchcaffe.load(definition := define(inputs(x=(1, 3)), fc(name="fire/fc")))
    with pytest.raises(UsageError, match="w.h5: .*'fire/fc'"):
        from_state_dict(definition, model.state_dict(), tmp_path / "w.h5")
    with pytest.raises(UsageError, match="w.h5: .*'fire/fc'"):
        to_caffe(model, torch.ones(1, 3), tmp_path / "net", tmp_path / "w.h5")
    assert list(tmp_path.iterdir()) == []


def test_an_export_needs_a_choice_of_crop(tmp_path):
    widened = conv(settings="num_output: 1 kernel_size: 1 pad: 1")
    definition = define(inputs(x=(1, 1, 2, 3)), widened, layer("Crop", "y x", "z"))
    from_state_dict(
        definition, {"y.weight": torch.ones(1, 1, 1, 1), "y.bias": torch.ones(1)}, tmp_path / "w"
    )
    with pytest.raises(torchcaffe.DefinitionError, match="hed_crop"):
        convert(definition, tmp_path / "w", tmp_path / "net.pt2")


OTHER_PHASES = (
    fc("a", "aux", settings="include { phase: TRAIN }"),
    fc("a", "deep", settings='include { stage: "deep" min_level: 2 }'),
)


def values(path):
    layers = read_weights(path).layers
    return {n.name: [b.data.tolist() for b in n.blobs.values()] for n in layers if n.blobs}


@pytest.fixture
def training(run):
    write(Path(), *NET, *OTHER_PHASES, name="n")
    torchcaffe.Net("n", phase="train", stages=["deep"], level=2).save("w")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".h5", ".caffemodel"])
@pytest.mark.parametrize("head", [NET[0], layer("Data", "", "x")], ids=["shaped", "shapeless"])
def test_the_layers_of_every_phase_are_kept(training, run, suffix, head):
    write(Path(), head, *NET[1:], *OTHER_PHASES, name="n")
    assert "warning" not in run(f"convert n w -o there{suffix}")
    run(f"convert n there{suffix} -o back.caffemodel")
    assert set(values("w")) == {"a", "y", "aux", "deep"}
    assert values("back.caffemodel") == values("w")


def test_a_named_phase_keeps_only_its_own_layers(training, run):
    run("convert n w -o all.pt")
    for source in ("w", "all.pt"):
        assert "'aux', 'deep'; their" in run(f"convert n {source} -o test.pt --phase test")
        torchcaffe.load("n").load_state_dict(torch.load("test.pt"))
    with pytest.warns(CaffeWarning, match="left out"):
        state = to_state_dict("n", "all.pt", phase="train")
    np.testing.assert_array_equal(state["aux.bias"], values("w")["aux"][1])


def test_another_phases_weights_that_cannot_be_kept(training, run):
    write(Path(), *NET, layer("Mystery", "a", "aux", "include { phase: TRAIN }"), name="n")
    assert "'aux'" in run("convert n w -o out.pt", expect=1)
    run("convert n w -o out.pt --phase test")
