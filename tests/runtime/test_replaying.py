"""The optimized copy's CUDA graph. On the CPU a stand-in records and replays it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torchcaffe
from torchcaffe import CaffeWarning, ShapeError
from torchcaffe.kernels import cuda_graph

from ..support.nets import conv, fc, inputs, layer
from ..support.replaying import StandIn
from ..support.ssd_nets import small_ssd
from .support import drawn, norm, relu

SAME = "num_output: 4 kernel_size: 3 pad: 1"
BLOCK = [inputs(x=(2, 4, 8, 8)), conv("x", "a", SAME), norm("a"), relu("a"), conv("a", "b", SAME)]
BLOCK += [layer("Eltwise", "a b", "sum"), fc("sum", "y", 3)]


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    recorded = []
    monkeypatch.setitem(cuda_graph.RECORDERS, "cpu", lambda device: StandIn(recorded))
    return recorded


def assert_calls_agree(fast, model, calls=6, batch=2, device="cpu", tolerance=1e-4):
    """The results are compared at the end, so one that a later replay overwrote would show."""
    shape = next(iter(model.input_shapes.values()))[1:]
    given = [torch.randn(batch, *shape, device=device) / 10 for _ in range(calls)]
    for x, y in zip(given, [fast(x) for x in given], strict=True):
        torch.testing.assert_close(y, model(x), rtol=tolerance, atol=tolerance)


def test_calls_of_one_size_are_replayed(device):
    model = drawn(*BLOCK, device=device)
    fast = torchcaffe.optimize(model)
    with torch.inference_mode():
        assert_calls_agree(fast, model, device=device)
    assert fast._replayer.is_replaying
    with torch.no_grad():
        assert_calls_agree(fast, model, device=device)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_calls_agree(twin, model, device=device)
        assert twin._replayer.is_replaying


def test_sizes_that_keep_changing_are_recorded_ever_less(tapes):
    model = drawn(*BLOCK)
    fast = torchcaffe.optimize(model)
    for batch in (1, 2, 3, 1, 2):
        assert_calls_agree(fast, model, batch=batch)
    assert len(tapes) == 1
    with pytest.raises(ShapeError, match="layer 'a'"):
        fast(torch.ones(2, 3, 8, 8))
    assert_calls_agree(fast, model, calls=12)
    assert len(tapes) == 2 and fast._replayer.is_replaying


def test_a_detector_is_replayed_up_to_its_nms(device):
    model = drawn(small_ssd(), device=device)
    fast = torchcaffe.optimize(model)
    assert_calls_agree(fast, model, batch=1, device=device)
    assert fast._replayer.is_replaying


def test_a_hook_sees_every_call_and_may_keep_what_it_sees(device):
    model, seen = drawn(*BLOCK, device=device), []
    model.y.register_forward_pre_hook(lambda _, bottoms: seen.append(bottoms[0]))
    fast = torchcaffe.optimize(model)
    assert_calls_agree(fast, model, device=device)
    assert fast._replayer.is_replaying
    torch.testing.assert_close(seen[:6], seen[6:], rtol=1e-4, atol=1e-4)


def test_threads_get_their_own_results(device):
    model = drawn(*BLOCK, device=device)
    fast = torchcaffe.optimize(model)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: assert_calls_agree(fast, model, 10, device=device), range(3)))


def test_a_graph_that_gives_other_results_is_dropped(monkeypatch):
    monkeypatch.setattr(StandIn, "record", lambda self, work: work() or (lambda: None))
    model = drawn(*BLOCK)
    fast = torchcaffe.optimize(model)
    with pytest.warns(CaffeWarning, match="results differ.*cuda_graphs=False"):
        assert_calls_agree(fast, model)
    assert not fast._replayer.is_replaying


def test_a_capture_that_fails_is_not_tried_again(monkeypatch):
    def record(self, work):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(StandIn, "record", record)
    model = drawn(*BLOCK)
    with pytest.warns(CaffeWarning, match="out of memory") as caught:
        assert_calls_agree(torchcaffe.optimize(model), model, calls=10)
    assert len(caught) == 1


def test_random_nets_profiled_calls_and_the_option_stay_eager(tapes):
    sampled = layer("Dropout", "sum", "z", "dropout_param { sample_weights_test: true }")
    fast, x = torchcaffe.optimize(drawn(*BLOCK[:-1], sampled)), torch.randn(2, 4, 8, 8)
    assert len({float(fast(x).sum()) for _ in range(6)}) == 6
    model = drawn(*BLOCK)
    assert_calls_agree(torchcaffe.optimize(model, cuda_graphs=False), model)
    with FlopCounterMode(display=False):
        assert_calls_agree(torchcaffe.optimize(model), model)
    assert not tapes
