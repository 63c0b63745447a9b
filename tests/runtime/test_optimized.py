"""The optimized copy, as its user meets it."""

import copy
import itertools
import pickle

import pytest
import torch

import torchcaffe
from torchcaffe import ShapeError, UsageError
from torchcaffe.layers.context import Leeway
from torchcaffe.runtime.conditions import PLAIN

from ..support.nets import conv, fc, inputs, layer
from ..support.ssd_nets import small_ssd
from .support import assert_alike, drawn, graph_counts, kinds, norm, relu

SAME = "num_output: 4 kernel_size: 3 pad: 1"
POOL = layer("Pooling", "sum", "pool", "pooling_param { kernel_size: 3 stride: 2 }")
BLOCK = [conv("x", "a", SAME), norm("a"), relu("a"), layer("PReLU", "a", "p"), conv("p", "b", SAME)]
BLOCK = [inputs(x=(2, 4, 8, 8)), *BLOCK, layer("Eltwise", "a b", "sum"), relu("sum"), POOL]


def test_the_source_and_the_copy_share_nothing(kernels):
    moving = layer("BatchNorm", "pool", "z", "batch_norm_param { use_global_stats: false }")
    model, x = drawn(*BLOCK, moving).train(), torch.randn(2, 4, 8, 8)
    before = copy.deepcopy(model.state_dict())
    fast = torchcaffe.optimize(model)
    first = fast(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.p.training and all(p.requires_grad for p in model.parameters())
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert torch.equal(fast(x), first)


def test_it_can_be_copied_pickled_and_converted(kernels):
    model = drawn(*BLOCK)
    fast = torchcaffe.optimize(model)
    assert_alike(fast, model)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast.double().float()):
        assert_alike(other, model, (1, 5, 9))


def test_hooked_and_replaced_layers_still_run():
    model, seen = drawn(*BLOCK), []
    model.a.register_forward_hook(lambda _, bottoms, top: seen.append(top.is_contiguous()))
    model.a_relu = torch.nn.Tanh()
    fast, x = torchcaffe.optimize(model), torch.randn(2, 4, 8, 8)
    assert kinds(fast)[:3] == ["Convolution", "BatchNorm + Scale", "Tanh"]
    torch.testing.assert_close(fast(x), model(x))
    assert seen == [True, True]


def test_a_deep_copy_keeps_the_users_attributes():
    fast = torchcaffe.optimize(drawn(*BLOCK))
    fast.labels = ["cat"]
    twin = copy.deepcopy(fast)
    assert twin.labels == ["cat"] and twin.labels is not fast.labels


def negated(module, bottoms):
    return -bottoms[0]


def test_hooks_on_the_whole_model_still_run():
    model, x = drawn(*BLOCK), torch.randn(2, 4, 8, 8)
    want = model(-x)
    late = torchcaffe.optimize(model)
    for module in (model, late):
        module.register_forward_pre_hook(negated)
    for fast in (torchcaffe.optimize(model), copy.deepcopy(late), pickle.loads(pickle.dumps(late))):
        torch.testing.assert_close(fast(x), want, rtol=1e-4, atol=1e-4)
    model.forward = torch.neg
    with pytest.raises(UsageError, match="forward that was replaced"):
        torchcaffe.optimize(model)


@pytest.mark.parametrize("where", ["input", "weight", "layer"])
def test_nan_is_not_hidden(where, kernels):
    head = [inputs(raw=(2, 4, 8, 8)), layer("Log" if where == "layer" else "TanH", "raw", "x")]
    model, x = drawn(*head, *BLOCK[1:], outputs=["sum", "pool"]), torch.rand(2, 4, 8, 8) + 1
    if where == "weight":
        model.a.bias.data[0] = torch.nan
    else:
        x[0, 0, 0, 0] = torch.nan if where == "input" else -1
    got, want = torchcaffe.optimize(model)(x), model(x)
    assert want["sum"].isnan().any()
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ending", ["ReLU", "ReLU6", "Pooling"])
@pytest.mark.parametrize(("weights", "values"), [(1e12, 1), (1e4, 1e9), (1, 1e38), (1e-3, 1e20)])
def test_an_overflow_gives_what_it_gives_in_the_model(weights, values, ending, kernels):
    names = [f"b{i}" for i in range(10)]
    parts = [conv(a, b, SAME) + norm(b) + relu(b) for a, b in itertools.pairwise(names)]
    last = layer(ending, "last", "y", "pooling_param { kernel_size: 2 }")
    model = drawn(inputs(b0=(2, 4, 8, 8)), *parts, conv("b9", "last", SAME), last)
    for name in names[1:]:
        getattr(model, name).weight.data *= weights
    fast, x = torchcaffe.optimize(model), values * torch.rand(2, 4, 8, 8)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x), equal_nan=True, rtol=1e-4, atol=1e-4)


