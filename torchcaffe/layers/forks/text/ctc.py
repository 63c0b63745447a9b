"""Connectionist temporal classification, on whole batches."""

import torch
import torch.nn.functional as F
from torch import Tensor

_NEVER = -1e30  # the log of no chance; -inf would make NaN of derivatives


def packed(labels: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's kept labels at its start, followed by -1; and how many they are."""
    width = labels.shape[1]
    places = torch.where(kept, kept.cumsum(1) - 1, width)
    rows = labels.new_full((labels.shape[0], width + 1), -1).scatter(1, places, labels)
    return rows[:, :width], kept.sum(1)


def costs_and_diffs(
    scores: Tensor, steps: Tensor, labels: Tensor, lengths: Tensor, blank: int, differentiate: bool
) -> tuple[Tensor, Tensor | None]:
    """Each item's -log p(labels) for raw scores (T, N, C), and its derivative.

    Item n has `steps[n]` steps and `lengths[n]` labels. As in warp-ctc, it costs 0 if they do not
    fit. torch's own operator wants those counts on the host.
    """
    logs = scores.log_softmax(2)
    # A path goes through these states: a blank, the first label, a blank, and so on.
    classes = labels.new_full((labels.shape[0], 2 * labels.shape[1] + 1), blank)
    classes = classes.slice_scatter(labels.clamp(min=0), 1, 1, None, 2)
    state = torch.arange(classes.shape[1], device=scores.device)
    last = 2 * lengths[:, None]
    indices = classes.expand(scores.shape[0], -1, -1)
    emitted = logs.gather(2, indices)
    zeros = torch.zeros_like(emitted[0])
    skip = zeros.masked_fill((classes == blank) | (classes == _moved(classes, 2, blank)), _NEVER)
    end = zeros.masked_fill((state > last) | (state < last - 1), _NEVER)
    is_live = (torch.arange(scores.shape[0], device=scores.device)[:, None] < steps)[..., None]

    before, befores = zeros.masked_fill(state > 0, _NEVER), []
    for t in range(scores.shape[0]):
        ways = torch.stack([before, _moved(before, 1), _moved(before, 2) + skip])
        before = torch.where(is_live[t], ways.logsumexp(0) + emitted[t], before)
        befores.append(before)
    likelihood = (before + end).logsumexp(1)
    is_impossible = likelihood < _NEVER / 2
    costs = -likelihood.masked_fill(is_impossible, 0)
    if not differentiate:
        return costs, None

    after, afters = end, []
    for t in reversed(range(scores.shape[0])):
        afters.append(after)
        onward = after + emitted[t]
        ways = torch.stack([onward, _moved(onward, -1), _moved(onward + skip, -2)])
        after = torch.where(is_live[t], ways.logsumexp(0), after)
    shares = (torch.stack(befores) + torch.stack(afters[::-1])).softmax(2)
    diffs = logs.exp().scatter_add(2, indices, -shares)
    return costs, torch.where(is_live & ~is_impossible[:, None], diffs, 0)


def _moved(states: Tensor, by: int, filling: float = _NEVER) -> Tensor:
    padded = F.pad(states, (2, 2), value=filling)
    return padded.narrow(1, 2 - by, states.shape[1])


def edit_distances(a: Tensor, a_lengths: Tensor, b: Tensor, b_lengths: Tensor) -> Tensor:
    """Levenshtein's, between the starts of each pair of rows."""
    ramp = torch.arange(a.shape[1] + 1, device=a.device)
    row = ramp.expand(a.shape[0], -1)
    for index in range(b.shape[1]):
        direct = torch.minimum(row[:, 1:] + 1, row[:, :-1] + (a != b[:, index, None]))
        with_insertions = (F.pad(direct, (1, 0), value=index + 1) - ramp).cummin(1).values + ramp
        row = torch.where(b_lengths[:, None] > index, with_insertions, row)
    return row.gather(1, a_lengths[:, None])[:, 0]
