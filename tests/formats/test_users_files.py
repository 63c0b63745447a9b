"""Files as people really have them: ordinary ones load, and wrong ones get one clear error."""

import re
import shutil

import h5py
import numpy as np
import pytest
import torch

import torchcaffe
import torchcaffe.cli
from torchcaffe import dnn, formats
from torchcaffe.formats import caffemodel

from ..support.fork_case import stored
from ..support.nets import conv, define, fc, inputs, layer, write
from ..support.reference import ROOT

EXAMPLE = ROOT / "examples/fashion_mnist"
GBK_COMMENT = '# 卷积层 }"\n'.encode("gbk")
AS_SAVED = {
    "bom and crlf": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "cr": lambda text: (b"# a net\n" + text).replace(b"\n", b"\r"),
    "gbk": lambda text: GBK_COMMENT + text.replace(b"\n", b" " + GBK_COMMENT),
    "colons": lambda text: text.replace(b" {", b": {"),
    "single quotes": lambda text: text.replace(b'"', b"'"),
    "numeric enums": lambda text: (
        text.replace(b"MAX", b"0").replace(b"TEST", b"1").replace(b"CPU", b"0")
    ),
    "tabs": lambda text: text.replace(b" ", b"\t") + b"\n\n\t\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The example's files, in a working directory with a space and an accent."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "mes modèles")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("change", AS_SAVED.values(), ids=AS_SAVED)
def test_nets_and_solvers_as_saved(folder, change):
    settings = f'net: "{folder}/net.prototxt"\nsolver_mode: CPU\ntrain_state {{ level: 1 }}\n'
    path, x = write(folder, settings, name="mon solveur"), np.ones((1, 1, 28, 28), np.float32)
    want = torchcaffe.load("net.prototxt", "net.caffemodel")(x).detach()
    want_solver = torchcaffe.Solver(path).param
    for file in (folder / "net.prototxt", path):
        content = file.read_bytes()
        file.write_bytes(change(content.replace(b" mod", b"\\040mod")))
    assert torch.equal(torchcaffe.load(folder / "net.prototxt", folder / "net.caffemodel")(x), want)
    assert torchcaffe.Solver(path).param == want_solver
    net = dnn.readNetFromCaffe((folder / "net.prototxt").read_bytes(), folder / "net.caffemodel")
    net.setInput(x)
    np.testing.assert_allclose(net.forward(), want, atol=1e-6)


@pytest.mark.parametrize("name", ["bom and crlf", "cr", "tabs"])
def test_lists_as_saved(folder, name, capsys):
    cv2 = pytest.importorskip("cv2")
    (folder / "une été.png").write_bytes(cv2.imencode(".png", np.full((2, 2), 7, np.uint8))[1])
    with h5py.File(folder / "un été.h5", "w") as file:
        file["rows"] = [[3.0]]

    def saved(file, *lines):
        text = AS_SAVED[name]("".join(f"{line}\n" for line in lines).encode())
        text = text.removeprefix(b"# a net\r").replace(b"\t\xc3", b" \xc3")
        (folder / file).write_bytes(text)

    saved("images.txt", "une été.png 4", "une été.png 5")
    saved("tables.txt", "un été.h5", "un été.h5")
    images = 'image_data_param { source: "images.txt" batch_size: 2 is_color: false }'
    tables = 'hdf5_data_param { source: "tables.txt" batch_size: 1 }'
    parts = layer("ImageData", "", "x label", images), layer("HDF5Data", "", "rows", tables)
    results = torchcaffe.Net(define(*parts)).forward()
    assert (results["label"].tolist(), results["rows"].item()) == ([4, 5], 3)
    assert (results["x"] == 7).all()

    saved("labels.txt", *(folder / "labels.txt").read_text().splitlines())
    command = "predict net.prototxt net.caffemodel images/bag.png --scale 1/255 --top 1"
    assert torchcaffe.cli.main([*command.split(), "--labels", "labels.txt"]) == 0
    assert capsys.readouterr().out.lower().endswith("8  bag\n")


@pytest.mark.parametrize("suffix", [".caffemodel", ".h5"])
@pytest.mark.parametrize("shape", [(2,), (1, 2, 1, 1)])
@pytest.mark.parametrize("third", [(), (1,), (1, 1, 1, 1)])
def test_batch_norm_blobs_of_any_age(tmp_path, suffix, shape, third):
    blobs = np.reshape([2, 4], shape), np.reshape([8, 32], shape), np.full(third, 2)
    formats.write_weights(path := tmp_path / f"w{suffix}", stored(y=blobs))
    norm = layer("BatchNorm", settings="batch_norm_param { eps: 0 }")
    model = torchcaffe.load(define(inputs(x=(1, 2, 1, 1)), norm), path)
    assert model(torch.full((1, 2, 1, 1), 10.0)).flatten().tolist() == [4.5, 2]


def test_one_weights_file_serves_several_nets():
    weights = stored(a=([[2]], [1]), b=([[3]], [0]))
    for name, want in (("a", 3), ("b", 3), ("a", 3)):
        model = torchcaffe.load(define(inputs(x=(1, 1)), fc("x", name, 1)), weights, strict=True)
        assert model(torch.ones(1, 1)).item() == want
        model.get_submodule(name).weight.data.zero_()


@pytest.mark.parametrize(
    "head",
    [
        'input: "x"' + inputs(x=(1, 2)),
        'input: "x" input_shape { dim: [1, 2] }' + inputs(x=(1, 2)),
        'input: "x" input_shape { dim: [1, 2] }' + layer("Input", "", "x"),
    ],
)
def test_input_beside_an_input_layer(head):
    assert torchcaffe.load(define(head, fc())).input_shapes == {"x": (1, 2)}
    both = define('input: "z" input_shape { dim: 3 }', inputs(x=(1, 2)), fc())
    assert torchcaffe.load(both).input_shapes == {"z": (3,), "x": (1, 2)}