def test_it_stays_exact_under_autocast(kernels):
    fast, x = torchcaffe.optimize(drawn(*BLOCK)), torch.randn(2, 4, 8, 8)
    want = fast(x)
    with torch.autocast("cpu"):
        assert torch.equal(fast(x), want)


def test_shapes_are_checked_by_the_layers_that_were_fused(kernels):
    parts = [inputs(x=(1, 4, 5, 5), s=(1, 4, 5, 5)), conv("x", "a", SAME), layer("Eltwise", "a s")]
    fast, x = torchcaffe.optimize(drawn(*parts)), torch.ones(1, 4, 5, 5)
    with pytest.raises(ShapeError, match="layer 'a'.*4 channels"):
        fast(x[:, :3], x)
    with pytest.raises(ShapeError, match="layer 'y'.*one shape"):
        fast(x, x[..., :1])
    assert fast(x[:0], x[:0]).shape == (0, 4, 5, 5)


def test_what_it_cannot_do_is_refused():
    model = drawn(*BLOCK)
    fast = torchcaffe.optimize(model)
    for call in (fast.train, fast.state_dict):
        with pytest.raises(UsageError, match="loaded model"):
            call()
    with pytest.raises(UsageError, match="torchcaffe.load gives"):
        torchcaffe.optimize(torch.nn.ReLU())
    with pytest.raises(UsageError, match="bfloat16"):
        torchcaffe.optimize(model, dtype=torch.int8)


needs_compiler = pytest.mark.usefixtures("compiler")


@needs_compiler
@pytest.mark.slow
def test_a_compiled_detector_runs_its_nms_outside_the_graph():
    model, x = drawn(small_ssd()), torch.randn(1, 3, 24, 32) / 10
    fast = torchcaffe.optimize(model, compile=True)
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert set(graph_counts(fast)) == {1} and "DetectionOutput" in kinds(fast)
    with pytest.raises(ShapeError, match="channels"):
        fast(x[:, :2])


@needs_compiler
@pytest.mark.parametrize("kernels", ["onednn"], indirect=True)
@pytest.mark.slow
def test_it_compiles_once_for_a_size(kernels, device, monkeypatch):
    monkeypatch.setattr("torchcaffe.runtime.passes.compiled.MOST_SIZES", 1)
    model = drawn(*BLOCK, fc("pool", "z", 8), relu("z"), device=device)
    fast = torchcaffe.optimize(model, compile=True)
    assert_alike(fast, model, (3, 8, 8), device=device)
    assert set(graph_counts(fast)) == {1}
    x = torch.randn(2, 4, 8, 8, device=device)
    first = fast(x)
    assert not torch.equal(fast(x + 1), first)
    assert torch.equal(fast(x), first)


@needs_compiler
@pytest.mark.slow
def test_compiling_hides_no_nan_that_a_layer_makes():
    parts = [inputs(raw=(2, 4, 8, 8)), layer("Log", "raw", "x"), conv("x", "a", SAME), relu("a")]
    model, x = drawn(*parts), torch.rand(2, 4, 8, 8) + 1
    fast = torchcaffe.optimize(model, compile=True)
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    x[0, 0, 0, 0] = -1
    got = fast(x)
    assert got[0, :, :2, :2].isnan().all()  # every window that holds log(-1)
    torch.testing.assert_close(got, model(x), equal_nan=True, rtol=1e-4, atol=1e-4)


@needs_compiler
@pytest.mark.slow
def test_a_net_that_was_compiled_before_comes_from_the_cache():
    from torch._dynamo.utils import counters

    x = torch.randn(2, 4, 8, 8)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        model = drawn(*BLOCK)  # with other weights each time
        fast = torchcaffe.optimize(model, compile=True)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert counters["inductor"]["fxgraph_cache_hit"] == len(graph_counts(fast)) > 0
    assert not counters["inductor"]["fxgraph_cache_miss"]


def test_lrn_takes_large_pictures_one_by_one():
    lrn = layer("LRN", "x", "y", "lrn_param { local_size: 5 alpha: 2 beta: 0.75 }")
    x = torch.randn(3, 32, 64, 64)
    want = torch.nn.functional.local_response_norm(x, 5, 2, 0.75)
    fast = torchcaffe.optimize(drawn(inputs(x=tuple(x.shape)), lrn))
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(fast(given), want)


@needs_compiler
@pytest.mark.slow
def test_a_compiled_step_keeps_pictures_in_channels_last():
    model = drawn(inputs(x=(2, 4, 8, 8)), layer("LRN", "x", "y"))
    (step,) = torchcaffe.optimize(model, compile=True).steps
    x = torch.randn(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    (y,), _ = step.run([x], PLAIN, Leeway(), None)
    assert step.layer.graphs and y.stride() == x.stride()
