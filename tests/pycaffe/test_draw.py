import shutil
from xml.etree import ElementTree

import pytest
from google.protobuf import text_format

import caffe
from caffe import draw
from caffe.proto import caffe_pb2

from ..support.nets import conv, fc, layer

pytest.importorskip("pydot", reason="needs the pycaffe extra")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def parse(*parts):
    return text_format.Parse("".join(parts), caffe_pb2.NetParameter())


NET = parse(
    layer("Data", "", "x", "data_param { batch_size: 8 } include { phase: TRAIN }", "train"),
    layer("Input", "", "x", "exclude { phase: TRAIN }", "test"),
    conv("x", "c", "num_output: 6 kernel_h: 1 kernel_w: 7 stride: 2"),
    layer("ReLU", "c", "c", name="relu"),
    layer("Pooling", "c", "p", "pooling_param { pool: AVE kernel_size: 3 pad: 1 }"),
    fc("p", "y", settings="param { lr_mult: 0.5 }"),
)


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_labels():
    assert [draw.get_layer_label(item, "TB", display_lrm=True) for item in NET.layer[2:]] == [
        '"c (Convolution) kernel size: 1x7 stride: 2 pad: 0 lr mult: 1.0, 1.0"',
        '"relu (ReLU)"',
        '"p (Pooling AVE) kernel size: 3 stride: 1 pad: 1"',
        '"y (InnerProduct) lr mult: 0.5, 1.0"',
    ]
    assert draw.get_layer_label(NET.layer[5], "LR") == r'"y\n(InnerProduct)"'
    assert [draw.get_edge_label(item) for item in NET.layer[:3]] == ["Batch 8", '""', "6"]
    with pytest.raises(ValueError, match="ReLU"):
        draw.get_layer_lr_mult(NET.layer[3])


@pytest.mark.parametrize(
    ("phase", "sources"),
    [(None, ["train", "test"]), (caffe.TRAIN, ["train"]), (caffe.TEST, ["test"])],
)
def test_wiring_by_phase(phase, sources):
    graph = draw.get_pydot_graph(NET, "TB", phase=phase)
    arrows = [
        " ".join(end.strip('"').split()[0] for end in (edge.get_source(), edge.get_destination()))
        for edge in graph.get_edges()
    ]
    rest = ["x c", "c c", "c relu", "relu c", "c p", "p p", "p y", "y y"]
    assert sorted(arrows) == sorted([f"{name} x" for name in sources] + rest)
    assert graph.get_node("x")[0].get_shape() == "octagon"
    assert graph.get_node('"relu (ReLU)"')[0].get_fillcolor() == "#90EE90"


@needs_dot
@pytest.mark.slow
def test_names_stay_text():
    names = [
        'a" -> "b',
        "<b>bold</b>",
        "{x|y}",
        "a:b",
        "node",
        r"\N",
        "end\\",
        "&lt;",
        "é/1",
        "7up",
    ]
    net = caffe_pb2.NetParameter(name='"; x')
    for name in names:
        net.layer.add(name=name, type="Input", top=[name])
    assert sorted(texts(draw.draw_net(net, "LR", "svg"))) == sorted(
        [*names, *names, *["(Input)"] * len(names)]
    )


@needs_dot
@pytest.mark.slow
def test_the_old_syntax_is_drawn():
    net = parse('layers { name: "old" type: RELU bottom: "a" top: "b" }')
    assert sorted(texts(draw.draw_net(net, "TB", "svg"))) == ["a", "b", "old (ReLU)"]


@needs_dot
@pytest.mark.slow
def test_files(tmp_path):
    for name, start in [("net.png", b"\x89PNG"), ("net.raw", b"digraph Net")]:
        draw.draw_net_to_file(NET, tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    both = parse(layer("ReLU", settings="include { phase: TEST } exclude { phase: TRAIN }"))
    with pytest.raises(ValueError, match="not both"):
        draw.draw_net_to_file(both, tmp_path / "net.png", phase=caffe.TEST)
    assert (tmp_path / "net.png").read_bytes().startswith(b"\x89PNG")