def test_two_shapes_for_one_input_are_refused():
    with pytest.raises(torchcaffe.DefinitionError, match=r"\(1, 3\), but \(1, 2\).*remove one"):
        define('input: "x" input_shape { dim: [1, 3] }', inputs(x=(1, 2)), fc())


def test_a_larger_mean_image_is_cropped(run, tmp_path):
    torchcaffe.Net(write(tmp_path, inputs(x=(1, 1, 2, 2)), layer("Bias"))).save("net.caffemodel")
    formats.write_blob("mean", np.arange(16).reshape(1, 1, 4, 4))
    np.save("x.npy", np.zeros((1, 2, 2)))
    run("predict net.prototxt net.caffemodel x.npy --mean mean -o y.npy")
    assert np.load("y.npy").ravel().tolist() == [-5, -6, -9, -10]


@pytest.fixture
def wrong_files(run, tmp_path):
    def net(name, *parts):
        return write(tmp_path, *parts, name=name)

    x, text = inputs(x=(1, 3, 4, 4)), conv() + fc("y", "z")
    torchcaffe.Net(net("net", x, text)).save("weights")
    torchcaffe.Net("net").save("weights.h5")
    torchcaffe.Solver(net("solver", 'net: "net" snapshot_prefix: "s"')).snapshot()
    torchcaffe.Solver(net("h5", 'net: "net" snapshot_prefix: "s" snapshot_format: HDF5')).snapshot()
    net("lfs", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    net("page", "\n\n<!DOCTYPE html>\n<html lang='en'>")
    net("empty")
    for name in ("net", "weights", "weights.h5"):
        (tmp_path / f"cut-{name}").write_bytes((tmp_path / name).read_bytes()[:-30])
    net("type", x, text.replace("Convolution", "Convolutoin"))
    net("field", x, text.replace("kernel_size", "kernal_size"))
    net("bottom", x, conv("x", "conv1"), fc("conv_1", "z"))
    net("classes", x, conv(), fc("y", "z", 5))
    net("norm", x, layer("BatchNorm", "x", "n"), layer("Scale", "n", "n", name="scale"))
    formats.write_weights("five", stored(n=[[1] * 3, [1] * 3, [1], [1] * 3, [1] * 3]))
    np.save("rank.npy", np.ones((4, 4)))
    np.save("grey.npy", np.ones((1, 1, 4, 4)))
    data = "dummy_data_param { shape { dim: [1, 2] } shape { dim: 1 } data_filler { value: 2 } }"
    net(
        "labels", layer("DummyData", "", "x l", data), fc(), layer("SoftmaxWithLoss", "y l", "loss")
    )
    net("labelled", 'net: "labels" lr_policy: "fixed" max_iter: 1')


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("inspect weights net", "weights: .*binary.*prototxt comes first"),
        ("inspect net net", "net: this is text.*weights second"),
        ("inspect solver", "solver: this is a solver; give the net"),
        ("train -solver net", "net: this is not a solver"),
        ("inspect net s_iter_0.solverstate", "solver state.*give the .caffemodel"),
        ("inspect net s_iter_0.solverstate.h5", "solver state, give the .caffemodel.h5"),
        ("train -solver solver -snapshot weights", "not a solver state.*give a .caffemodel as"),
        *[
            (command.format(name), f"{name}: .*{words}")
            for name, words in (("lfs", "git lfs pull"), ("page", "raw file"), ("empty", "empty"))
            for command in (
                "inspect {}",
                "inspect net {}",
                "train -solver {}",
                "convert {} -o m.npy",
            )
            if (name, command[:7]) != ("empty", "convert")
        ],
        ("inspect cut-net", "cut-net:3: .*never closed.*cut off"),
        ("inspect net cut-weights", "cut-weights: .*cut off; fetch"),
        ("inspect net cut-weights.h5", "cut-weights.h5: .*cut off; fetch"),
        ("convert type weights -o a.pt", "type:2: layer 'y'.*did you mean 'Convolution'"),
        ("convert field weights -o a.pt", "field:2: layer 'y'.*did you mean 'kernel_size'"),
        ("convert bottom weights -o a.pt", "layer 'z'.*'conv_1' .did you mean 'conv1'"),
        ("convert classes weights -o a.pt", r"layer 'z'.*\(5, 8\).*\(2, 8\).*To fine-tune, rename"),
        ("convert norm five -o a.pt", "five: layer 'n'.*5 blobs.*remove the Scale layers"),
        ("predict net weights rank.npy", r"rank.npy: .*layer 'y'.*\(4, 4\).*as many axes"),
        ("predict net weights grey.npy", "grey.npy: .*layer 'y'.*3 channels"),
        ("train -solver labelled", "layer 'loss'.*label 2 is out of range.*ignore_label"),
    ],
)
def test_a_wrong_file_gets_one_error(wrong_files, run, command, words):
    (error,) = re.findall(r"^torchcaffe \w+: error: (.*)", run(command, expect=1), re.M | re.S)
    assert re.search(words, error, re.S), error


def test_hdf5_holds_what_a_caffemodel_cannot(monkeypatch, tmp_path):
    monkeypatch.setattr(caffemodel, "MAX_BYTES", 100)
    net = torchcaffe.Net(definition := define(inputs(x=(1, 30)), fc()))
    with pytest.raises(torchcaffe.UsageError, match="2 GB; save as HDF5"):
        net.save(tmp_path / "net.caffemodel")
    net.save(tmp_path / "net.h5")
    again = torchcaffe.load(definition, tmp_path / "net.h5")
    assert torch.equal(again.y.weight, net.params["y"][0].data)
