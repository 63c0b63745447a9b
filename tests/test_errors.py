"""Bad definitions and weights get one error that names the file, the layer and the cause."""

import random
import warnings

import pytest
import torch

import torchcaffe
from torchcaffe import (
    CaffeError,
    CaffeWarning,
    DefinitionError,
    FormatError,
    ShapeError,
    UnsupportedError,
    UsageError,
    WeightsError,
)

from .support.nets import FORCE, conv, define, fc, inputs, layer, shape
from .support.recording import CASE_NAMES, CASES

X = inputs(x=(1, 4, 6, 6))
BOTH = pytest.mark.parametrize("build", [torchcaffe.load, torchcaffe.Net])


@BOTH
def test_one_error_lists_everything_unsupported(build):
    text = """default_type: FLOAT16
        input: "x" input_shape { dim: 1 dim: 2 dim: 6 dim: 6 }
        layer { name: "p" type: "Pooling" bottom: "x" top: "p"
                pooling_param: { kernel_size: 2, round_down: true
                                 engine: MKL } }
        # layer { type: "Comment" }
        layer { name: "m" type: "Mystery" bottom: "p" top: "m"
                mystery_param { inner < a: [1, 2] b: "}" "{" > } }
        layer { name: "c" type: "Convolutoin" bottom: "m" top: "c"
                convolution_param { kernal_size: 3 } }"""
    with pytest.raises(UnsupportedError) as caught:
        build(define(text))
    assert str(caught.value).splitlines()[1:-1] == [
        "  net.prototxt:1: field 'default_type' is not supported",
        "  net.prototxt:4: layer 'p' (Pooling): field 'pooling_param.round_down' is not supported",
        "  net.prototxt:5: layer 'p' (Pooling): 'pooling_param.engine: MKL' is not supported",
        "  net.prototxt:7: layer 'm' (Mystery): layer type 'Mystery' is not supported",
        "  net.prototxt:8: layer 'm' (Mystery): field 'mystery_param' is not supported",
        "  net.prototxt:9: layer 'c' (Convolutoin): layer type 'Convolutoin' is not supported"
        " (did you mean 'Convolution'?)",
        "  net.prototxt:10: layer 'c' (Convolutoin): field 'convolution_param.kernal_size' is not"
        " supported (did you mean 'kernel_size'?)",
    ]


def test_unknown_types_in_old_syntax():
    v1 = 'input: "x" input_shape { dim: 1 }\nlayers { name: "a" type: WARP bottom: "x" top: "a" }'
    with pytest.raises(UnsupportedError, match=r":2: layer 'a'.*'type: WARP'"):
        torchcaffe.load(define(v1))
    v0 = """input: "x" input_dim: 1 input_dim: 1 input_dim: 1 input_dim: 1
        layers { layer { name: "a" type: "warp" } bottom: "x" top: "a" }
        layers { layer { name: "b" type: "weft" } bottom: "a" top: "b" }"""
    with pytest.raises(UnsupportedError, match=r"(?s):2: layer 'a'.*warp.*:3: layer 'b'.*weft"):
        torchcaffe.load(define(v0))


def test_a_misspelt_rule_is_refused_even_where_its_layer_is_left_out():
    dropped = layer("ReLU", settings="exclude { phas: TRAIN }")
    with pytest.raises(UnsupportedError, match="did you mean 'phase'"):
        torchcaffe.load(define(X, dropped))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("# nothing\n", "no layers"),
        ('net: "a.prototxt" base_lr: 0.1', "this is a solver"),
        ("\x0a\x05LeNet\x12\x01\x00", "binary file"),
        (X + 'layer { name: "a"\n type: ReLU }', r"net.prototxt:3: "),
        (X + 'layer { name: "a" name: "b" }', "net.prototxt:2: .*multiple"),
        (X + "layer { odd_param {", "net.prototxt:2: "),
        (X + 'layer { name: "a"', "net.prototxt:2: "),
    ],
)
def test_text_that_is_no_net(text, message):
    with pytest.raises(FormatError, match=message):
        define(text)


