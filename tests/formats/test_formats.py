import csv
import os
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest

import torchcaffe
from torchcaffe import FormatError, UsageError, formats
from torchcaffe.formats import caffemodel, schema

from ..support.nets import conv, define, fc, inputs, layer, write
from ..support.reference import CAFFE, MODELS, ROOT, SHARED, needs_caffe, needs_shared, record

VALUES = [1.5, -2.0, 0.25]


def field(number, payload):
    """The wire form of a field: a varint for an int, else length-delimited."""

    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    if isinstance(payload, int):
        return varint(number << 3) + varint(payload)
    return varint(number << 3 | 2) + varint(len(payload)) + payload


SHAPE = field(7, field(1, bytes([3])))
PACKED = field(5, struct.pack("<3f", *VALUES))


def weights_file(folder, blob, syntax="V2", extra=b""):
    wrapped = {
        "V2": field(100, field(1, b"y") + field(7, blob) + extra),
        "V1": field(2, field(4, b"y") + field(6, blob) + extra),
        "V0": field(2, field(1, field(1, b"y") + field(50, blob))),
    }
    (folder / "weights").write_bytes(wrapped[syntax])
    return folder / "weights"


def load_bias(path):
    return torchcaffe.load(define(inputs(x=(1, 3)), layer("Bias")), path).y.bias.tolist()


@pytest.mark.parametrize("syntax", ["V0", "V1", "V2"])
@pytest.mark.parametrize(
    "blob",
    [
        SHAPE + PACKED,
        SHAPE + b"".join(b"\x2d" + struct.pack("<f", value) for value in VALUES),  # unpacked
        SHAPE + b"\x2d" + struct.pack("<f", 1.5) + field(5, struct.pack("<2f", *VALUES[1:])),
        SHAPE + field(5, struct.pack("<f", 1.5)) + field(5, struct.pack("<2f", *VALUES[1:])),
        SHAPE + field(5, bytes(12)) + field(8, struct.pack("<3d", *VALUES)),  # double_data wins
        SHAPE + field(10, 0) + field(12, struct.pack("<3d", *VALUES)),
        SHAPE + field(10, 1) + field(12, struct.pack("<3f", *VALUES)),
        SHAPE + field(10, 2) + field(12, struct.pack("<3e", *VALUES)),
        field(1, 1) + field(2, 1) + field(3, 1) + field(4, 3) + PACKED,
        field(7, field(1, 3)) + PACKED,  # an unpacked shape
    ],
    ids=range(10),
)
@pytest.mark.parametrize("as_if_large", [False, True])
def test_every_encoding_of_a_blob(tmp_path, blob, syntax, as_if_large, monkeypatch):
    if as_if_large:
        monkeypatch.setattr("torchcaffe.formats.caffemodel._LARGE", 0)
    assert load_bias(weights_file(tmp_path, blob, syntax)) == VALUES


def test_other_forks_field_numbers_are_skipped(tmp_path):
    clashes = field(145, b"not a message") + field(106, 7) + field(149, b"MKLDNN")
    assert load_bias(weights_file(tmp_path, SHAPE + PACKED, extra=clashes)) == VALUES


@pytest.mark.parametrize(
    ("blob", "message"),
    [
        (SHAPE + field(5, bytes(8)), r"'y'.*shape \(3\) holds 2 values"),
        (SHAPE, "holds 0 values"),
        (SHAPE + field(10, 3) + field(12, bytes(12)), "not floating-point"),
        (field(1, 1) + field(5, 3) + field(6, bytes(12)), "in a fork's own format"),
    ],
)
def test_blobs_that_would_lose_their_values(tmp_path, blob, message):
    with pytest.raises(FormatError, match=message):
        formats.read_weights(weights_file(tmp_path, blob))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (inputs(x=(1,)).encode(), "prototxt comes first"),
        (field(1, 100) + field(2, b"net.caffemodel") + field(3, SHAPE + PACKED), "solver state"),
        (field(100, field(1, b"y") + field(7, SHAPE + PACKED))[:-3], "cut off"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "HDF5"),
    ],
    ids=range(7),
)
def test_files_that_are_not_weights(tmp_path, content, message):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(FormatError, match=rf"w: .*{message}"):
        formats.read_weights(tmp_path / "w")


def test_missing_files(tmp_path):
    for read in (formats.read_weights, formats.read_definition, formats.read_blob):
        with pytest.raises(FileNotFoundError):
            read(tmp_path / "absent")


SAVED = (
    inputs(x=(2, 3, 5, 5)),
    conv("x", "a"),
    layer("BatchNorm", "a", "a", name="norm"),
    layer("PReLU", "a", "a", "prelu_param { channel_shared: true }", name="prelu"),
    fc("a", "b", settings='param { name: "w" }'),
    fc("a", "c", settings='param { name: "w" }'),
)


