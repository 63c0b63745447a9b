"""What `load` takes besides a prototxt and a caffemodel."""

import copy
import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from tests.support.nets import FORCE, conv, define, fc, inputs, layer, write
from torchcaffe import (
    CaffeWarning,
    FormatError,
    Net,
    UnsupportedError,
    UsageError,
    WeightsError,
    converters,
    load,
    optimize,
)


def bare(kind, bottom, top, settings, more=""):
    """A layer without fillers, as in a deploy prototxt."""
    block = "inner_product_param" if kind == "InnerProduct" else "convolution_param"
    return layer(kind, bottom, top, f"{block} {{ {settings} }} {more}")


BODY = (inputs(x=(2, 1, 4, 4)), conv("x", "c"))
NET = (*BODY, fc("c", "head", 5))


def saved(folder, *parts):
    files = write(folder, *parts), folder / "net.caffemodel"
    Net(files[0]).save(files[1])
    return files


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_the_prototxt_may_be_text(tmp_path):
    files = saved(tmp_path, *NET)
    for text in ("".join(NET), "".join(NET).replace("\n", " "), "\ufeff" + "\r\n".join(NET)):
        assert_same_state(load(text, files[1]), load(*files))
    with pytest.raises(FileNotFoundError):
        load("${MODELS}/net.prototxt")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("InnerProduct", ""), ("Convolution", "kernel_size: 1"), ("Deconvolution", "kernel_size: 2")],
)
@pytest.mark.parametrize("size", [3, 5])
def test_a_new_head_is_random_and_learns(tmp_path, kind, settings, size):
    head = bare(kind, "c", "head", f"num_output: 5 {settings}", "param { lr_mult: 0 }")
    files = saved(tmp_path, *BODY, head)  # the stored head is zero
    model = load(*files, num_outputs={"head": size})
    x = torch.rand(2, 1, 4, 4)
    assert model(x).shape[1] == size
    assert model.head.weight.std() > 0
    assert model.head.weight.requires_grad
    assert torch.equal(model.c.weight, load(*files).c.weight)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_a_fine_tuned_head_loads_by_the_same_call(tmp_path):
    files = saved(tmp_path, *NET)
    for size in (3, 5):
        model = load(*files, num_outputs={"head": size})
        assert_same_state(load(files[0], model.state_dict(), num_outputs={"head": size}), model)
    model, sizes = load(*files, num_outputs={"head": 3}), {"head": 3}
    converters.from_state_dict(files[0], model.state_dict(), tmp_path / "w", num_outputs=sizes)
    assert_same_state(load(files[0], tmp_path / "w", num_outputs=sizes), model)


def test_what_follows_a_head(tmp_path):
    up = 'num_output: 2 group: 2 kernel_size: 2 bias_term: false weight_filler { type: "bilinear" }'
    up = bare("Deconvolution", "c", "up", up, "param { lr_mult: 0 }")
    files = saved(tmp_path, *BODY, layer("PReLU", "c", "c", name="slope"), up)
    with pytest.warns(CaffeWarning, match="also changes the shapes of 'slope', which"):
        model = load(*files, num_outputs={"c": 3, "up": 3})
    assert torch.equal(model.up.weight, torch.full((3, 1, 2, 2), 0.25))
    assert not model.up.weight.requires_grad


def test_a_head_that_is_shared():
    shared = 'param { name: "w" } param { name: "b" }'
    twins = define(inputs(x=(1, 2)), fc("x", "a", 2, shared), fc("x", "b", 2, shared))
    assert load(twins, num_outputs={"a": 3}).b.weight.shape == (3, 2)
    assert twins.message.layer[1].inner_product_param.num_output == 2


def test_a_new_head_excuses_no_other_layer(tmp_path):
    _, weights = saved(tmp_path, *NET)
    wider = define(BODY[0], conv("x", "c", "num_output: 3 kernel_size: 3"), NET[2])
    with pytest.raises(WeightsError, match="layer 'c'"):
        load(wider, weights, num_outputs={"head": 3})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"heads": 3}, "no such layer .did you mean 'head'"),
        ({"x": 3}, "has no num_output"),
        ({"head": 0}, "above 0"),
        ({"head": 2.5}, "whole number"),
        (3, "maps a layer's name"),
    ],
)
def test_bad_num_outputs(sizes, message):
    with pytest.raises(UsageError, match=message):
        load(define(*NET), num_outputs=sizes)


