"""A caffemodel without its prototxt."""

import pytest
import torch
from google.protobuf import text_format

from tests.support.nets import conv, define, fc, inputs, layer
from torchcaffe import FormatError, Net, UnsupportedError, UsageError, load
from torchcaffe.converters import upgrade
from torchcaffe.formats import read_definition, schema
from torchcaffe.formats.framing import framed


def binary(folder, text, tail=b"", block=None):
    """`tail` is appended to the last layer, or to its block of that number."""
    net = text_format.Parse(text, schema.bvlc().NetParameter())
    content = net.SerializePartialToString()
    if tail:
        last = net.layer.pop().SerializePartialToString()
        last += b"".join(framed(block, [tail])) if block else tail
        content = net.SerializePartialToString() + b"".join(framed(100, [last]))
    (folder / "net.caffemodel").write_bytes(content)
    return folder / "net.caffemodel"


def test_a_training_snapshot(tmp_path):
    data = 'data_param { source: "gone" batch_size: 2 } include { phase: TRAIN }'
    body = (
        fc("x", "a", 3),
        layer("Dropout", "a", "a", name="drop"),
        layer("BatchNorm", "a", "b", "batch_norm_param { use_global_stats: false }"),
        layer("Eltwise", "a b", "y"),
        layer("SoftmaxWithLoss", "y label", "loss"),
    )
    shapes = {"x": (2, 4), "label": (2,)}
    net = Net(define(layer("Data", "", "x label", data), *body), phase="train", input_shapes=shapes)
    net.forward(x=torch.rand(2, 4))
    net.save(path := tmp_path / "snapshot")

    deploy = define(inputs(x=(2, 4)), *body[:2], layer("BatchNorm", "a", "b"), body[3])
    x = torch.rand(5, 4)
    expected = load(deploy, path)(x)
    assert torch.equal(load(path, outputs="y", input_shapes={"x": (2, 4)})(x), expected)
    assert upgrade(path, tmp_path / "net.prototxt") == "net"
    layers = read_definition(tmp_path / "net.prototxt").message.layer
    assert [n.name for n in layers] == ["x", "a", "drop", "b", "y", "loss"]
    assert layers[4].bottom == ["a", "b"]
    assert layers[0].data_param.source == "gone"

    (tmp_path / "net.prototxt").write_text("# the original")
    with pytest.raises(UsageError, match="would replace"):
        upgrade(path, tmp_path / "net.prototxt")


BLOBS = "blobs { num: 1 channels: 1 height: 1 width: 2 data: [2, 3] }"
OLD = {
    "V0": f"""layers {{ bottom: "x" top: "y"
        layer {{ name: "y" type: "innerproduct" num_output: 1 biasterm: false {BLOBS} }} }}""",
    "V1": f"""layers {{ name: "x_input_0_split" type: SPLIT bottom: "x" top: "x"
                        top: "x_input_0_split_1" }}
        layers {{ name: "y" type: INNER_PRODUCT bottom: "x_input_0_split_1" top: "y" {BLOBS}
                  inner_product_param {{ num_output: 1 bias_term: false }} }}""",
}


@pytest.mark.parametrize("syntax", OLD)
def test_old_syntax(tmp_path, syntax):
    path = binary(tmp_path, 'input: "x"' + OLD[syntax])  # Caffe saved no input_dim
    assert load(path, input_shapes={"x": (1, 2)})(torch.tensor([[1.0, 10]])).item() == 32


POOL = layer("Pooling", "r", "y", "pooling_param { kernel_size: 2 }")


@pytest.mark.parametrize(
    ("last", "tail", "block", "reason"),
    [
        (layer("Permute", "r"), b"", None, "not BVLC Caffe's"),
        (POOL, b"\x68\x00", 121, "ceil_mode"),
        (conv("r"), b"\x80\x01\x02", 106, "a dilation"),
        (layer("Dropout", "r"), b"\x10\x00", 108, "field 2 of its dropout_param"),
        (layer("ReLU", "r"), b"\x08\x02", 137, "field 137"),
        (layer("ReLU", "r"), b"some/path", 145, "fork's"),
    ],
)
def test_a_forks_settings_are_never_guessed(tmp_path, last, tail, block, reason):
    path = binary(tmp_path, inputs(x=(1, 1, 3, 3)) + layer("ReLU", "x", "r") + last, tail, block)
    for attempt in (lambda: load(path), lambda: upgrade(path, tmp_path / "net.prototxt")):
        with pytest.raises(UnsupportedError, match=f"layer 'y'.*{reason}.*give its prototxt"):
            attempt()
    assert load(path, outputs="r").output_names == ["r"]


def test_settings_that_saving_leaves_out_are_missed(tmp_path):
    drop = layer("Dropout", "a", "y", "dropout_param { scale_train: false }")
    Net(define(inputs(x=(1, 2)), fc("x", "a"), drop)).save(tmp_path / "w")
    with pytest.raises(UnsupportedError, match="layer 'y'.*only its weights"):
        load(tmp_path / "w")


def test_weights_without_a_net(tmp_path):
    with pytest.raises(FormatError, match="weights alone"):
        load(binary(tmp_path, f'layer {{ name: "y" {BLOBS} }}'))
