"""Segmentation and edges.

The loops of Unpooling, attention, the mean field, the losses and the accuracies gave the same
numbers as the forks' own CPU code, compiled against Caffe 1.0.
"""

import math
from collections import defaultdict

import numpy as np

from .. import fork_loops as loops
from ..fork_case import Case, normal, positive

f32 = np.float32
rng = np.random.default_rng(1)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def unpool(x, method, kernel, stride, size):
    y = np.zeros((*x.shape[:2], *size))
    for row, column in np.ndindex(x.shape[2:]):
        top, left, value = row * stride[0], column * stride[1], x[:, :, row, column]
        window = y[:, :, top : top + kernel[0], left : left + kernel[1]]
        if method == "MAX":
            y[:, :, min(top, size[0] - 1), min(left, size[1] - 1)] = value
        elif window.size:
            window += value[..., None, None] / (window[0, 0].size if method == "AVE" else 1)
    return y


def attend(x, masks, size, collect, is_softmax, divisor):
    height, width = x.shape[2:]
    weights = np.zeros((len(x), height, width, height, width))
    for row, column, i, j in np.ndindex(height, width, *size):
        other = (row + i - size[0] // 2, column + j - size[1] // 2)
        if 0 <= other[0] < height and 0 <= other[1] < width:
            at = (*other, row, column) if collect else (row, column, *other)
            weights[(slice(None), *at)] = masks[:, i * size[1] + j, row, column]
    weights = weights.reshape(len(x), height * width, -1)
    weights = softmax(weights, 1) if is_softmax else weights
    return (x.reshape(*x.shape[:2], -1) @ weights / divisor).reshape(x.shape)


def simplex(point):
    """A point's corners on the lattice, with its weight on each."""
    d, total = len(point), f32(0)
    place = np.zeros(d + 1, f32)
    for j in range(d, 0, -1):
        scaled = point[j - 1] * f32(float(f32(math.sqrt(2 / 3) * (d + 1))) / math.sqrt(j * j + j))
        place[j], total = total - f32(j) * scaled, total + scaled
    place[0] = total
    origin = np.rint(place * f32(1 / (d + 1))).astype(int) * (d + 1)
    left = place - f32(origin)
    rank = np.array([(left[:i] >= v).sum() + (left[i:] > v).sum() for i, v in enumerate(left)])
    rank += origin.sum() // (d + 1)
    origin, rank = origin + rank % (d + 1) - rank, rank % (d + 1)
    weights = np.zeros(d + 2)
    for i in range(d + 1):
        share = (float(place[i]) - origin[i]) / (d + 1)
        weights[d - rank[i]] += share
        weights[d - rank[i] + 1] -= share
    weights[0] += 1 + weights[d + 1]
    return {tuple(origin + r - (d + 1) * (rank > d - r)): weights[r] for r in range(d + 1)}


def lattice_filter(points):
    """As a matrix, whose rows add up to 1."""
    count, d = points.shape
    corners = [simplex(point) for point in (*points, *np.zeros((-count % 4, d), f32))]
    table = defaultdict(lambda: np.zeros(count))
    for i, weights in enumerate(corners):
        for corner, weight in weights.items():
            table[corner] += weight * (np.arange(count) == i)
    for step in np.eye(d + 1, dtype=int) * (d + 1) - 1:
        table = {
            at: own + (table.get(tuple(at + step), 0) + table.get(tuple(at - step), 0)) / 2
            for at, own in table.items()
        }
    rows = np.array([sum(w * table[at] for at, w in one.items()) for one in corners[:count]])
    return rows / rows.sum(1, keepdims=True)


def mean_field(unary, start, picture, spatial, bilateral, compatibility, thetas, steps):
    alpha, beta, gamma = map(f32, thetas)
    cells = f32([(column, row) for row, column in np.ndindex(unary.shape[2:])])
    tops = []
    for base, scores, colours in zip(unary, start, picture, strict=True):
        near = lattice_filter(cells / gamma)
        alike = lattice_filter(np.hstack([cells / alpha, f32(colours[:3]).reshape(3, -1).T / beta]))
        base, scores = (x.reshape(len(x), -1) for x in (base, scores))
        for _ in range(steps):
            p = softmax(scores, 0)
            message = spatial[0, 0] @ p @ near.T + bilateral[0, 0] @ p @ alike.T
            scores = base - compatibility[0, 0] @ message
        tops.append(scores)
    return np.reshape(tops, unary.shape)


def rcf_loss(x, labels):
    total = 0
    for at in np.ndindex(x.shape):
        ones, zeros = (labels[at[0]] == 1).sum(), (labels[at[0]] == 0).sum()
        p = 1 / (1 + np.exp(-x[at]))
        term = {1: zeros * np.log(p), 0: 1.1 * ones * np.log(1 - p)}.get(labels[at], 0)
        total -= term / (ones + zeros)
    return np.array(total / len(x))


def pixels(scores, labels, ignored):
    for n, row, column in np.ndindex(labels[:, 0].shape):
        if (label := int(labels[n, 0, row, column])) not in ignored:
            yield scores[n, :, row, column], label


def weighted_loss(scores, labels, weights, ignored, divisor=None):
    seen = list(pixels(scores, labels, ignored))
    total = -sum(weights[label] * np.log(softmax(x, 0)[label]) for x, label in seen)
    return np.array(total / (divisor or sum(weights[label] for _, label in seen)))


def ranking(x):
    return sorted(range(len(x)), key=lambda c: (x[c], c), reverse=True)


def seg_accuracy(scores, labels, ignored):
    matrix = np.zeros((scores.shape[1],) * 2)
    for x, label in pixels(scores, labels, ignored):
        matrix[label, ranking(x)[0]] += 1
    right, true = matrix.diagonal(), matrix.sum(1)
    unions = true + matrix.sum(0) - right
    recall = np.mean([a / b for a, b in zip(right, true, strict=True) if b])
    overlap = np.mean([a / b if b else 1 for a, b in zip(right, unions, strict=True)])
    return np.reshape([right.sum() / true.sum(), recall, overlap], (1, 1, 1, 3))


def top_k_accuracy(scores, labels, k, ignored):
    hits = [label in ranking(x)[:k] for x, label in pixels(scores, labels, ignored)]
    return np.full((1, 1, 1, 1), np.mean(hits))


def by_batch(x, scale, shift, eps, axes=(0, 2, 3)):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + eps) * scale + shift