def filled_net(prototxt):
    net = torchcaffe.Net(prototxt)
    for blob in net.learnable_params:
        blob.data.uniform_(0.5, 1)
        blob.diff.normal_()
    return net


def values_of(net, kind="data"):
    return {name: [getattr(b, kind).tolist() for b in blobs] for name, blobs in net.params.items()}


@pytest.mark.parametrize("diff", [False, True])
@pytest.mark.parametrize("hdf5", [False, True])
def test_round_trip_whatever_the_name(tmp_path, hdf5, diff):
    names = ("d", "é e") if hdf5 else ("c/d", "/e//é")
    definition = define(*SAVED, fc("c", "d", name=names[0]), fc("d", "e", name=names[1]))
    path = tmp_path / "w"
    net = filled_net(definition)
    net.save(path, diff=diff, hdf5=hdf5)
    assert h5py.is_hdf5(path) == hdf5
    loaded = torchcaffe.Net(definition, path, strict=True)
    assert values_of(loaded) == values_of(net)
    assert (values_of(loaded, "diff") == values_of(net, "diff")) == (diff and not hdf5)


def test_diffs_in_hdf5_are_written_but_as_in_caffe_never_loaded(tmp_path):
    net = filled_net(definition := define(inputs(x=(1, 2)), fc()))
    net.save(tmp_path / "w.h5", diff=True)
    with h5py.File(tmp_path / "w.h5") as file:
        assert file["diff/y/1"][:].tolist() == net.params["y"][1].diff.tolist()
    other = torchcaffe.Net(definition)
    other.params["y"][1].diff.fill_(3)
    other.copy_from(tmp_path / "w.h5")
    assert other.params["y"][1].diff.tolist() == [3, 3]


def test_nested_hdf5_groups_are_read_as_a_name_with_slashes(tmp_path):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["data/fire/bias/0"] = VALUES
    net = torchcaffe.Net(define(inputs(x=(1, 3)), layer("Bias", name="fire/bias")))
    net.copy_from(tmp_path / "w.h5", strict=True)
    assert net.params["fire/bias"][0].data.tolist() == VALUES


@pytest.mark.parametrize("name", ["copy.caffemodel", "copy.h5"])
def test_names_of_weights_keep_bytes_that_are_not_utf8(tmp_path, name):
    names = ["卷积".encode("gbk"), "池化".encode("gbk")]
    layers = (field(100, field(1, name) + field(7, SHAPE + PACKED)) for name in names)
    (tmp_path / "w").write_bytes(b"".join(layers))
    formats.write_weights(tmp_path / name, formats.read_weights(tmp_path / "w"))
    formats.write_weights(tmp_path / "back", formats.read_weights(tmp_path / name))
    assert all(field(1, name) in (tmp_path / "back").read_bytes() for name in names)


@needs_caffe
@pytest.mark.parametrize("diff", [False, True])
@pytest.mark.parametrize("name", ["w.caffemodel", "w.h5"])
@pytest.mark.slow
def test_real_caffe_loads_what_we_save(tmp_path, name, diff):
    prototxt = write(tmp_path, *SAVED, layer("ReLU", "c", "c", name="c/relu"))
    net = filled_net(prototxt)
    net.save(tmp_path / name, diff=diff)
    recorded = np.load(record(tmp_path, prototxt=prototxt, weights=tmp_path / name))
    for layer_name, blobs in values_of(net).items():
        assert [recorded[f"param/{layer_name}/{i}"].tolist() for i in range(len(blobs))] == blobs


@needs_caffe
@pytest.mark.parametrize("name", ["w.caffemodel", "w.h5"])
@pytest.mark.slow
def test_we_load_what_real_caffe_saves_and_save_the_same(tmp_path, name):
    prototxt = write(tmp_path, *SAVED)
    recorded = np.load(record(tmp_path, prototxt=prototxt, save=tmp_path / name))
    net = torchcaffe.Net(prototxt, tmp_path / name, strict=True)
    for layer_name, blobs in values_of(net).items():
        assert [recorded[f"param/{layer_name}/{i}"].tolist() for i in range(len(blobs))] == blobs

    def outline(path):
        if name.endswith(".h5"):
            with h5py.File(path) as file:
                names = []
                file.visit(names.append)
                return names
        layers = schema.bvlc().NetParameter.FromString(path.read_bytes()).layer
        return [
            (n.name, n.type, n.phase, list(n.bottom), [b.data[:] for b in n.blobs]) for n in layers
        ]

    net.save(tmp_path / f"ours-{name}")
    assert outline(tmp_path / f"ours-{name}") == outline(tmp_path / name)


