"""convert, upgrade and draw on the command line."""

import runpy
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import torchcaffe
from torchcaffe.formats import prototxt, schema

from ..support.nets import conv, define, fc, inputs, layer, write
from ..support.reference import CAFFE, MODELS, ROOT, needs_caffe, needs_shared

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


@pytest.fixture
def model(tmp_path):
    torchcaffe.Net(write(tmp_path, inputs(x=(8, 1, 5, 5)), conv("x", "a"), fc("a"), name="n")).save(
        tmp_path / "w"
    )


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".caffemodel", ".h5", ".onnx", ".pt2"])
@pytest.mark.slow
def test_convert_prints_its_check(run, model, suffix):
    pytest.importorskip({".onnx": "onnxscript", ".safetensors": "safetensors"}.get(suffix, "torch"))
    line = run(f"convert n w -o out{suffix}").splitlines()[-1]
    assert line.startswith(f"wrote out{suffix}; checked ")
    assert "x (1, 1, 5, 5)" in line
    assert "largest difference" in line
    assert sorted(path.name for path in Path().iterdir()) == ["n", f"out{suffix}", "w"]


@pytest.mark.slow
def test_convert_options(run, model):
    assert "not checked" in run("convert n w -o out.pt --no-verify --blob a")
    assert "missing: 'y.weight', 'y.bias'" in run("convert n out.pt -o out.h5", expect=1)
    assert "(2, 1, 8, 7)" in run(
        "convert n out.pt -o a.pt2 --blob a --free-size --input-shape x=1,1,7,6"
    )
    assert "warning: n: no weights were given" in run("convert n -o fresh.h5")
    assert "extension picks the format" in run("convert n w -o out.bin", expect=1)
    assert "only to .onnx" in run("convert n w -o out.pt --free-size", expect=1)
    assert "folder does not exist" in run("convert n w -o absent/out.pt", expect=1)


@pytest.mark.parametrize(
    ("sizes", "stored"), [((3, 2, 4), (1, 3, 2, 4)), ((2, 4), (1, 1, 2, 4)), ((3,), (1, 3, 1, 1))]
)
def test_mean_files(run, sizes, stored):
    mean = np.random.default_rng(0).random(sizes, np.float32)
    np.save("mean.npy", np.asfortranarray(mean))
    run("convert mean.npy -o mean.binaryproto")
    message = schema.bvlc().BlobProto.FromString(Path("mean.binaryproto").read_bytes())
    assert (message.num, message.channels, message.height, message.width) == stored
    run("convert mean.binaryproto -o back.npy")
    np.testing.assert_array_equal(np.load("back.npy"), mean.reshape(stored[1:]))
    assert "also an input" in run("convert mean.npy -o mean.npy", expect=1)


def caffes_upgrade(tool, source):
    subprocess.run([CAFFE / "bin" / tool, source, "theirs"], check=True, capture_output=True)
    return Path("theirs")


@needs_caffe
@needs_shared
@pytest.mark.slow
def test_upgrade_a_net(run):
    source = MODELS / "definitions/bvlc-v0/imagenet_padding_layers.prototxt"
    assert "the net" in run(f"upgrade {source} ours")
    assert "layers {" not in Path("ours").read_text()
    theirs = caffes_upgrade("upgrade_net_proto_text", source)
    assert prototxt.read_definition("ours").message == prototxt.read_definition(theirs).message


@needs_caffe
@needs_shared
@pytest.mark.slow
def test_upgrade_weights(run):
    source = MODELS / "trained/lenet-v1/lenet_iter_10000"
    assert "the weights" in run(f"upgrade {source} -o ours")
    files = Path("ours"), caffes_upgrade("upgrade_net_proto_binary", source)
    ours, theirs = (schema.bvlc().NetParameter.FromString(path.read_bytes()) for path in files)
    assert not ours.layers
    assert [(n.name, n.type, n.blobs[:]) for n in ours.layer] == [
        (n.name, n.type, n.blobs[:]) for n in theirs.layer
    ]


def test_upgrade_v0_weights_and_current_ones(run, model):
    old = schema.bvlc().NetParameter()
    v0 = old.layers.add(bottom=["x"], top=["y"], layer={"name": "y", "type": "innerproduct"}).layer
    v0.blobs.add(num=1, channels=1, height=1, width=2, data=[3, 4])
    Path("old").write_bytes(old.SerializeToString())
    run("upgrade old new")
    (new,) = schema.bvlc().NetParameter.FromString(Path("new").read_bytes()).layer
    assert (new.name, new.type, new.blobs[0].data[:]) == ("y", "InnerProduct", [3, 4])
    run("upgrade w same")
    assert Path("same").read_bytes() == Path("w").read_bytes()


def test_upgrade_a_solver(run):
    Path("old").write_text(
        "solver_type: ADAGRAD solver_mode: 0 net_param { layers { type: RELU } } gamma: 0.1"
    )
    assert "the solver" in run("upgrade old new")
    words = 'gamma: 0.1 solver_mode: CPU net_param { layer { type: "ReLU" } } type: "AdaGrad"'
    assert Path("new").read_text().split() == words.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('solver_type: SGD type: "Adam"', "either type"),
        ("base_lr: 1\nwarm_up: 3", "old:2: field 'warm_up'"),
        ("layers { type: RELU }\nlayers { type: WARP }", "old:2: 'type: WARP'"),
        ('layers { layer { name: "a" type: "warp" } }', "old:1: layer 'a'"),
    ],
)
def test_upgrade_loses_nothing(run, text, message):
    Path("old").write_text(text)
    assert message in run("upgrade old new", expect=1)
    assert "also an input" in run("upgrade old old", expect=1)
    assert [path.name for path in Path().iterdir()] == ["old"]


@needs_dot
@pytest.mark.slow
def test_draw_shows_shapes_and_keeps_names_as_text(run):
    name = 'a"]; x [image="/etc/passwd"] <b>&amp; \\N'
    definition = define(inputs(x=(1, 1, 5, 5)), conv("x", "a"), layer("Odd", "a", "b"), fc("a"))
    definition.message.layer[1].name = name
    torchcaffe.formats.write_definition("n", definition)
    run("draw n net.svg --rankdir lr")
    texts = [
        e.text.strip()
        for e in ElementTree.parse("net.svg").iter("{http://www.w3.org/2000/svg}text")
    ]
    assert {name, "Convolution kernel 3x3 stride 1x1", "1x2x3x3", "Odd", "?", "1x2"} <= set(texts)
    run("draw n -o net.png")
    assert Path("net.png").read_bytes().startswith(b"\x89PNG")


def test_draw_writes_dot_without_graphviz(run, model, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "Graphviz" in run("draw n net.svg", expect=1)
    run("draw n net.dot")
    assert "n1 -> n2" in Path("net.dot").read_text()


@pytest.mark.slow
def test_the_example_runs(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.setattr("sys.argv", ["convert.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/convert.py"), run_name="__main__")
    assert {path.suffix for path in tmp_path.iterdir()} == {
        ".pt",
        ".onnx",
        ".prototxt",
        ".caffemodel",
    }