def detector(classes):
    parts = [inputs(x=(1, 1, 2, 2))]
    for name, size in (("loc", 8), ("conf", 2 * classes)):  # two priors a cell
        parts += [
            conv("x", name, f"num_output: {size} kernel_size: 1"),
            layer("Permute", name, f"{name}_last", "permute_param { order: [0, 2, 3, 1] }"),
            layer("Flatten", f"{name}_last", f"{name}_flat"),
        ]
    rows = f"reshape_param {{ shape {{ dim: [0, -1, {classes}] }} }}"
    output = f"detection_output_param {{ num_classes: {classes} }}"
    return (
        *parts,
        layer("PriorBox", "x x", "priors", "prior_box_param { min_size: 1 max_size: 2 }"),
        layer("Reshape", "conf_flat", "rows", rows),
        layer("Softmax", "rows", "soft", "softmax_param { axis: 2 }"),
        layer("Flatten", "soft", "scores"),
        layer("DetectionOutput", "loc_flat scores priors", "found", output),
    )


def test_a_detector_takes_a_class_count(tmp_path):
    files = saved(tmp_path, *detector(4))
    model = load(*files, num_outputs={"found": 3})
    assert torch.equal(model.loc.weight, load(*files).loc.weight)
    x = torch.rand(1, 1, 2, 2)
    assert torch.equal(model(x), load(define(*detector(3)), model.state_dict())(x))


def test_reset_parameters():
    parts = bare("InnerProduct", "x", "a", "num_output: 2"), layer("BatchNorm", "a", "n")
    model = load(define(inputs(x=(4, 300)), *parts, layer("Scale", "n", "s"))).train()
    model(torch.rand(4, 300))
    weight = model.a.weight
    model.s.weight.data.fill_(7)
    for child in model.children():
        child.reset_parameters()
    assert model.a.weight is weight
    assert 0.09 < weight.abs().max() <= 0.1  # xavier: the root of 3 / 300
    assert (model.n.weight_sum.item(), model.s.weight.tolist()) == (0, [1, 1])


IN_PLACE = (
    inputs(x=(2, 3)),
    fc("x", "a", 4),
    layer("Power", "a", "a", "power_param { scale: -2 }", name="twice"),
    layer("ReLU", "a", "a", name="relu"),
)


@pytest.mark.parametrize("run", [lambda model: model, optimize, copy.deepcopy])
def test_outputs_by_layer(run):
    model = load(define(*IN_PLACE), outputs=["layer:a", "twice", "relu", "a"])
    x = torch.randn(2, 3)
    with torch.no_grad():
        a = F.linear(x, model.a.weight, model.a.bias)
        results = run(model)(x)
    last = (-2 * a).relu()
    torch.testing.assert_close(results, {"layer:a": a, "twice": -2 * a, "relu": last, "a": last})
    assert results["relu"].data_ptr() != results["a"].data_ptr()


def test_a_layers_output_has_a_gradient_and_drops_later_layers():
    model = pickle.loads(pickle.dumps(load(define(*IN_PLACE), outputs="twice")))
    assert [name for name, _ in model.named_children()] == ["a", "twice"]
    model(torch.randn(2, 3)).sum().backward()
    assert model.a.bias.grad.tolist() == [-4] * 4


def test_layers_that_name_no_one_value():
    net = define(
        *IN_PLACE, layer("Slice", "a", "b c", name="cut"), layer("ReLU", "b", "d", "", "relu")
    )
    for name, message in (("cut", "2 tops"), ("relu", "several"), ("twic", "mean 'twice'")):
        with pytest.raises(UsageError, match=message):
            load(net, outputs=name)