@pytest.mark.parametrize("names", [("a", "a"), ("a", "b/c"), ("a", ""), ("a", "."), ("/a", "b")])
def test_names_that_hdf5_cannot_hold(tmp_path, names):
    net = torchcaffe.Net(
        define(inputs(x=(1, 2)), fc("x", "h", name=names[0]), fc("h", name=names[1]))
    )
    with pytest.raises(UsageError, match="save a binary caffemodel"):
        net.save(tmp_path / "w.h5")
    assert list(tmp_path.iterdir()) == []


def test_hdf5_links_are_not_followed(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["y/0"] = VALUES
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["data"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(FormatError, match="not Caffe's weights"):
        formats.read_weights(tmp_path / "w.h5")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "w"
    path.write_bytes(b"precious")
    monkeypatch.setattr(caffemodel, "MAX_BYTES", 30)  # above the values, below the file
    with pytest.raises(UsageError, match="HDF5"):
        torchcaffe.Net(define(inputs(x=(1, 1)), fc())).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"precious"]


def test_mean_files(tmp_path):
    mean = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)
    formats.write_blob(tmp_path / "mean", mean)
    message = schema.bvlc().BlobProto.FromString((tmp_path / "mean").read_bytes())
    assert (message.channels, message.width, message.data[11]) == (3, 2, 11)
    np.testing.assert_array_equal(formats.read_blob(tmp_path / "mean"), mean)


CLEAN = inputs(x=(1, 2, 4, 4)) + layer(
    "Pooling", settings="pooling_param { pool: AVE kernel_size: 2 }"
)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode() + b"\r\n\r\n",
        "# 网络\n".encode("gbk") + CLEAN.encode(),
        CLEAN.replace(" {", ": {")
        .replace('"', "'")
        .replace(" ", "\t")
        .replace("AVE", "1")
        .encode(),
    ],
    ids=["bom", "crlf", "gbk", "spelling"],
)
def test_prototxt_as_people_save_it(tmp_path, content):
    path = tmp_path / "réseau final.prototxt"
    path.write_bytes(content)
    assert formats.read_definition(path).message == define(CLEAN).message


SPELLINGS = {
    b"power: 2 shift: - 1.5": (2, -1.5),
    b"power: - # r\xe9el\n\t 2 shift: -\n1.5f": (-2, -1.5),
    b"power: 2 # was\r shift: 7\n": (2, 0),
    b"power: 2\r shift: 7 # - \r\n": (2, 7),
}


def spelled(folder, settings):
    head = inputs(x=(1,)) + 'layer { name: "a - b" type: "Power" bottom: "x" top: "y" '
    (folder / "net").write_bytes(head.encode() + b"power_param { " + settings + b" } }")
    return folder / "net"


@pytest.mark.parametrize(("settings", "values"), SPELLINGS.items())
def test_signs_and_carriage_returns_are_read_as_in_caffe(tmp_path, settings, values):
    power = formats.read_definition(spelled(tmp_path, settings)).message.layer[1]
    assert (power.name, power.power_param.power, power.power_param.shift) == ("a - b", *values)


@needs_caffe
@pytest.mark.parametrize(("settings", "values"), SPELLINGS.items())
@pytest.mark.slow
def test_caffe_reads_those_spellings_so(tmp_path, settings, values):
    tool = CAFFE / "bin/upgrade_net_proto_text"
    subprocess.run(
        [tool, spelled(tmp_path, settings), tmp_path / "new"], capture_output=True, check=True
    )
    power = formats.read_definition(tmp_path / "new").message.layer[1].power_param
    assert (power.power, power.shift) == values


@pytest.mark.parametrize("blank", ["${SHIFT}", "$SHIFT", "{{ shift }}", "%(shift)s", "%d", "@S@"])
def test_a_template_is_called_one(tmp_path, blank):
    formats.read_definition(spelled(tmp_path, f"# {blank}\n".encode()))
    with pytest.raises(FormatError, match="net:3: this is a template") as caught:
        formats.read_definition(spelled(tmp_path, f"\nshift: {blank}".encode()))
    assert blank in str(caught.value)


def test_a_path_from_a_template_is_called_one(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"template, fill in \$\{ROOT\}"):
        torchcaffe.Solver(write(tmp_path, 'net: "${ROOT}/net.prototxt"'))