def _unpooling(method, size, true_gradient=True):
    block = f"unpool: {method} kernel_h: 3 kernel_w: 2 stride: 2"
    block = f"unpooling_param {{ {block} unpool_h: {size[0]} unpool_w: {size[1]} }}"
    loop = lambda x: unpool(x, method, (3, 2), (2, 2), size)  # noqa: E731
    return Case("Unpooling", block, [normal(2, 2, 3, 3)], loop, true_gradient=true_gradient)


def _attention(settings, size, *rules):
    block = f"pointwise_spatial_attention_param {{ {settings} }}"
    bottoms = [normal(2, 2, 3, 4), normal(2, math.prod(size), 3, 4)]
    return Case("PointwiseSpatialAttention", block, bottoms, lambda *b: attend(*b, size, *rules))


def crf(shape, thetas=(4, 30, 2), steps=2):
    fields = "theta_alpha: {} theta_beta: {} theta_gamma: {}".format(*thetas)
    picture = rng.integers(-40, 40, (shape[0], 3, *shape[2:])).astype(float)
    return Case(
        "MultiStageMeanfield",
        f"multi_stage_meanfield_param {{ num_iterations: {steps} {fields} }}",
        [normal(*shape), normal(*shape), picture],
        lambda *values: mean_field(*values, thetas, steps),
        [normal(1, 1, shape[1], shape[1]) for _ in range(3)],
        discrete=(2,),
    )


def _loss(kind, settings, labels, loop, **options):
    return Case(kind, settings, [X, labels], loop, discrete=(1,), **options)


def _metric(kind, settings, loop):
    return Case(kind, settings, [TIED, LABELS], loop, discrete=(0, 1), true_gradient=False)


X = normal(2, 3, 3, 4)
LABELS = rng.choice([0.0, 1, 2, 7, 255], (2, 1, 3, 4))
ONE_IGNORED = np.where(LABELS == 7, 255, LABELS)
EDGES = rng.choice([0, 0, 1, 0.25], X.shape)
TIED = np.concatenate([X.round(), np.full((2, 1, 3, 4), -9.0)], 1)  # the last class never occurs
MASK = np.array([rng.permutation(30)[:12] for _ in range(6)], float).reshape(X.shape)
NORM = [normal(1, 3, 1, 1), normal(1, 3, 1, 1), normal(1, 3, 1, 1), positive(1, 3, 1, 1)]

