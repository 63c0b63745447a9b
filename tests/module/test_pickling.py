"""Modules, layers and optimized copies pickle whole, and name only public constructors."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torchcaffe
from torchcaffe import formats
from torchcaffe.layers import registry

from ..stored.checks import CHECKS, PUBLIC, our_names, ramp, residual, scenes  # noqa: F401
from ..support.fork_cases import CASES as FORK_CASES
from ..support.nets import define, inputs, layer
from ..support.recording import CASE_NAMES, IGNORE_FALSE_GRADIENTS, Recording, as_dict, assert_close
from ..test_cases import NEED_BACKWARD_CASES

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings(IGNORE_FALSE_GRADIENTS)


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=False, **options)


def again(value):
    """A CaffeWarning would fail the test, so those of loading are not given twice."""
    data = pickle.dumps(value)
    assert our_names(data) <= PUBLIC
    return pickle.loads(data)


class Unpickled(Recording):
    def module(self, **options):
        return again(super().module(**options))


@pytest.mark.parametrize("name", CASE_NAMES)
def test_recorded_cases(name):
    case = Unpickled.of_case(name)
    if name in NEED_BACKWARD_CASES:
        case.replay_module_blobs()
    else:
        case.replay_module()


@pytest.mark.filterwarnings("ignore::torchcaffe.CaffeWarning")
@pytest.mark.parametrize("name", FORK_CASES)
def test_fork_cases(name):
    case = FORK_CASES[name]
    model = again(case.build(torchcaffe.load))
    tops = as_dict(model, model(**case.inputs))
    for top, want in case.expected().items():
        assert_close(tops[top], want, top)


@pytest.fixture(scope="module")
def everything(scenes):
    data = saved(scenes.everything())
    assert our_names(data) == PUBLIC
    return loaded(data)


@pytest.mark.parametrize("name", CHECKS)
def test_every_state_is_kept(everything, name):
    CHECKS[name](everything[name])


def test_state_holds_none_of_our_private_attributes(scenes):
    public = {"input_names", "input_shapes", "output_names", "loss_weights"}
    for model in (scenes.recurrent(), scenes.chosen()):
        for module in model.modules():
            state = module.__reduce__()[2]
            assert state.keys() <= vars(nn.Module()).keys() | public
            assert not state.get("_buffers")


def test_map_location_moves_every_tensor(scenes):
    models = scenes.recurrent(), scenes.chosen(), torchcaffe.optimize(scenes.residual())
    for model in loaded(saved(models), map_location="meta"):
        for twin in (model, again(model)):
            dtype = torch.float64 if twin.training else torch.float32
            given = [torch.empty(s, dtype=dtype, device="meta") for s in twin.input_shapes.values()]
            assert all(y.is_meta for y in as_dict(twin, twin(*given)).values())


def test_a_shallow_copy_shares_layers_and_tensors(scenes):
    model = scenes.residual()
    twin, head = copy.copy(model), copy.copy(model.fc)
    assert twin.fc is model.fc
    assert head.weight is model.fc.weight
    torch.testing.assert_close(
        twin(ramp(1, 2, 6, 6)), residual(ramp(1, 2, 6, 6)), rtol=0, atol=1e-4
    )


def test_a_shallow_copy_leaves_the_original_its_mode(scenes):
    norm = layer("BatchNorm", name="norm", settings="batch_norm_param { use_global_stats: false }")
    model = scenes.load({"x": (2, 2)}, norm)
    copy.copy(model)
    model.train().norm.eval()
    before = copy.deepcopy(model.state_dict())
    model(ramp(2, 2))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_optimized_copy_opens_from_torchs_format_before_zip(scenes):
    """That format fills its tensors only after everything is unpickled."""
    fast = torchcaffe.optimize(scenes.residual())
    CHECKS["optimized"](loaded(saved(fast, _use_new_zipfile_serialization=False)))


def test_namesakes_keep_their_own_values(tmp_path):
    for name, size in (("a", 2), ("b", 3)):
        formats.write_blob(tmp_path / name, np.eye(size, dtype=np.float32))
    losses = [
        layer(
            "InfogainLoss",
            f"{x} label",
            f"{x}_loss",
            f"infogain_loss_param {{ source: {str(tmp_path / x)!r} }}",
            "loss",
        )
        for x in "ab"
    ]
    model = torchcaffe.load(define(inputs(a=(1, 2), b=(1, 3), label=(1,)), *losses))
    for name in "ab":
        (tmp_path / name).unlink()
    results = again(model)(torch.zeros(1, 2), torch.zeros(1, 3), torch.zeros(1))
    assert_close(torch.stack(list(results.values())), np.log([2, 3]))


def test_an_unpickled_model_can_be_copied(scenes):
    with scenes.scratch_folder():
        data = pickle.dumps(scenes.infogain())
    CHECKS["infogain"](copy.deepcopy(pickle.loads(data)))


def test_a_type_that_was_replaced_since_is_refused(monkeypatch):
    data = pickle.dumps(torchcaffe.load(define(inputs(x=(1,)), layer("TanH"))))
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    torchcaffe.register_layer("TanH", replace=True)(type("Own", (torchcaffe.Layer,), {}))
    with pytest.raises(torchcaffe.FormatError, match="register_layer has replaced"):
        pickle.loads(data)


def test_a_block_that_is_not_registered_is_refused(scenes, monkeypatch):
    data = pickle.dumps(scenes.users())
    monkeypatch.setattr(formats.schema, "text", formats.schema.bvlc)
    with pytest.raises(torchcaffe.FormatError, match="import the code that registers"):
        pickle.loads(data)


def test_a_later_format_is_refused():
    with pytest.raises(torchcaffe.FormatError, match="a later torchcaffe"):
        torchcaffe.restore({"format": 1000})


def run_checks(contents):
    for name, value in contents.items():
        CHECKS[name](value)
    return len(contents)


@pytest.mark.slow
def test_spawned_processes(scenes):
    contents = scenes.everything()
    del contents["edited"]  # multiprocessing takes no pruned module of torch's either
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(run_checks, contents).result() == len(CHECKS) - 1