def test_a_name_or_path_that_is_not_utf8_is_refused_rather_than_changed(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(CLEAN.replace('"y"', '"tête"').encode("latin-1"))
    with pytest.raises(FormatError, match="file:2: .*not in UTF-8"):
        formats.read_definition(path)
    path.write_bytes(f'net_param {{ {CLEAN} }} snapshot_prefix: "模型"'.encode("gbk"))
    with pytest.raises(FormatError, match="file:3: .*not in UTF-8"):
        torchcaffe.Solver(path)


def test_written_prototxt_keeps_names_as_text(tmp_path):
    definition = define(CLEAN)
    definition.message.layer[1].name = 'a" } layer { name: "é\n'
    formats.write_definition(tmp_path / "net", definition)
    assert formats.read_definition(tmp_path / "net").message == definition.message


def test_unknown_fields_are_not_lost_in_writing(tmp_path):
    with pytest.raises(torchcaffe.UnsupportedError, match="odd_param"):
        formats.write_definition(
            tmp_path / "net", define(CLEAN, layer("ReLU", "y", "z", "odd_param {}"))
        )


OLD_NETS = {
    "V0": """
        input: "x" input_dim: 1 input_dim: 2 input_dim: 5 input_dim: 5
        layers { layer { name: "d" type: "images" source: "a" batchsize: 2 scale: 0.5 meanfile: "m"
                         shuffle_images: true new_height: 3 } top: "i" top: "l" }
        layers { layer { name: "w" type: "window_data" det_fg_threshold: 0.25 cropsize: 3 } }
        layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "x" top: "p" }
        layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 3 stride: 2 }
                 bottom: "p" top: "q" }
        layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 1 group: 2 biasterm: false
                         blobs_lr: 2. weight_decay: 0 weight_filler { type: "xavier" } }
                 bottom: "q" top: "c" }
        layers { layer { name: "n" type: "lrn" local_size: 3 k: 2 } bottom: "c" top: "n" }
        layers { layer { name: "j" type: "concat" concat_dim: 0 } bottom: "n" top: "j" }
        layers { layer { name: "s" type: "softmax_loss" } bottom: "j" bottom: "l" }""",
    "V1": """
        input: "x" input_shape { dim: 1 dim: 2 }
        layers { name: "d" type: DATA top: "d" data_param { scale: 0.5 mirror: true batch_size: 1 }
                 include { phase: TEST } }
        layers { name: "f" type: INNER_PRODUCT bottom: "x" top: "f" param: "w" blobs_lr: [1, 2]
                 weight_decay: 3 blob_share_mode: PERMISSIVE loss_weight: 2 }"""
    + "".join(
        f"layers {{ type: {value.name} }}\n"
        for value in schema.bvlc()
        .V1LayerParameter.DESCRIPTOR.enum_types_by_name["LayerType"]
        .values
    ),
}


@needs_caffe
@needs_shared
@pytest.mark.parametrize(
    "source",
    [
        *OLD_NETS,
        "bvlc-v0/imagenet_padding_layers",
        "bvlc-v0/lenet_train",
        "bvlc-v1/mnist_siamese_train_test",
    ],
)
@pytest.mark.slow
def test_upgrades_as_caffes_tool_does(tmp_path, source):
    old = (
        write(tmp_path, OLD_NETS[source])
        if source in OLD_NETS
        else MODELS / f"definitions/{source}.prototxt"
    )
    command = [CAFFE / "bin/upgrade_net_proto_text", old, tmp_path / "new"]
    subprocess.run(command, check=True, capture_output=True)
    ours, theirs = (formats.read_definition(path).message for path in (old, tmp_path / "new"))
    for ours_layer, their_layer in zip(ours.layer, theirs.layer, strict=True):
        for block in ("transform_param", "data_param", "image_data_param", "window_data_param"):
            getattr(ours_layer, block).SetInParent()  # an empty block and none mean the same
            getattr(their_layer, block).SetInParent()
        assert ours_layer == their_layer


@needs_shared
def test_schema_is_the_specifications():
    """Every field with its number, and every enum value; and nothing else."""
    with (SHARED / "spec/schema.tsv").open() as file:
        rows = {
            (r["message"], r["field"], int(r["number"]))
            for r in csv.DictReader(file, delimiter="\t")
        }
    file = schema.bvlc().NetParameter.DESCRIPTOR.file
    messages = file.message_types_by_name.values()
    enums = [*file.enum_types_by_name.values(), *(e for m in messages for e in m.enum_types)]
    members = [(m, f) for m in messages for f in m.fields] + [
        (e, v) for e in enums for v in e.values
    ]
    assert {(a.full_name.removeprefix("caffe."), b.name, b.number) for a, b in members} == rows


@pytest.mark.slow
def test_the_compiled_schema_is_current(tmp_path):
    pytest.importorskip("grpc_tools")
    environment = {**os.environ, "PYTHON": sys.executable}
    subprocess.run(
        [ROOT / "scripts/generate-schema", tmp_path / "new"], check=True, env=environment
    )
    assert (tmp_path / "new").read_bytes() == (
        ROOT / "torchcaffe/formats/schema.binpb"
    ).read_bytes()