CASES = {
    "unpooling_mask": Case(
        "Unpooling",
        "unpooling_param { kernel_size: 2 stride: 2 unpool_h: 5 unpool_w: 6 }",
        [X, MASK],
        lambda x, mask: loops.unpool(x, mask, (5, 6)),
        discrete=(1,),
    ),
    "unpooling_max": _unpooling("MAX", (6, 4), true_gradient=False),  # two values share a cell
    "unpooling_mean": _unpooling("AVE", (6, 7)),
    "unpooling_tile": _unpooling("TILE", (8, 3)),
    "attention_collect": _attention(
        "is_softmax: true normalization_factor: 2", (5, 7), True, True, 2
    ),
    "attention_distribute": _attention(
        "psa_type: DISTRIBUTE attention_mask_height: 7 attention_mask_width: 3",
        (7, 3),
        False,
        False,
        21,
    ),
    "mean_field": crf((2, 2, 3, 3)),
    "rcf_loss": _loss("SigmoidCrossEntropyLoss", "", EDGES, rcf_loss, fork_options=("rcf_loss",)),
    "osvos_loss": _loss(
        "SigmoidCrossEntropyBalanceLoss",
        "",
        EDGES,
        lambda *b: loops.balanced_loss(*b)[0],
        true_gradient=False,
    ),
    "segnet_loss": _loss(
        "SoftmaxWithLoss",
        "loss_param { weight_by_label_freqs: true class_weighting: [0.5, 2, 3] ignore_label: 255 }",
        ONE_IGNORED,
        lambda *b: weighted_loss(*b, (0.5, 2, 3), [255], (ONE_IGNORED != 255).sum()),
    ),
    "deeplab_loss": _loss(
        "SoftmaxWithLoss",
        "softmaxloss_param { ignore_label: [255, 7] }",
        LABELS,
        lambda *b: weighted_loss(*b, (1, 1, 1), [255, 7]),
    ),
    "seg_accuracy": _metric(
        "SegAccuracy",
        "seg_accuracy_param { ignore_label: [255, 7] }",
        lambda *b: seg_accuracy(*b, [255, 7]),
    ),
    "eltwise_accuracy": Case(
        "EltwiseAccuracy",
        "eltwise_accuracy_param { top_k: 2 ignore_label: 255 }",
        [TIED, ONE_IGNORED],
        lambda *b: top_k_accuracy(*b, 2, [255]),
        discrete=(0, 1),
        true_gradient=False,
    ),
    "hole": Case(
        "Convolution",
        "convolution_param { num_output: 2 kernel_size: 2 pad: 1 hole: 3 }",
        [X],
        lambda *v: loops.convolve(*v, stride=1, pad=1, dilation=3),
        [normal(2, 3, 2, 2), normal(2)],
    ),
    "hole_deconvolution": Case(
        "Deconvolution",
        "convolution_param { num_output: 1 kernel_h: 1 kernel_w: 2 hole: 2 bias_term: false }",
        [normal(2, 1, 1, 1)],
        lambda x, w: x * np.insert(w, 1, 0, 3),
        [normal(1, 1, 1, 2)],
    ),
    "hole_im2col": Case(
        "Im2col",
        "convolution_param { kernel_size: 2 hole_h: 2 hole_w: 3 }",
        [X],
        lambda x: x[:, :, ::2, ::3].reshape(2, 12, 1, 1),
    ),
    "padding": Case(
        "Padding",
        "padding_param { pad_beg: 1 pad_end: 2 }",
        [X],
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2), (1, 2)]),
    ),
    "padding_cuts": Case(
        "Padding", "padding_param { pad_beg: -2 }", [X], lambda x: x[:, :, 2:, 2:]
    ),
    "interp_like": Case(
        "Interp",
        "interp_param { pad_end: -1 }",
        [X, normal(1, 1, 5, 2)],
        lambda x, _: loops.interp(x, (5, 2), 0, 1),
        discrete=(1,),
    ),
    "auto_crop_by_hand": Case(
        "AutoCrop",
        "crop_param { offset: 1 }",
        [X, normal(1, 1, 2, 2)],
        lambda x, _: x[:, :, 1:3, 1:3],
        discrete=(1,),
    ),
    "deepercut_crop": Case(
        "Crop",
        "crop_param { offset_width: 1 }",
        [X, normal(1, 1, 2, 2)],
        lambda x, _: x[:, :, :2, 1:3],
        discrete=(1,),
    ),
    "parsenet_bn": Case(
        "BN", "bn_param { var_eps: 0.25 }", [X], lambda *v: by_batch(*v, 0.25), NORM[:2]
    ),
    "parsenet_bn_by_cell": Case(
        "BN",
        "bn_param { var_eps: 0.25 across_spatial: false }",
        [X],
        lambda *v: by_batch(*v, 0.25, 0),
        [normal(1, 3, 3, 4), normal(1, 3, 3, 4)],
    ),
    "moving_bn": Case(
        "BN",
        "bn_param { var_eps: 0.25 moving_average: true }",
        [X],
        lambda x, scale, shift, mean, var: loops.normalise(x, mean, var, 0.25, scale, shift),
        NORM,
    ),
    "moving_bn_unread": Case(
        "BN",
        "bn_param { var_eps: 0.25 moving_average: false }",
        [X],
        lambda x, scale, shift, *_: by_batch(x, scale, shift, 0.25),
        NORM,
    ),
}