@BOTH
@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (layer("ReLU", "xx"), DefinitionError, "bottom 'xx'"),
        (layer("ReLU", "x x"), DefinitionError, "takes 1 bottom"),
        (layer("AbsVal", "x", "x", name="y"), DefinitionError, "in place"),
        (
            layer("ReLU", "x", "a") + layer("ReLU", "x", "x", name="y"),
            DefinitionError,
            "multiple sources",
        ),
        (layer("ReLU", settings="include {} exclude {}"), DefinitionError, "not both"),
        (layer("ReLU", settings="loss_weight: 1 loss_weight: 2"), DefinitionError, "loss_weight"),
        (
            layer("ReLU", settings="propagate_down: 1 propagate_down: 0"),
            DefinitionError,
            "propagate",
        ),
        (layer("ReLU", settings="param {}"), DefinitionError, "1 param entries for 0"),
        (layer("BatchNorm", settings="param { lr_mult: 1 }"), DefinitionError, "lr_mult to 0"),
        (layer("Clip", settings="clip_param { min: 0 }"), DefinitionError, "both min and max"),
        (layer("LRN", settings="lrn_param { local_size: 4 }"), DefinitionError, "odd"),
        (layer("Log", settings="log_param { base: 1 }"), DefinitionError, "base"),
        (layer("Pooling"), DefinitionError, "kernel_size"),
        (
            layer("Pooling", settings="pooling_param { kernel_size: 2 pad: 2 }"),
            DefinitionError,
            "smaller",
        ),
        (
            layer("Pooling", "x", "x", "pooling_param { kernel_size: 2 }", "y"),
            ShapeError,
            "in place",
        ),
        (conv(settings="num_output: 2 kernel_size: 3 stride_h: 2"), DefinitionError, "_w field"),
        (conv(settings="num_output: 3 kernel_size: 3 group: 3"), ShapeError, "3 groups"),
        (conv(settings="num_output: 3 kernel_size: 9"), ShapeError, r"\(9, 9\).*\(6, 6\)"),
        (
            conv("x", "a") + layer("Eltwise", "x a"),
            ShapeError,
            r"\(1, 4, 6, 6\) and \(1, 2, 4, 4\)",
        ),
        (conv("x", "a") + layer("Concat", "x a"), ShapeError, r"\(1, 4, 6, 6\) and \(1, 2, 4, 4\)"),
        (fc("x", "a") + layer("Scale", "x a"), ShapeError, r"\(1, 2\).*\(1, 4, 6, 6\)"),
        (layer("Slice", "x", "y b c"), ShapeError, "cannot be cut"),
        (layer("Softmax", settings="softmax_param { axis: 4 }"), ShapeError, "axis 4"),
        (
            layer("Reshape", settings=f"reshape_param {{ {shape((5, -1))} }}"),
            ShapeError,
            r"\(5, -1\)",
        ),
        (fc(outputs=2**30), ShapeError, "limits"),
        (
            fc("x", "a", 2, 'param { name: "w" }') + fc("x", "y", 3, 'param { name: "w" }'),
            ShapeError,
            r"'w'.*\(3, 144\).*\(2, 144\)",
        ),
        (
            fc("x", "a", 2, 'param { name: "w" lr_mult: 1 }')
            + fc("x", "y", 2, 'param { name: "w" lr_mult: 2 }'),
            DefinitionError,
            "lr_mult 2",
        ),
    ],
    ids=range(27),
)
def test_definitions_that_caffe_aborts_on(build, text, error, message):
    with pytest.raises(error, match=rf"net.prototxt:\d: layer 'y'.*{message}"):
        build(define(X, text))


@BOTH
def test_shapes_are_checked_on_every_call(build):
    built = build(
        define(inputs(x=(1, 3, 4, 4), z=(1, 2, 2, 2)), conv("x", "a"), layer("Eltwise", "a z"))
    )
    x, z = torch.ones(1, 3, 4, 4), torch.ones(1, 2, 2, 2)
    with pytest.raises(
        ShapeError, match=r"net.prototxt: layer 'a'.*\(1, 1, 4, 4\).*\(1, 3, 4, 4\)"
    ):
        built.forward(x=x[:, :1], z=z)
    with pytest.raises(ShapeError, match=r"layer 'a'.*\(3, 4, 4\).*\(1, 3, 4, 4\)"):
        built.forward(x=x[0], z=z)
    with pytest.raises(ShapeError, match=r"layer 'y'.*\(1, 2, 2, 2\) and \(1, 2, 1, 1\)"):
        built.forward(x=x, z=z[..., :1, :1])  # torch would broadcast
    assert built.forward(x=x, z=z) is not None


