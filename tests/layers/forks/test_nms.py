"""Non-maximum suppression against a plain loop."""

import numpy as np
import pytest
import torch

from torchcaffe.layers.forks.detection.nms import suppress

from ...support.ssd_loops import greedy


def grid_boxes(seed, count):
    """On a coarse grid, so that some are equal, empty, inverted or exactly at a threshold."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 12, (count, 2))
    return np.hstack([corners, corners + rng.integers(-1, 9, (count, 2))]).astype(np.float32)


@pytest.mark.parametrize(
    ("threshold", "options"),
    [
        (0.5, {}),
        (0.5, {"inclusive": True}),
        (0.25, {"offset": 1}),
        (0.5, {"offset": 1, "inclusive": True}),
        (0.9, {"eta": 0.99}),
        (0.7, {"eta": 0.5}),
        (0, {}),
        (0, {"inclusive": True}),
    ],
)
@pytest.mark.parametrize("count", [0, 1, 40, 530])
def test_matches_the_greedy_loop(count, threshold, options, device):
    boxes = grid_boxes(count, count)
    want, given = greedy(boxes, threshold, **options), torch.tensor(boxes, device=device)
    assert suppress(given, threshold, **options).tolist() == want
    for limit in (0, 7, 150):
        assert suppress(given, threshold, limit=limit, **options).tolist() == want[:limit]


@pytest.mark.parametrize("eta", [1, 0.97])
def test_groups_do_not_meet(eta, device):
    boxes, groups = grid_boxes(0, 400), np.random.default_rng(1).integers(0, 3, 400)
    members = [np.flatnonzero(groups == group) for group in range(3)]
    want = sorted(i for own in members for i in own[greedy(boxes[own], 0.7, eta=eta)])
    boxes, groups = torch.tensor(boxes, device=device), torch.tensor(groups, device=device)
    assert suppress(boxes, 0.7, eta=eta, groups=groups).tolist() == want


@pytest.mark.parametrize(("eta", "limit"), [(1, None), (0.97, None), (1, 1100)])
def test_many_groups_take_their_turns(eta, limit, device):
    boxes, groups = grid_boxes(0, 1500), np.random.default_rng(1).geometric(0.2, 1500)
    members = [np.flatnonzero(groups == group) for group in set(groups)]
    want = sorted(i for own in members for i in own[greedy(boxes[own], 0.9, eta=eta)])
    boxes, groups = torch.tensor(boxes, device=device), torch.tensor(groups, device=device)
    assert len(want) > 1100
    assert suppress(boxes, 0.9, eta=eta, limit=limit, groups=groups).tolist() == want[:limit]


def test_comparisons_grow_with_the_groups_and_not_with_their_square():
    def work(groups):
        left = torch.arange(200.0 * groups)
        boxes = torch.stack([left, left * 0, left + 1, left * 0 + 1], 1)
        with torch.profiler.profile(record_shapes=True) as profile:
            suppress(boxes, 0.5, groups=torch.arange(len(boxes)) % groups)
        products = [event for event in profile.events() if event.name == "aten::mv"]
        return sum(np.prod(event.input_shapes[0]) for event in products)

    assert 0 < work(40) < 5 * work(10)


def test_a_chain_of_overlaps_keeps_every_other_box(device):
    left = torch.arange(1500.0, device=device)
    boxes = torch.stack([left, left * 0, left + 2, left * 0 + 1], 1)
    assert suppress(boxes, 0.3).tolist() == list(range(0, 1500, 2))