WRAPPINGS = {
    "plain": lambda state: state,
    "prefix": lambda state: {f"module._orig_mod.{key}": x for key, x in state.items()},
    "nested": lambda state: {"epoch": 3, "model": state, "optimizer": {"state": {0: {}}}},
    "lightning": lambda state: {
        "state_dict": {"loss.weight": torch.ones(2)} | {f"net.{k}": x for k, x in state.items()},
        "callbacks": {"average": {key: x + 1 for key, x in state.items()}},
    },
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_pytorchs_weights(tmp_path, wrapping):
    model = load(define(*NET))
    torch.save(WRAPPINGS[wrapping](model.state_dict()), tmp_path / "last.ckpt")
    assert_same_state(load(define(*NET), tmp_path / "last.ckpt"), model)
    assert_same_state(load(define(*NET), tmp_path / "last.ckpt", outputs="c").c, model.c)
    torch.testing.assert_close(
        converters.to_state_dict(define(*NET), tmp_path / "last.ckpt"), dict(model.state_dict())
    )


def test_safetensors(tmp_path):
    files = saved(tmp_path, *NET)
    converters.convert(*files, tmp_path / "w.safetensors", verify=False)
    assert_same_state(load(files[0], tmp_path / "w.safetensors"), load(*files))
    with pytest.raises(FormatError, match="PyTorch's weights"):
        Net(files[0], tmp_path / "w.safetensors")


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint ran code",)


def test_a_checkpoints_objects_are_skipped(tmp_path, monkeypatch):
    home, model = types.ModuleType("gone"), load(define(*NET))
    home.Settings = type("Settings", (dict,), {"__module__": "gone"})
    settings = home.Settings(path=tmp_path, run=Payload(), loss=torch.nn.Linear(1, 1))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", home)
        torch.save({"state_dict": model.state_dict(), "hyper_parameters": settings}, tmp_path / "w")
    assert_same_state(load(define(*NET), tmp_path / "w"), model)
    torch.save(model, tmp_path / "whole.pt")
    with pytest.raises(FormatError, match="could run code"):
        load(define(*NET), tmp_path / "whole.pt")


def test_states_that_do_not_fit():
    state = load(define(*NET)).state_dict()
    for wrong, message in (
        ({"a": state, "b": {key: x + 1 for key, x in state.items()}}, "under 'a.', 'b.'"),
        (state | {"c.lora_A.weight": torch.ones(1)}, "layer 'c'.*to_caffe"),
        (state | {"head.weight": state["head.weight"].T}, "layer 'head'.*has shape"),
        ({key: x for key, x in state.items() if key != "head.bias"}, "not cover.*'head'"),
        ({"other.weight": torch.ones(1)}, "none of its layers"),
    ):
        with pytest.raises(WeightsError, match=message):
            load(define(*NET), wrong)


@pytest.mark.parametrize(
    "text",
    [
        layer("OddData", "", "x label", "odd_param { a: 1 } transform_param { odd: 2 }")
        + fc("x", "y")
        + layer("SoftmaxWithLoss", "y label", "loss"),
        """layers { name: "x" type: ODD_DATA top: "x" top: "label" }
        layers { name: "y" type: INNER_PRODUCT bottom: "x" top: "y"
                 inner_product_param { num_output: 2 } }
        layers { type: SOFTMAX_LOSS bottom: "y" bottom: "label" top: "loss" }""",
    ],
)
def test_an_unknown_data_layer_becomes_inputs(text):
    model = load(text, phase="train", input_shapes={"x": (4, 3), "label": (4,)})
    x, labels = torch.rand(2, 3), torch.tensor([0, 1])
    expected = F.cross_entropy(F.linear(x, model.y.weight, model.y.bias), labels)
    torch.testing.assert_close(model(x, labels), expected)
    assert load(text, outputs="y", input_shapes={"x": (4, 3)}).input_names == ["x"]
    with pytest.raises(UnsupportedError, match="(?i)odd_?data"):
        load(text, phase="train")


def test_reshape_in_place():
    flat = layer("Reshape", "y", "y", "reshape_param { shape { dim: [0, -1] } }", name="flat")
    parts = inputs(x=(1, 2, 3)), layer("Sigmoid", "x", "y"), flat, layer("TanH", "y", "z")
    x = torch.rand(1, 2, 3, requires_grad=True)
    expected = x.sigmoid().flatten(1).tanh()
    (slope,) = torch.autograd.grad(expected.sum(), x)
    z = load(define(*parts))(x)
    torch.testing.assert_close((z, *torch.autograd.grad(z.sum(), x)), (expected, slope))
    net = Net(define(FORCE, *parts))
    torch.testing.assert_close(net.forward(x=x.detach())["z"], expected)
    torch.testing.assert_close(net.backward(z=torch.ones(1, 6))["x"], slope)
    assert tuple(net.blobs["y"].shape) == (1, 6)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_tools_are_pointed_to_to_torch():
    model = load(define(*NET))
    for attempt in (
        lambda: model.head.in_features,
        lambda: setattr(model.c, "stride", 2),
        lambda: torch.fx.symbolic_trace(model),
        lambda: torch.jit.script(model),
    ):
        with pytest.raises((AttributeError, UsageError), match="to_torch"):
            attempt()