@BOTH
@pytest.mark.parametrize("head", ['input: "x"', layer("Input", "", "x"), layer("Data", "", "x")])
def test_undeclared_shapes_are_asked_for(build, head):
    opens_it = build is torchcaffe.Net and "Data" in head
    with pytest.raises(DefinitionError, match="batch_size" if opens_it else r"input_shapes=\{'x'"):
        build(define(head, fc()))
    assert (
        build(define(head, fc()), input_shapes={"x": (1, 3)}).forward(x=torch.ones(1, 3))
        is not None
    )


@BOTH
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shapes": {"z": (1,)}}, "'z', but the inputs in this phase are 'x'"),
        ({"input_shapes": {"x": 3}}, "integers"),
        ({"phase": "eval"}, "'train' or 'test'"),
        ({"device": "abacus"}, "cannot be used"),
        ({"dtype": torch.int8}, "floating-point"),
    ],
)
def test_bad_options(build, options, message):
    with pytest.raises(UsageError, match=message):
        build(define(X, fc()), **options)


@pytest.mark.parametrize("kind", ["Threshold", "ArgMax"])
def test_backward_through_a_layer_without_one(kind):
    net = torchcaffe.Net(define(FORCE, X, layer(kind)))
    net.forward()
    with pytest.raises(UsageError, match="layer 'y'.*no gradient for its bottom 'x'"):
        net.backward()


@pytest.fixture
def weights(tmp_path):
    torchcaffe.Net(define(X, fc("x", "a"), fc("a", "b"))).save(tmp_path / "w")
    return tmp_path / "w"


@BOTH
def test_layers_left_without_weights(build, weights):
    definition = define(X, fc("x", "a"), fc("a", "c"), fc("c", "d"))
    with pytest.warns(CaffeWarning, match="do not cover these layers: 'c', 'd'") as caught:
        build(definition, weights, strict=False)
    assert caught[0].filename == __file__
    with pytest.raises(WeightsError, match="'c', 'd'"):
        build(definition, weights, strict=True)
    with pytest.raises(WeightsError, match="cover none.*'c'.*'a', 'b'"):
        build(define(X, fc("x", "c")), weights)


@BOTH
def test_every_misfit_is_listed(build, weights):
    pattern = r"(?s)'a'.*\(3, 144\).*\(2, 144\).*'b'.*0 blob.* 2 \[\(2, 2\), \(2\)\].*rename"
    with pytest.raises(WeightsError, match=pattern):
        build(define(X, fc("x", "a", 3), layer("ReLU", "a", "b")), weights)


@pytest.mark.slow
def test_damaged_definitions_give_a_net_or_a_caffe_error():
    rng = random.Random(0)
    words = [
        "0",
        "1",
        "2",
        "-1",
        "-7",
        "3",
        "64",
        "{",
        "}",
        '"x"',
        '"y"',
        "true",
        "axis:",
        "top:",
        "",
    ]
    outcomes = set()
    for name in CASE_NAMES * 8:
        tokens = (CASES / f"{name}.prototxt").read_text().split("\n", 1)[1].split()
        numbers = [i for i, token in enumerate(tokens) if token.lstrip("-").isdigit()]
        for _ in range(rng.randint(1, 2)):
            if rng.random() < 0.7:
                tokens[rng.choice(numbers)] = rng.choice(words[:7])
            else:
                tokens[rng.randrange(len(tokens))] = rng.choice(words)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CaffeWarning)
                definition = define(" ".join(tokens))
                torchcaffe.Net(definition, phase="train").forward_backward()
                model = torchcaffe.load(definition)
                model(*map(torch.zeros, model.input_shapes.values()))
            outcomes.add("ran")
        except CaffeError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
