"""Update rules and rate policies, against real Caffe."""

import copy
import itertools
import re
import runpy

import numpy as np
import pytest
import torch

import torchcaffe
from tests.support.reference import ROOT, needs_caffe
from tests.support.replaying import Tape
from tests.support.training import (
    POLICIES,
    SOLVERS,
    ask_caffe,
    assert_follows,
    parameters,
    samples,
    write_net,
    write_solver,
)
from torchcaffe import Solver, solvers

COMMON = "weight_decay: 0.01 iter_size: 2 clip_gradients: 2"
RUNS = {f"{k}-{p}": (k, p, COMMON) for k, p in itertools.product(SOLVERS, POLICIES)}
RUNS |= {f"{k}-L1": (k, "step", 'weight_decay: 0.003 regularization_type: "L1"') for k in SOLVERS}
SHAPES = {"data": (4, 2, 5, 5), "label": (4,), "target": (4, 2)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each run its solver file, the first weights, and Caffe's weights after each step."""
    folder = tmp_path_factory.mktemp("updates")
    torch.manual_seed(0)
    weights = folder / "first.caffemodel"
    torchcaffe.Net(write_net(folder), phase="train").save(weights)
    files = [write_solver(folder, rest, k, p, name=name) for name, (k, p, rest) in RUNS.items()]
    recordings = ask_caffe(folder, *({"solver": f, "weights": weights, "steps": 20} for f in files))
    return {name: (f, weights, r) for name, f, r in zip(RUNS, files, recordings, strict=True)}


@needs_caffe
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_the_solver_follows_caffe(name, runs, record_property):
    file, weights, recording = runs[name]
    solver, clipped = Solver(file, weights), []
    for _ in range(20):
        solver.step(1)
        assert_follows(parameters(solver.net), recording, f"{solver.iter}/")
        clipped.append(solver.optimizer.gradient_norm)
    assert_follows(parameters(solver.net, "diff"), recording, "update/")
    assert name.endswith("L1") or max(clipped) > 2
    gaps = [np.abs(v - recording[f"20/{key}"]).max() for key, v in parameters(solver.net).items()]
    record_property("error", float(max(gaps)))


def plain_loop(model, optimizer, scheduler, iterations, iter_size, start=0):
    data = {name: torch.from_numpy(values) for name, values in samples().items()}
    for iteration in range(start, start + iterations):
        optimizer.zero_grad()
        for number in range(iteration * iter_size, (iteration + 1) * iter_size):
            rows = torch.arange(4 * number, 4 * number + 4) % 37
            outputs = model(**{name: values[rows] for name, values in data.items()})
            sum(weight * outputs[name] for name, weight in model.loss_weights.items()).backward()
        optimizer.step()
        scheduler.step()


@needs_caffe
@pytest.mark.parametrize(
    "name", [f"{k}-{p}" for k, p in zip([*SOLVERS, "SGD"], POLICIES, strict=True)]
)
@pytest.mark.slow
def test_a_plain_loop_follows_caffe_through_a_checkpoint(name, runs, tmp_path):
    file, weights, recording = runs[name]
    model = torchcaffe.load(
        file.with_name("net.prototxt"), weights, phase="train", input_shapes=SHAPES
    )
    optimizer, scheduler = solvers.from_solver(file, model)
    assert isinstance(optimizer, torch.optim.Optimizer)
    plain_loop(model, optimizer, scheduler, 5, iter_size=2)
    torch.save([optimizer.state_dict(), scheduler.state_dict()], tmp_path / "checkpoint.pt")

    model = copy.deepcopy(model)
    parts = solvers.from_solver(file, model)
    for part, state in zip(parts, torch.load(tmp_path / "checkpoint.pt"), strict=True):
        part.load_state_dict(state)
    plain_loop(model, *parts, 15, iter_size=2, start=5)
    ours = {
        f"{layer}/{index}": tensor.numpy()
        for layer, module in model.named_children()
        for index, tensor in enumerate(module.state_dict().values())
    }
    assert len(ours) == 18
    assert_follows(ours, recording, "20/")


def test_groups_carry_the_multipliers_and_take_in_a_new_head(tmp_path):
    backbone = torchcaffe.load(write_net(tmp_path), input_shapes=SHAPES, outputs="scores")
    model = torch.nn.Sequential(backbone, torch.nn.Linear(3, 2))
    groups = torch.optim.SGD(solvers.param_groups(model, 0.5, 0.25)).param_groups
    found = {
        id(p): (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]
    }
    assert len(found) == len(list(model.parameters()))
    assert found[id(backbone.second.weight)] == (0.75, 0.25)
    assert found[id(backbone.first.bias)] == (1, 0)
    assert found[id(backbone.frozen.weight)] == (0, 0.25)
    assert found[id(backbone.scores.weight)] == (0.5, 0.75)
    assert found[id(model[1].weight)] == (0.5, 0.25)


def by_the_rule(kind, w, g, h, h2, t, rate):
    """One update with momentum 0.5, the other decays 0.75 and delta 0.01."""
    if kind in ("SGD", "Nesterov"):
        new = 0.5 * h + rate * g
        return w - (new if kind == "SGD" else 1.5 * new - 0.5 * h), new, h2
    if kind in ("AdaGrad", "RMSProp"):
        h = h + g * g if kind == "AdaGrad" else 0.75 * h + 0.25 * g * g
        return w - rate * g / (np.sqrt(h) + 0.01), h, h2
    if kind == "AdaDelta":
        h = 0.5 * h + 0.5 * g * g
        v = g * np.sqrt((h2 + 0.01) / (h + 0.01))
        return w - rate * v, h, 0.5 * h2 + 0.5 * v * v
    h, h2 = 0.5 * h + 0.5 * g, 0.75 * h2 + 0.25 * g * g
    return w - rate * np.sqrt(1 - 0.75**t) / (1 - 0.5**t) * h / (np.sqrt(h2) + 0.01), h, h2


@pytest.mark.parametrize("kind", SOLVERS)
def test_each_rule_against_a_plain_loop(kind, device):
    rng = np.random.default_rng(0)
    w, h, h2 = rng.normal(size=7), 0, 0
    param = torch.tensor(w, dtype=torch.float32, device=device, requires_grad=True)
    values = {"momentum": 0.5, "momentum2": 0.75, "rms_decay": 0.75, "delta": 0.01}
    rule = {name: values[name] for name in solvers.optimizers.OPTIMIZERS[kind][1]}
    common = {"weight_decay": 0.1, "clip_gradients": 2.5, "iter_size": 2}
    optimizer = getattr(solvers, kind)([param], 0.3, **rule, **common)
    scheduler = solvers.LRPolicy(optimizer, "step", gamma=0.5, stepsize=3)
    for t in range(1, 9):
        g = rng.normal(size=7) * (t != 4)
        param.grad = None if t == 4 else torch.tensor(g, dtype=torch.float32, device=device)
        optimizer.step()
        scheduler.step()
        g = g * 2.5 / max(2.5, np.linalg.norm(g)) / 2 + 0.1 * w
        w, h, h2 = by_the_rule(kind, w, g, h, h2, t, 0.3 * 0.5 ** ((t - 1) // 3))
        np.testing.assert_allclose(param.detach().cpu(), w, atol=1e-5)


@pytest.mark.parametrize("kind", SOLVERS)
def test_an_update_launches_no_more_kernels_for_more_layers_or_rates(kind):
    def kernels(count):
        params = [torch.ones(3, device="meta", requires_grad=True) for _ in range(count)]
        groups = [{"params": [param], "lr": 1 + rate} for rate, param in enumerate(params)]
        optimizer = getattr(solvers, kind)(groups, 1, weight_decay=0.1, clip_gradients=1)
        optimizer.step()
        with Tape() as tape:
            optimizer.step()
        return [call[0] for call in tape.calls]

    assert kernels(9) == kernels(1)


def test_sgd_is_one_native_kernel_that_keeps_a_small_rate(device):
    param = torch.zeros(40, device=device, requires_grad=True)
    optimizer = solvers.SGD([param], 1e-10, momentum=0.5)
    for _ in range(2):
        param.grad, version = torch.ones_like(param), param._version
        with Tape() as tape:
            optimizer.step()
    names = [call[0].__name__ for call in tape.calls if "record_function" not in call[0].__name__]
    assert names == ["_fused_sgd_.default", "_foreach_copy_.default"]
    assert param._version > version
    torch.testing.assert_close(param, torch.full_like(param, -2.5e-10), rtol=1e-6, atol=0)


def test_sgd_heeds_the_layouts_of_a_weight_and_its_history(device):
    param = torch.zeros(2, 3, 4, 5, device=device, requires_grad=True)
    optimizer, grad = solvers.SGD([param], 1, momentum=0.5), torch.rand_like(param)
    for _ in range(2):
        param.grad = grad.clone()
        optimizer.step()
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(param, -2.5 * grad)


def test_a_solver_that_only_scores_gives_an_optimizer_that_cannot_step(tmp_path):
    file = write_solver(tmp_path, "max_iter: 0", policy="poly")
    optimizer, _ = solvers.from_solver(file, torch.nn.Linear(1, 1))
    with pytest.raises(torchcaffe.UsageError, match="ends at max_iter"):
        optimizer.step()


def test_poly_refuses_to_go_past_its_end(tmp_path):
    write_net(tmp_path)
    solver = Solver(write_solver(tmp_path, "max_iter: 2", policy="poly"))
    solver.step(3)
    with pytest.raises(torchcaffe.UsageError, match="ends at max_iter"):
        solver.step(1)
    assert all(np.isfinite(values).all() for values in parameters(solver.net).values())


@pytest.mark.slow
def test_the_fine_tuning_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["finetune.py", "--output", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    assert re.search(r"iteration 60: .* accuracy 1.00", capsys.readouterr().out)
    assert torchcaffe.load(tmp_path / "tuned.prototxt", tmp_path / "tuned.caffemodel")(
        torch.rand(1, 1, 28, 28)
    ).shape == (1, 10)
