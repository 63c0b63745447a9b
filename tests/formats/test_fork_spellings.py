"""What forks write in place of Caffe's own fields, and how their schemas merge."""

import pickle

import pytest
from google.protobuf import descriptor_pb2, text_format

from torchcaffe import FormatError, formats
from torchcaffe.formats import prototxt, schema


def first(settings):
    return formats.parse_definition(f'layer {{ name: "a" {settings} }}').message.layer[0]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("kernel_size: [4, 7, 7] stride: 1", "kernel_shape { dim: [4, 7, 7] } stride: 1"),
        ("pad: 0 stride: [2]\npad: 1, pad: [1];", "pad_shape { dim: [0, 1, 1] } stride: 2"),
        ("stride: [1, # time\n2]", "stride_shape { dim: [1, 2] }"),
        ("kernel_size: [3]", "kernel_size: 3"),
    ],
)
def test_poolings_lists(written, meant):
    assert first(f"pooling_param {{ {written} }}") == first(f"pooling_param {{ {meant} }}")


def test_each_pooling_has_its_own_list():
    layers = "layer { pooling_param { pad: [1, 2] } } layer { pooling_param { pad: 3 } }"
    one, two = (each.pooling_param for each in formats.parse_definition(layers).message.layer)
    assert (one.pad_shape.dim, two.pad_shape.dim, two.pad) == ([1, 2], [], 3)


@pytest.mark.parametrize("scale", ["2", "2.0", "2.", "2.0f", "0.2e1", "2e0", "2f"])
def test_an_upsamples_scale_may_be_a_whole_float(scale):
    assert first(f"upsample_param {{ scale: {scale} }}").upsample_param.scale == 2


def test_a_fraction_is_not_rounded():
    (found,) = formats.parse_definition("layer { upsample_param { scale: 1.5 } }").unknown
    assert "'upsample_param.scale: 1.5' is not supported" in found.text


@pytest.mark.parametrize(("written", "ids"), [("device_id: [2, 0]", [2, 0]), ("device_id: 1", [1])])
def test_a_solver_may_list_devices(written, ids):
    assert prototxt.parse_solver(written, "").device_id == ids


@pytest.mark.parametrize(
    ("text", "where"),
    [
        (
            'layer { name: "b" pooling_param { pad_h: [1] } }',
            "layer 'b', field 'pooling_param.pad_h'",
        ),
        ("layers { blobs_lr: x\nname: 'b' }", "layer 'b', field 'blobs_lr'"),
        (
            'layer { param { name: "w" lr_mult: "{" } name: "b" }',
            "layer 'b', field 'param.lr_mult'",
        ),
        ('layer { name: "b" new: 1 lrn_param { k: x } }', "layer 'b', field 'lrn_param.k'"),
        (
            'layer { name: "b" lrn_param { local_size: 3.0 } }',
            "layer 'b', field 'lrn_param.local_size'",
        ),
        ('layer { name: "b" pooling_param { pad: [] } }', "layer 'b', field 'pooling_param.pad'"),
        (
            'layer { name: "b" pooling_param { pad: x stride: 1 } }',
            "layer 'b', field 'pooling_param.pad'",
        ),
        ('layer { name: "b" top: x bottom: "y" }', "layer 'b', field 'top'"),
        ('layer { name: "b" top: "x" type: "A" type: "B" top: "y" }', "layer 'b', field 'type'"),
        ("layer { top: 3 }", "field 'layer.top'"),
        ('input_dim: x layer { name: "b" }', "field 'input_dim'"),
    ],
)
def test_a_parse_error_names_the_layer_and_the_field(text, where):
    with pytest.raises(FormatError) as caught:
        formats.parse_definition(f'layer {{ name: "a" }} # name: "c" {{\n{text}', "net")
    assert str(caught.value).startswith("net:2: ") and str(caught.value).endswith(f"(in {where})")


@pytest.fixture
def add_fork(monkeypatch):
    uncached = schema.text.__wrapped__

    def add(messages):
        files = descriptor_pb2.FileDescriptorSet.FromString(schema.compiled())
        text_format.Parse(f'name: "new.proto" package: "forks.new" {messages}', files.file.add())
        monkeypatch.setattr(schema, "compiled", files.SerializeToString)
        view = uncached()
        monkeypatch.setattr(schema, "text", lambda: view)

    return add


def test_a_fork_adds_types_to_the_v1_syntax(add_fork):
    add_fork("""
        message_type { name: "V1LayerParameter" enum_type { name: "LayerType"
            value { name: "MY_POOLING3D" number: 90000 } value { name: "XY" number: 90001 } } }
        message_type { name: "V1TypeNames" field { name: "XY" number: 90001
            label: LABEL_OPTIONAL type: TYPE_STRING default_value: "XY" } }""")
    definition = formats.parse_definition(
        "layers { type: MY_POOLING3D } layers { type: XY bn_param { frozen: true } blobs_lr: 2 }"
        "layers { type: RELU }"
    )
    layers = pickle.loads(pickle.dumps(definition)).message.layer
    kinds = [(layer.type, layer.from_v1) for layer in layers]
    assert kinds == [("MyPooling3D", True), ("XY", True), ("ReLU", False)]
    assert layers[1].bn_param.frozen and layers[1].param[0].lr_mult == 2


def test_two_forks_may_declare_a_field_if_they_agree(add_fork):
    again = """message_type { name: "ReLUParameter" field { name: "fuse" json_name: "fuse"
        number: 90000 label: LABEL_OPTIONAL type: TYPE_%s } }"""
    add_fork(again % "BOOL")
    assert schema.text().ReLUParameter.FUSE_FIELD_NUMBER == 1_000_001
    with pytest.raises(ValueError, match=r"ReLUParameter\.fuse in two different ways"):
        add_fork(again % "INT32")
