"""The forks' fields in caffe_pb2 and NetSpec."""

import pytest
from google.protobuf import text_format

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from torchcaffe import FormatError, formats
from torchcaffe.formats import schema

from ..formats.test_formats import PACKED, SHAPE, field
from ..support.reference import FULL, MODELS, needs_shared


def members(view):
    messages = view.NetParameter.DESCRIPTOR.file.message_types_by_name.values()
    found = {each.full_name: each.number for message in messages for each in message.fields}
    enums = [enum for message in messages for enum in message.enum_types]
    return found | {f"{e.full_name}.{v.name}": v.number for e in enums for v in e.values}


def test_every_field_that_is_read_has_its_name_and_caffes_keep_their_numbers():
    ours, stock = members(caffe_pb2), members(schema.bvlc())
    assert ours.items() >= stock.items()
    users = {name for name, number in members(schema.text()).items() if number >= 10**8}
    assert {name for name in members(schema.text()) if ".Custom" not in name} - users <= ours.keys()
    for name in ours.keys() - stock.keys():
        _, message, member, *value = name.split(".")
        if hasattr(schema.bvlc(), message) and not value:
            assert ours[name] > 10**6, f"a fork may use the number of {message}.{member}"


def test_what_a_fork_wrote_in_binary_is_kept_and_not_read():
    blob = SHAPE + PACKED + field(10, 1) + field(10, 2)
    blocks = b"".join(field(number, field(1, 3) + field(1, 2)) for number in range(149, 2100))
    v1 = field(4, b"old") + field(5, 40) + field(43, field(1, 5))
    written = field(2, v1) + field(100, field(1, b"a") + field(7, blob) + blocks)
    net = caffe_pb2.NetParameter.FromString(written)
    assert [each.name for each, _ in net.layer[0].ListFields()] == ["name", "blobs"]
    assert [each.name for each, _ in net.layers[0].ListFields()] == ["name"]
    net.layer[0].name = "b"
    again = net.SerializeToString()
    assert len(again) == len(written)
    assert all(part in again for part in (v1, field(1, b"b"), blocks, field(10, 1) + field(10, 2)))


def test_an_annotated_datum_has_the_forks_numbers():
    annotation = field(1, 7) + field(2, field(6, 1))
    wire = field(1, field(1, 3)) + field(2, 0) + field(3, field(1, 15) + field(2, annotation))
    record = caffe_pb2.AnnotatedDatum.FromString(wire)
    (group,) = record.annotation_group
    assert (record.datum.channels, record.type, group.group_label) == (3, record.BBOX, 15)
    assert (group.annotation[0].instance_id, group.annotation[0].bbox.difficult) == (7, True)
    (item,) = caffe_pb2.LabelMap.FromString(field(1, field(1, b"cat") + field(2, 8))).item
    assert (item.name, item.label) == ("cat", 8)


def test_netspec_finds_a_forks_block_by_the_layers_type():
    data = L.Input()
    tops = [
        L.Permute(data, order=[0, 2, 3, 1]),
        L.Normalize(data, across_spatial=False),
        L.Upsample(data, scale=2),
        L.Pooling(data, ceil_mode=False, kernel_size=3),
        L.BatchNorm(data, engine=P.BatchNorm.CUDNN),
        L.DetectionOutput(data, code_type=P.PriorBox.CENTER_SIZE, nms_param={"top_k": 4}),
    ]
    read = formats.parse_definition(str(caffe.to_proto(*tops))).message
    _, permute, norm, upsample, pool, batch_norm, output = read.layer
    assert permute.permute_param.order == [0, 2, 3, 1]
    assert not (norm.norm_param.across_spatial or pool.pooling_param.ceil_mode)
    assert upsample.upsample_param.scale == batch_norm.batch_norm_param.engine == 2
    settings = output.detection_output_param
    assert (settings.code_type, settings.nms_param.top_k) == (2, 4)


def test_a_netspec_has_the_ssd_forks_methods_unless_a_top_has_their_name():
    net = caffe.NetSpec()
    net.data = L.Input()
    net.drop = L.Dropout(net.data, dropout_ratio=0.25)
    net.update("drop", {"dropout_ratio": 0.75})
    assert (net.keys(), net.vals()) == (["data", "drop"], [net.data, net.drop])
    assert net.to_proto().layer[1].dropout_param.dropout_ratio == 0.75
    net.keys = L.ReLU(net.drop)
    assert L.TanH(net.keys).fn.inputs == (net["keys"],)
    del net["keys"]
    assert net.keys() == ["data", "drop"]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("folder", ["*"] if FULL else ["definitions/hed", "trained/yoloface-50k"])
def test_public_nets_parse_and_print_back(folder):
    paths = sorted(MODELS.glob(f"{folder}/**/*.prototxt"))
    assert paths
    for path in paths:
        try:
            definition = formats.read_definition(path)
        except FormatError:  # a solver or a template
            continue
        if definition.unknown or "ECO" in str(path):  # its Pooling has lists
            continue
        printed = str(text_format.Parse(definition.text, caffe_pb2.NetParameter()))
        assert formats.parse_definition(printed).message == definition.message, path


def test_a_deconvolution_takes_its_settings_bare_as_in_refinedet():
    top = caffe.layers.Deconvolution(caffe.layers.Input(), num_output=3, kernel_size=2)
    settings = top.to_proto().layer[1].convolution_param
    assert (settings.num_output, settings.kernel_size) == (3, [2])
