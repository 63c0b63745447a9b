"""The stock form against real Caffe's recordings and the forks' loops."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn

import torchcaffe
from torchcaffe import ConversionError, UsageError, to_torch

from ..support.fork_cases import CASES as FORK_CASES
from ..support.nets import conv, define, fc, inputs, layer, residual_net
from ..support.recording import CASE_NAMES, Recording, as_dict, assert_close
from ..support.reference import FULL

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

# Under PyTorch's rules NaN wins a maximum, and one value a channel is no batch.
BY_PYTORCHS_RULES = {"eltwise/max_nan", "pooling/max_skips_nan", "norm/batchnorm_one_value"}
NAMES = sorted(set(CASE_NAMES) - BY_PYTORCHS_RULES)
PICTURE = inputs(x=(2, 3, 8, 8))
NORMED = PICTURE + conv("x", "c") + layer("BatchNorm", "c", "c", name="bn")


def load(*parts, **options):
    return torchcaffe.load(define(*parts), **options)


def randomised(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.uniform_(0.5, 1.5)
    return model


def kinds(model):
    return {name: type(child) for name, child in model.named_children()}


def scripted(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", NAMES)
def test_gives_every_blob_that_caffe_recorded(name, device):
    Recording.of_case(name).replay_stock(device, lambda model: pickle.loads(pickle.dumps(model)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_traces_and_scripts(name):
    case = Recording.of_case(name)
    case.replay_stock(wrap=torch.fx.symbolic_trace)
    case.replay_stock(wrap=scripted)


TRACED = ["inplace/conv_bn_scale_relu", "pooling/spp_ave", "recurrent/lstm_expose_hidden"]


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"shape/filter"}) if FULL else TRACED)
@pytest.mark.slow
def test_compiles_and_exports(name):
    case = Recording.of_case(name)
    torch.compiler.reset()
    case.replay_stock(wrap=lambda model: torch.compile(model, backend="aot_eager"))
    example = tuple(case.inputs(case.module(outputs=list(case.arrays["data"]))))
    case.replay_stock(wrap=lambda model: torch.export.export(model, example).module())


@pytest.mark.parametrize("name", FORK_CASES)
def test_a_forks_layer_gives_its_loops_result_or_is_refused_by_name(name):
    case = FORK_CASES[name]
    model = case.build(torchcaffe.load)
    try:
        plain = to_torch(model)
    except ConversionError as error:
        assert f"layer 'y' ({case.kind})" in str(error)
        return
    given = [torch.tensor(case.inputs[key], dtype=torch.float32) for key in model.input_names]
    for wrap in (copy.deepcopy, torch.fx.symbolic_trace, scripted) if FULL else [copy.deepcopy]:
        results = as_dict(model, wrap(copy.deepcopy(plain))(*given))
        for top, want in case.expected().items():
            assert_close(results[top], want, top)


@pytest.mark.filterwarnings("ignore:.*window is empty")
@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_pooling_is_loads_at_any_size(method):
    for kernel, stride, pad in itertools.product((1, 2, 3), (1, 2, 3), (0, 1, 2)):
        if pad < kernel:
            block = f"pool: {method} kernel_h: {kernel} kernel_w: 3 stride: {stride}"
            block = f"pooling_param {{ {block} pad_h: {pad} pad_w: 0 }}"
            model = load(PICTURE, layer("Pooling", settings=block))
            plain = to_torch(model)
            for size in range(3, 7):
                x = torch.randn(1, 2, size, size + 1)
                torch.testing.assert_close(plain(x), model(x), equal_nan=True, msg=block)


def test_children_have_stock_types_and_caffes_names():
    model = load(
        NORMED,
        layer("Scale", "c", "c", "scale_param { bias_term: true }", "scale"),
        layer("ReLU", "c", "c", name="relu/1"),
        layer(
            "Pooling", "c", "graph", "pooling_param { pool: AVE kernel_size: 3 pad: 1 stride: 2 }"
        ),
        layer("Dropout", "graph", "graph", name="class"),
        fc("graph", "fc"),
    )
    plain = to_torch(randomised(model))
    assert kinds(plain) == {
        "c": nn.Conv2d,
        "bn": nn.BatchNorm2d,
        "relu_1": nn.ReLU,
        "graph_": nn.AvgPool2d,
        "class_": nn.Dropout,
        "fc_flatten": nn.Flatten,
        "fc": nn.Linear,
    }
    torch.testing.assert_close(plain.bn.running_var, model.bn.variance_sum / model.bn.weight_sum)
    assert torch.equal(plain.bn.weight, model.scale.weight)
    x = torch.randn(3, 3, 8, 8)
    torch.testing.assert_close(plain(x), model(x))
    assert not any(module.training for module in plain.modules())


def test_it_is_a_copy_and_draws_no_random_number():
    model = load(PICTURE, conv("x", "c"), layer("PReLU", "c", "p"), fc("p", "y"))
    state, before = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    plain = to_torch(model)
    assert torch.equal(torch.get_rng_state(), state)
    randomised(plain)
    torch.testing.assert_close(model.state_dict(), before)


def test_gradients_are_true_where_caffes_are_not():
    model = load(
        inputs(x=(2, 3)), layer("TanH"), layer("Bias", "y", "y", name="b"), dtype=torch.float64
    )
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(to_torch(randomised(model)), x)


def test_what_the_prototxt_holds_still_is_held_still():
    frozen = fc("x", "a", settings="param { lr_mult: 0 }")
    plain = to_torch(load(inputs(x=(2, 3)), frozen, fc("a", "y", settings="propagate_down: false")))
    plain(torch.randn(2, 3)).sum().backward()
    assert [name for name, p in plain.named_parameters() if not p.requires_grad] == ["a.weight"]
    assert plain.a.bias.grad is None and plain.y.weight.grad.any()


def test_a_scale_without_a_bias_gains_none_in_training():
    plain = to_torch(load(NORMED, layer("Scale", "c", "y")))
    assert plain.bn.weight.requires_grad and not plain.bn.bias.requires_grad


def test_a_blob_between_batchnorm_and_scale_keeps_them_apart():
    model = randomised(load(NORMED, layer("Scale", "c", "y"), outputs=["c", "y"]))
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(to_torch(model)(x), model(x))


def test_batch_statistics_in_a_test_net_outlast_eval():
    norm = layer("BatchNorm", settings="batch_norm_param { use_global_stats: false }")
    x = torch.randn(4, 3, 8, 8) + 5
    want = (x - x.mean((0, 2, 3), True)) / (x.var((0, 2, 3), False, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(to_torch(randomised(load(PICTURE, norm))).eval()(x), want)


def test_twins_call_one_module_and_a_transposed_sharer_is_tied():
    tied = 'param { name: "w" } param { name: "b" }'
    decoder = "inner_product_param { num_output: 3 transpose: true bias_term: false }"
    model = load(
        inputs(x=(2, 3), z=(2, 3)),
        fc("x", "a", settings=tied),
        fc("z", "b", settings=tied),
        layer("InnerProduct", "a", "c", f'{decoder} param {{ name: "w" }}'),
    )
    plain = to_torch(model)
    assert list(kinds(plain)) == ["a", "c"] and plain.c.weight is plain.a.weight
    given = torch.randn(2, 3), torch.randn(2, 3)
    for net in (model, plain):
        sum(y.square().sum() for y in net(*given).values()).backward()
    torch.testing.assert_close(plain.a.weight.grad, model.a.weight.grad)


def test_lstm_is_torchs_and_goes_on_from_the_last_call():
    block = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } }'
    model = load(inputs(x=(4, 2, 5), cont=(4, 2)), layer("LSTM", "x cont", "y", block))
    plain, calls = to_torch(model), []
    assert type(plain.y.lstm) is nn.LSTM
    plain.y.lstm.register_forward_hook(lambda *_: calls.append(1))
    for first in (0, 1):
        x, cont = torch.randn(6, 3, 5), torch.ones(6, 3)
        cont[0] = first
        torch.testing.assert_close(plain(x, cont), model(x, cont))
    assert len(calls) == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_type_and_device_carry_over(dtype):
    model = load(residual_net(5), dtype=dtype, device="meta")
    y = to_torch(model)(torch.empty(1, 4, 8, 8, dtype=dtype, device="meta"))
    assert (y.dtype, y.device.type) == (dtype, "meta")


def test_a_module_in_a_layers_place_is_copied():
    model = load(inputs(x=(2, 3)), fc("x", "a"), fc("a", "y"))
    model.y = nn.Sequential(nn.Tanh(), nn.Linear(2, 7))
    plain, x = to_torch(model), torch.randn(2, 3)
    torch.testing.assert_close(plain(x), model(x))
    assert plain.y is not model.y


def test_a_users_layer_says_its_own_form():
    @torchcaffe.register_layer("Softsign", replace=True)
    class Softsign(torchcaffe.Layer):
        def forward(self, ctx, x):
            return x / (1 + x.abs())

        def as_torch(self, bottoms):
            return nn.Softsign()

    @torchcaffe.register_layer("Doubled", replace=True)
    class Doubled(Softsign):
        def forward(self, ctx, x):
            return 2 * super().forward(ctx, x)

    assert kinds(to_torch(load(PICTURE, layer("Softsign")))) == {"y": nn.Softsign}
    with pytest.raises(
        ConversionError, match=r"(?s)net.prototxt.*'a' \(Doubled\).*'b' \(Doubled\)"
    ):
        to_torch(load(PICTURE, layer("Doubled", "x", "a"), layer("Doubled", "a", "b")))


def test_hooks_are_not_lost_in_silence():
    model = load(PICTURE, layer("ReLU"))
    model.y.register_forward_hook(lambda *args: args[2] * 2)
    with pytest.raises(ConversionError, match="'y'.*hooks"):
        to_torch(model)
    with pytest.raises(UsageError, match="from torchcaffe.load"):
        to_torch(nn.ReLU())
