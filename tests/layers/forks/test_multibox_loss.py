"""MultiBoxLoss against the fork's recordings, and against a plain loop."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchcaffe
from torchcaffe import DefinitionError, ShapeError, UsageError
from torchcaffe.layers.forks.detection.ssd import matching, multibox_loss

from ...support import ssd_training_loops as loops
from ...support.nets import FORCE, define, inputs, layer
from ...support.recording import Recording
from ...support.reference import FULL, full_only
from ...support.ssd_nets import fields, small_ssd, some_of
from .test_ssd_layers import assert_near

RECORDED = sorted((Path(__file__).parents[2] / "cases-ssd/multibox").glob("*.prototxt"))


@pytest.fixture
def without_reading(monkeypatch):
    """The CPU takes the path of a device, whose values cannot be read without a wait."""
    monkeypatch.setattr(multibox_loss, "can_read", lambda x: False)


def loss_net(given, settings, extra=""):
    block = fields({"multibox_loss_param": settings})
    text = inputs(**{name: values.shape for name, values in given.items()})
    return define(FORCE, text, layer("MultiBoxLoss", " ".join(given), "loss", f"{block} {extra}"))


def random_boxes(rng, count, on_grid):
    """On a grid, many overlaps are equal."""
    low = rng.uniform(-0.1, 0.7, (count, 2))
    boxes = np.hstack([low, low + rng.uniform(0.15, 0.5, (count, 2))])
    return np.round(boxes * 8) / 8 if on_grid else boxes


def random_loss(seed, count=24, truths=7):
    rng = np.random.default_rng(seed)
    settings = some_of(
        rng,
        loc_loss_type=["L2", "SMOOTH_L1"],
        conf_loss_type=["SOFTMAX", "LOGISTIC"],
        loc_weight=[0.5, 2],
        match_type=["BIPARTITE", "PER_PREDICTION"],
        overlap_threshold=[0, 0.25, 0.5],
        background_label_id=[0, 1],
        neg_pos_ratio=[0.75, 1.5, 100],
        neg_overlap=[0.125, 0.75],
        code_type=["CORNER", "CORNER_SIZE", "CENTER_SIZE"],
        mining_type=["NONE", "NONE", "MAX_NEGATIVE", "HARD_EXAMPLE"],
        sample_size=[1, 9],
        **dict.fromkeys(
            [
                *("use_prior_for_matching", "use_difficult_gt", "encode_variance_in_target"),
                *("ignore_cross_boundary_bbox", "bp_inside", "use_prior_for_nms"),
            ],
            (True, False),
        ),
    )
    batch, classes = rng.integers(1, 4), int(rng.integers(2, 5))
    if seed % 3 == 0:
        settings["nms_param"] = some_of(rng, nms_threshold=[0, 0.125, 0.5], top_k=[-1, -1, 5, 50])
    labels = [c for c in range(classes) if c != settings.get("background_label_id", 0)]
    if seed % 7 == 0:
        settings |= {"map_object_to_agnostic": True, "background_label_id": 0}
        classes, labels = 2, [1, 2, 5]
    elif seed % 4 == 1:
        settings["background_label_id"], labels = 0, range(1, max(classes, 4 * (classes == 2)))
    elif settings.get("mining_type") == "NONE":
        settings["share_location"] = bool(rng.random() < 0.3)
    per_prior, on_grid = 1 if settings.get("share_location", True) else classes, seed % 5 < 2
    rows = np.zeros((rng.integers(truths + 1), 8))
    rows[:, 0], rows[:, 1] = rng.integers(-1, batch, len(rows)), rng.choice(labels, len(rows))
    rows[:, 3:7], rows[:, 7] = random_boxes(rng, len(rows), on_grid), rng.random(len(rows)) < 0.3
    priors = [random_boxes(rng, count, on_grid), rng.uniform(0.1, 0.3, (count, 4))]
    given = {
        "loc": rng.normal(0, 0.2, (batch, count * per_prior * 4)),
        "conf": rng.normal(0, 2, (batch, count * classes)),
        "priors": np.reshape(priors, (1, 2, -1)),
        "truths": rows[None, None],
    }
    if seed % 4 == 1:  # RefineDet
        settings["objectness_score"] = 0.25
        coarse = {
            "coarse_conf": rng.integers(0, 4, (batch, count * 2)) / 4,
            "coarse_loc": rng.normal(0, 0.03, (batch, count * 4)),
        }
        given |= list(coarse.items())[: seed % 3]
    given = {name: values.astype("f").astype("d") for name, values in given.items()}
    return given, {**settings, "num_classes": classes}


def from_module(definition, given, device="cpu", wrap=lambda model: model):
    model = torchcaffe.load(definition, phase="train", dtype=torch.float64, device=device)
    bottoms = [torch.tensor(x, device=device, requires_grad=True) for x in given.values()]
    loss = wrap(model)(*bottoms)
    return loss, *torch.autograd.grad(loss, bottoms[:2])


def check(seed, device="cpu", **sizes):
    given, settings = random_loss(seed, **sizes)
    normalization = ["VALID", "VALID", "FULL", "BATCH_SIZE", "NONE"][seed // 2 % 5]
    definition = loss_net(given, settings, f"loss_param {{ normalization: {normalization} }}")
    net = torchcaffe.Net(definition, dtype=torch.float64, device=device)
    loss, diffs = net.forward(given)["loss"], net.backward()
    wanted = loops.multibox_loss(given, settings, normalization)
    for got in [(loss, diffs["loc"], diffs["conf"]), from_module(definition, given, device)]:
        for result, want in zip(got, wanted, strict=True):
            assert_near(result, np.asarray(want), 1e-9)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_the_forks_recordings(path, device):
    case = Recording(path, path.with_suffix(".npz"))
    case.replay_net(device)
    case.replay_module(device)


@pytest.mark.parametrize("seed", range(1500 if FULL else 60))
def test_random_settings(seed, device):
    check(seed, device)


@pytest.mark.parametrize("seed", range(300 if FULL else 10))
def test_random_settings_without_reading_any_value(seed, without_reading):
    check(seed, truths=30)


def pile(truths, batch=1):
    """Equal truths, each of which has to settle for the next of 300 ever larger priors."""
    sides = 0.5 + np.arange(300)[:, None] / 1000
    priors = np.stack([sides * [0, 0, 1, 1], np.full((300, 4), 0.1)]).reshape(1, 2, -1)
    rows = np.tile([0, 1, 0, 0, 0, 0.25, 0.25, 0], (1, 1, truths, 1))
    zeros = {"loc": np.zeros((batch, 1200)), "conf": np.zeros((batch, 600))}
    return zeros | {"priors": priors, "truths": rows}


def test_a_pile_of_truths_is_matched_exactly_or_not_at_all(without_reading):
    model = torchcaffe.load(loss_net(pile(1), {"num_classes": 2}), dtype=torch.float64)

    def matches(truths):
        loc, *others = (torch.tensor(x, requires_grad=True) for x in pile(truths).values())
        loss = model(loc, *others)
        loss.backward()
        return loss.isfinite().item(), loc.grad.view(-1, 4).any(1).nonzero().flatten().tolist()

    assert matches(matching.ROUNDS) == (True, list(range(matching.ROUNDS)))
    assert matches(matching.ROUNDS + 1) == (False, [])
    # So many show that the data has crowds, and from then on the layer waits for the answer.
    assert matches(257) == (True, list(range(257)))
    assert matches(matching.ROUNDS + 1) == (True, list(range(matching.ROUNDS + 1)))


def test_the_cpu_matches_any_pile():
    given = pile(40)
    _, loc_diff, _ = from_module(loss_net(given, {"num_classes": 2}), given)
    assert loc_diff.view(-1, 4).any(1).nonzero().flatten().tolist() == list(range(40))


class Work(TorchDispatchMode):
    """Counts the operators, and the values that they give."""

    calls = values = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls += 1
        self.values += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def work_on_meta(settings, batch=2, priors=50, truths=10, classes=3):
    """The meta device has no values, so whatever reads one back raises."""
    per_prior = 1 if settings.get("share_location", True) else classes
    shapes = [(batch, priors * 4 * per_prior), (batch, priors * classes), (1, 2, priors * 4)]
    given = [
        torch.empty(s, device="meta", requires_grad=True) for s in (*shapes, (1, 1, truths, 8))
    ]
    definition = loss_net(
        dict(zip("abcd", given, strict=True)), settings | {"num_classes": classes}
    )
    model = torchcaffe.load(definition, device="meta")
    with Work() as work:
        model(*given).backward()
    return work


@pytest.mark.parametrize(
    "settings",
    [
        {"mining_type": "HARD_EXAMPLE", "conf_loss_type": "LOGISTIC", "bp_inside": True},
        {"mining_type": "NONE", "share_location": False, "use_prior_for_matching": False},
        {"code_type": "CENTER_SIZE", "ignore_cross_boundary_bbox": True},
    ],
)
@pytest.mark.slow
def test_nothing_is_read_back_and_the_work_is_linear(settings):
    small = work_on_meta(settings)
    for name, size in [("batch", 200), ("priors", 5000), ("truths", 1000), ("classes", 300)]:
        if FULL or name == "truths":
            large = work_on_meta(settings, **{name: size})
            assert large.calls == small.calls
            assert large.values <= 100 * small.values


@pytest.mark.parametrize(("label", "words"), [(0, "is the background"), (2, "num_classes is 2")])
def test_a_wrong_class_is_an_error_or_on_a_device_nan(label, words, request):
    given = pile(1)
    given["truths"][..., 1] = label
    definition = loss_net(given, {"num_classes": 2})
    with pytest.raises(UsageError, match=f"layer 'loss'.*{words}"):
        from_module(definition, given)
    request.getfixturevalue("without_reading")
    loss, *diffs = from_module(definition, given)
    assert loss.isnan()
    assert not any(diff.any() for diff in diffs)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"num_classes": 0}, DefinitionError, "give num_classes"),
        ({"num_classes": 3}, ShapeError, "300 priors need .* 900 scores"),
        ({"background_label_id": 2}, DefinitionError, "background_label_id"),
        ({"do_neg_mining": False}, DefinitionError, "contradicts"),
        ({"do_neg_mining": True, "mining_type": "NONE"}, DefinitionError, "contradicts"),
        ({"share_location": False}, DefinitionError, "mining_type: NONE"),
        ({"mining_type": "HARD_EXAMPLE", "sample_size": 0}, DefinitionError, "sample_size"),
        ({"map_object_to_agnostic": True, "num_classes": 3}, DefinitionError, "num_classes: 2"),
    ],
)
def test_bad_settings(settings, error, words):
    with pytest.raises(error, match=words):
        torchcaffe.load(loss_net(pile(1), {"num_classes": 2} | settings))


def trainable_ssd():
    text = small_ssd(batch=2).partition('layer { name: "logits"')[0] + inputs(label=(1, 1, 1, 8))
    block = "multibox_loss_param { num_classes: 3 code_type: CENTER_SIZE }"
    return text + layer("MultiBoxLoss", "loc conf priors label", "loss", block)


def test_a_module_takes_images_and_any_number_of_boxes(device):
    torch.manual_seed(0)
    model = torchcaffe.load(define(trainable_ssd()), phase="train", device=device)
    model = pickle.loads(pickle.dumps(model))
    images = torch.randn(2, 3, 24, 32, device=device)
    rows = [[0, 1, 0, 0.1, 0.1, 0.4, 0.5, 0], [1, 2, 0, 0.5, 0.4, 0.9, 0.9, 0]]
    boxes = torch.tensor([[rows]], device=device)
    optimizer, first = torch.optim.Adam(model.parameters(), 0.03), model(images, boxes).item()
    for _ in range(10):
        optimizer.zero_grad()
        model(images, boxes).backward()
        optimizer.step()
    assert model(images, boxes) < first / 2
    assert model(images, boxes[:, :, :0]) == model(images, -torch.ones_like(boxes)) == 0
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        narrow = model(images, boxes)
    assert narrow.dtype == torch.float32
    assert narrow.item() == pytest.approx(model(images, boxes).item(), rel=0.1)


@pytest.mark.parametrize("seed", range(12))
@full_only
@pytest.mark.slow
def test_compiles(seed):
    torch.compiler.reset()
    given, settings = random_loss(seed)
    options = {"backend": "aot_eager", "fullgraph": "nms_param" not in settings}
    got = from_module(loss_net(given, settings), given, wrap=lambda m: torch.compile(m, **options))
    for result, want in zip(got, loops.multibox_loss(given, settings), strict=True):
        assert_near(result, np.asarray(want), 1e-9)


def test_torch_func_and_second_derivatives():
    given, _ = random_loss(2, count=6)
    given["truths"] = np.array([[[[0, 1, 0, 0.1, 0.1, 0.6, 0.7, 0]]]])
    definition = loss_net(
        given, {"num_classes": given["conf"].shape[1] // 6, "code_type": "CENTER_SIZE"}
    )
    model = torchcaffe.load(definition, dtype=torch.float64)
    loc, conf, *others = map(torch.tensor, given.values())
    both = torch.func.vmap(torch.func.grad(lambda conf: model(loc, conf, *others)))
    torch.testing.assert_close(
        both(torch.stack([conf, -conf]))[0], from_module(definition, given)[2]
    )
    wanted = loc.requires_grad_(), conf.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda *x: model(*x, *others), wanted, fast_mode=True)
