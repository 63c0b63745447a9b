"""What PyTorch users do to a module works, or raises."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import torchcaffe
from torchcaffe import CaffeError, CaffeWarning, ShapeError, UsageError, WeightsError, load

from ..support.nets import FORCE, conv, define, fc, inputs, layer, write
from ..support.recording import (
    CASE_NAMES,
    IGNORE_FALSE_GRADIENTS,
    Recording,
    as_dict,
    module_tensors,
    relative_error,
)
from ..support.reference import needs_caffe, record_all, require_recorded

X = inputs(x=(4, 3, 8, 8))
BLOCK = [
    X,
    conv("x", "a", "num_output: 4 kernel_size: 3"),
    layer("BatchNorm", "a", "a", name="norm"),
    layer("Scale", "a", "a", "scale_param { bias_term: true }", "scale"),
    layer("PReLU", "a", "a", name="prelu"),
    layer("Pooling", "a", "p", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }"),
    fc("p", "y", 3),
]


@pytest.mark.parametrize(
    "norm",
    [
        layer("BatchNorm"),
        layer("BatchNorm", settings="batch_norm_param { use_global_stats: false }"),
        layer("BatchNorm", settings="phase: TRAIN"),
        layer("BatchNorm", settings="batch_norm_param { scale_bias: true }"),
        layer("BatchNorm", settings="batch_norm_param { use_weight_bias: true }"),
        layer("BN", settings="bn_param { slope_filler { value: 1 } }"),
    ],
)
@pytest.mark.parametrize(
    ("shape", "kind"),
    [((4, 3), nn.BatchNorm1d), ((4, 3, 2, 2), nn.BatchNorm2d), ((4, 3, 2, 2, 2), nn.BatchNorm3d)],
)
def test_the_usual_loop_freezes_batch_norm(norm, shape, kind):
    model, x = load(define(inputs(x=shape), norm), phase="train"), torch.randn(shape)
    model(x + 5)
    for module in model.modules():
        if isinstance(module, kind):
            module.eval()
    before = [buffer.clone() for buffer in model.buffers()]
    torch.testing.assert_close(model(x)[:1], model(x[:1]))
    assert all(map(torch.equal, before, model.buffers()))
    model.train()(x)
    assert not torch.equal(before[0], next(model.buffers()))


def test_the_nets_eval_mode_leaves_a_layers_own_setting_alone():
    norm = layer("BatchNorm", settings="batch_norm_param { use_global_stats: false }")
    x = torch.randn(4, 3, 8, 8) + 5
    want = nn.functional.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(load(define(X, norm), phase="train").eval()(x), want)


@pytest.mark.parametrize(
    "tool",
    [
        nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda model: torch.optim.swa_utils.update_bn([torch.randn(4, 3, 8, 8)], model),
        torch.func.replace_all_batch_norm_modules_,
    ],
)
def test_tools_that_need_stock_batch_norm_raise(tool):
    with pytest.raises(AttributeError, match="layer 'norm'.*Caffe's BatchNorm"):
        tool(load(define(*BLOCK)))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        *(("a", setting, 2) for setting in ("stride", "padding", "dilation", "groups", "pad")),
        *(("a", "out_channels", 2), ("p", "ceil_mode", False), ("p", "kernel", (3, 3))),
        *(("norm", "momentum", 0), ("norm", "track_running_stats", False), ("norm", "eps", 1)),
        *(("norm", "running_mean", torch.zeros(4)), ("prelu", "inplace", True), ("y", "p", 0.1)),
        *(("prelu", "bias", nn.Parameter(torch.ones(4))), ("a", "bias", None)),
        ("y", "weight", nn.Parameter(torch.ones(36, 3))),
        ("norm", "mean_sum", torch.ones(2, 2)),
    ],
)
def test_an_assignment_that_would_be_ignored_raises(name, setting, value):
    with pytest.raises(CaffeError, match=f"layer '{name}'.*{setting}"):
        setattr(getattr(load(define(*BLOCK)), name), setting, value)


@torch.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.a, "weight", nn.Parameter(m.a.weight.flip(0))),
        lambda m: setattr(m.a.weight, "data", m.a.weight.flip(0)),
        lambda m: m.a.weight.data.mul_(2),
        lambda m: m.norm.train(),
        lambda m: m.train(),
        lambda m: m.scale.register_forward_hook(lambda _, __, top: -top),
        lambda m: m.p.register_forward_pre_hook(lambda _, bottoms: -bottoms[0]),
        lambda m: setattr(m, "prelu", nn.Tanh()),
        lambda m: setattr(m.prelu, "forward", torch.tanh),
        lambda m: prune.l1_unstructured(m.a, "weight", 0.5),
        lambda m: parametrizations.orthogonal(m.y),
    ],
)
def test_a_change_between_calls_counts(change):
    x, models = torch.randn(4, 3, 8, 8), []
    for calls in (0, 2):
        torch.manual_seed(0)
        models.append(load(define(*BLOCK)))
        before = [models[-1](x) for _ in range(calls)]
        change(models[-1])
    for _ in range(3):
        got = models[1](x)
        assert torch.equal(got, models[0](x)) and not torch.equal(got, before[0])


@torch.no_grad()
def test_a_weight_of_another_shape_raises_however_it_got_there():
    model, x = load(define(*BLOCK)), torch.randn(4, 3, 8, 8)
    model(x)
    with pytest.raises(ShapeError, match=r"layer 'y'.*\(3, 36\), not \(36, 3\)"):
        torch.func.functional_call(model, {"y.weight": model.y.weight.T}, (x,))
    model(x)
    model.y.weight.data = model.y.weight.T.contiguous()
    with pytest.raises(ShapeError, match="layer 'y'"):
        model(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_products_and_keeps_gradients(dtype, device):
    model = load(define(*BLOCK), outputs=["a", "y"], phase="train", device=device)
    x, results = torch.randn(4, 3, 8, 8, device=device), []
    learned = [p for name, p in model.named_parameters() if name != "a.bias"]  # that one's is 0
    for enabled in (False, True):
        with torch.autocast(device, dtype, enabled):
            tops = model(x)
        results.append([tops["y"], *torch.autograd.grad(tops["y"].square().sum(), learned)])
    assert {top.dtype for top in tops.values()} == {dtype}
    assert {x.dtype for x in (*results[1][1:], *model.buffers())} == {torch.float32}
    for want, got in zip(*results, strict=True):
        assert 0 < relative_error(got.float(), want.numpy(force=True)) < 0.1


@pytest.mark.filterwarnings(IGNORE_FALSE_GRADIENTS)
@pytest.mark.parametrize("name", CASE_NAMES)
def test_every_case_runs_under_autocast(name):
    case = Recording.of_case(name)
    model = case.module()
    given = case.inputs(model, requires_grad=True)
    with torch.autocast("cpu"):
        results = as_dict(model, model(*given))
        if terms := [y.float().sum() for y in results.values() if y.requires_grad]:
            sum(terms).backward()
    for blob, y in results.items():
        want = case.arrays["data"].get(blob, case.arrays["data"].get("(automatic)"))
        size = abs(torch.tensor(want).nan_to_num(0, 0, 0)).max()
        torch.testing.assert_close(
            y.float(), torch.tensor(want), rtol=0, atol=0.05 * size, equal_nan=True
        )


@pytest.mark.parametrize("by", ["half", "load"])
def test_half_does_not_overflow_batch_norms_sums(by, tmp_path):
    definition, x = define(X, layer("BatchNorm")), torch.randn(4, 3, 8, 8) * 100
    net = torchcaffe.Net(definition)
    for blob, value in zip(net.params["y"], (2e4, 1e7, 1e3), strict=True):
        blob.data = value
    net.save(tmp_path / "w")
    half = {"dtype": torch.float16} if by == "load" else {}
    model = load(definition, tmp_path / "w", **half).half()
    assert model(x.half()).dtype == torch.float16
    torch.testing.assert_close(model(x.half()).float(), (x - 20) / 100, rtol=2e-3, atol=2e-3)
    model.train()(x.half())
    assert model.y.variance_sum.min() > 9e6
    with pytest.raises(WeightsError, match="layer 'y'.*variance_sum.*float16"):
        torchcaffe.Net(definition, tmp_path / "w", dtype=torch.float16)


@pytest.mark.parametrize("way", [lambda model: model, torchcaffe.optimize])
@torch.no_grad()
def test_flop_counters_see_the_products(way, kernels):
    parts = [X, conv("x", "a", "num_output: 4 kernel_size: 3"), fc("b", "y", 3)]
    parts.insert(2, conv("a", "b", "num_output: 5 kernel_size: 1"))
    model, x = way(load(define(*parts))), torch.randn(4, 3, 8, 8)
    model(x)
    with FlopCounterMode(display=False) as counter:
        model(x)
    with torch.profiler.profile(with_flops=True) as profile:
        model(x)
    want = 2 * 4 * 36 * (4 * 27 + 5 * 4 + 3 * 5)
    assert counter.get_total_flops() == want == sum(event.flops for event in profile.events())


STOP = "propagate_down: false"
SHIELDS = {
    "plain": [fc("a", "b", 3, STOP)],
    "forced": [FORCE, fc("a", "b", 3, STOP)],
    "in place": [layer("TanH", "a", "a", STOP, "tanh"), fc("a", "b", 3)],
    "one of two readers": [fc("a", "c", 3, STOP), layer("Eltwise", "a c", "b")],
    "a layer that writes anyway": [layer("Softmax", "a", "b", STOP)],
    "that, beside another reader": [layer("Softmax", "a", "c", STOP), layer("Eltwise", "a c", "b")],
}


@needs_caffe
def test_propagate_down_gives_caffes_gradients(tmp_path):
    start, end = [inputs(x=(2, 4)), fc("x", "a", 3)], fc("b", "loss", 1, "loss_weight: 1")
    files = [write(tmp_path, *start, *parts, end, name=name) for name, parts in SHIELDS.items()]
    jobs = [{"prototxt": file, "phase": 0, "backward": True} for file in files]
    shielded = []
    for file, path in zip(files, record_all(tmp_path, jobs), strict=True):
        case = Recording(file, require_recorded(path))
        model = case.module()
        model(*case.inputs(model)).sum().backward()
        want = torch.tensor(case.arrays["param_diff"]["a/0"])
        got = module_tensors(model)["a"][0].grad
        torch.testing.assert_close(torch.zeros_like(want) if got is None else got, want)
        shielded += [] if want.any() else [file.name]
    assert shielded == ["plain", "in place", "a layer that writes anyway"]


def in_place_net(*kinds, phase="train"):
    layers = [layer(kind, "y", "y", name=f"{kind}{i}") for i, kind in enumerate(kinds)]
    return load(define(inputs(x=(8, 4)), fc("x", "y", 6), *layers), phase=phase)


@pytest.mark.parametrize("kinds", [("Sigmoid", "Dropout"), ("ReLU", "BatchNorm"), ("BNLL",)])
def test_the_first_false_gradient_is_announced(kinds):
    model, x = in_place_net(*kinds), torch.randn(8, 4)
    y = model(x)
    with pytest.warns(CaffeWarning, match=f"layer '{kinds[0]}0'.*not the true derivative") as said:
        y.sum().backward()
    assert said[0].filename == __file__
    model(x).sum().backward()


@pytest.mark.parametrize(
    ("kinds", "phase"),
    [
        (("ReLU", "Dropout"), "train"),
        (("BatchNorm", "Scale", "ReLU", "ReLU"), "train"),
        (("PReLU", "Dropout"), "train"),
        (("Sigmoid", "Dropout"), "test"),
        (("ELU",), "train"),
    ],
)
def test_a_true_gradient_is_not(kinds, phase):
    model = in_place_net(*kinds, phase=phase).double()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = torch.randn(8, 4, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(lambda x: torch.manual_seed(0) and model(x), x)


@pytest.mark.parametrize("way", [lambda model: model, torchcaffe.optimize])
@pytest.mark.parametrize("grad", [False, True])
def test_each_result_is_the_callers_own_memory(way, grad):
    parts = [
        inputs(x=(2, 3)),
        layer("Parameter", "", "p", "parameter_param { shape { dim: 2 dim: 3 } }"),
        *(layer("Flatten", "p", "flat"), layer("Dropout", "x", "same"), layer("Power", "x", "one")),
        *(layer("TanH", "x", "t"), layer("Split", "t", "a b"), layer("Flatten", "a", "view")),
    ]
    outputs = ["x", "p", "flat", "same", "one", "t", "a", "b", "view"]
    model, x = way(load(define(*parts), outputs=outputs)), torch.ones(2, 3)
    with torch.set_grad_enabled(grad):
        tensors = [x, *model.parameters(), *model(x).values(), *model(x).values()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 2 + 2 * len(outputs)


@pytest.mark.parametrize("way", [lambda model: model, torchcaffe.optimize])
def test_a_top_past_a_blobs_limit_is_refused_before_it_is_allocated(way):
    model = way(
        load(define(inputs(x=(1, 1, 1, 1)), conv(settings="num_output: 9000 kernel_size: 1")))
    )
    with pytest.raises(ShapeError, match="layer 'y'.*past a blob's limits"):
        model(torch.zeros(1, 1, 1000, 1000))


def test_an_optimized_copy_takes_no_other_weights():
    model = load(define(*BLOCK))
    with pytest.raises(UsageError, match="optimize it again"):
        torchcaffe.optimize(model).load_state_dict(model.state_dict(), strict=False)


@pytest.mark.slow
def test_an_export_refuses_to_go_on_with_a_sequence():
    settings = 'recurrent_param { num_output: 2 weight_filler { type: "gaussian" } }'
    model = load(define(inputs(x=(1, 1, 3), cont=(1, 1)), layer("LSTM", "x cont", "y", settings)))
    x, start = torch.ones(1, 1, 3), torch.zeros(1, 1)
    exported = torch.export.export(model, (x, start)).module()
    torch.testing.assert_close(exported(x, start), model(x, start))
    with pytest.raises(RuntimeError, match="layer 'y'.*expose_hidden"):
        exported(x, start + 1)


@torch.no_grad()
def test_no_result_of_a_relu_is_minus_zero():
    parts = [layer("ReLU", "x", "a"), layer("ReLU", "a", "b")]
    parts += [layer("Power", "b", "y", "power_param { power: -1 }"), layer("ReLU", "x", "z")]
    results = load(define(inputs(x=(2,)), *parts))(torch.tensor([-1.0, 0]))
    assert results["y"].tolist() == [torch.inf] * 2 and not results["z"].signbit().any()
