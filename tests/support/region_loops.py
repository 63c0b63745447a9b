"""The layers that sample regions, and their neighbours, as plain loops.

Given `g`, the first top's diff, a loop returns the bottoms' diffs instead of the tops.
"""

import math
from itertools import product

import numpy as np

from .fork_loops import c_round, f32, overlap


def neighbours(position, length, margin=0.5):
    """The cells that bilinear sampling reads, with their weights."""
    if not -margin <= position <= length - 1 + margin:
        return []
    position = min(max(float(position), 0), length - 1)
    low = int(position)
    return [(low, 1 - (position - low)), (min(low + 1, length - 1), position - low)]


def resample(x, images, rows, columns, g=None):
    """`rows` and `columns` list, for each region and output, the cells and their weights."""
    y, diff = np.zeros((len(images), x.shape[1], len(rows[0]), len(columns[0]))), np.zeros_like(x)
    for r, i, j in np.ndindex(len(images), *y.shape[2:]):
        for (row, a), (column, b) in product(rows[r][i], columns[r][j]):
            y[r, :, i, j] += x[int(images[r]), :, row, column] * a * b
            if g is not None:
                diff[int(images[r]), :, row, column] += g[r, :, i, j] * a * b
    return y if g is None else [diff]


def spans(roi, scale, pad=0):
    """The first and the last row, then column."""
    ends = [(f32(roi[i]), f32(roi[i + 2])) for i in (2, 1)]
    margins = [(high - low + 1) * f32(pad) for low, high in ends]
    return [
        ((low - margin) * f32(scale), (high + margin) * f32(scale))
        for (low, high), margin in zip(ends, margins, strict=True)
    ]


def corner_align(x, rois, bins, scale, pad, g=None):
    axes = [], []
    for roi in rois:
        ends = [(low - f32(0.5), high - f32(0.5)) for low, high in spans(roi, scale, pad)]
        is_empty = any(high <= low for low, high in ends)
        for axis, (low, high), k, n in zip(axes, ends, bins, x.shape[2:], strict=True):
            at = [low + f32(i) * ((high - low) / f32(k)) for i in range(k + 1)]
            axis.append([[] if is_empty else neighbours(position, n) for position in at])
    return resample(x, rois[:, 0], *axes, g)


def mean_align(x, rois, bins, scale, ratio, g=None):
    axes = [], []
    for roi in rois:
        for axis, (low, high), k, n in zip(axes, spans(roi, scale), bins, x.shape[2:], strict=True):
            size = max(high - low, f32(1)) / f32(k)
            samples = ratio if ratio > 0 else math.ceil(size)
            axis.append([[] for _ in range(k)])
            for i, step in product(range(k), range(samples)):
                position = low + f32(i) * size + f32(step + 0.5) * size / f32(samples)
                axis[-1][i] += [(cell, w / samples) for cell, w in neighbours(position, n, 1)]
    return resample(x, rois[:, 0], *axes, g)


def warp(x, rois, bins, scale, g=None):
    taps, searched, shares = ([], []), ([], []), ([], [])
    for roi, axis in product(rois, (0, 1)):
        (low, high), k, n = map(c_round, spans(roi, scale)[axis]), bins[axis], x.shape[2 + axis]
        at = [f32(low) + f32(i) * (f32(max(high - low, 0)) / f32(k)) for i in range(k)]
        size = f32(max(high - low + 1, 1)) / f32(k)
        taps[axis].append([neighbours(position, n) for position in at])
        shares[axis].append([(max(position, 0) - low) / size / k for position in at])
        searched[axis].append([[] for _ in range(k)])
        for i, pairs in enumerate(taps[axis][-1]):
            for cell, weight in pairs:
                first, stop = f32(cell - low - 1) / size - 1, f32(cell - low + 1) / size
                if low <= cell <= high and math.floor(first) <= i < math.ceil(stop):
                    searched[axis][-1][i].append((cell, weight))
    if g is None:
        return resample(x, rois[:, 0], *taps)
    diff = np.zeros_like(rois)
    for r, c, i, j in np.ndindex(g.shape):
        if len({cell for cell, _ in taps[0][r][i]}) == len({c for c, _ in taps[1][r][j]}) == 2:
            (rows, a), (columns, b) = (zip(*t, strict=True) for t in (taps[0][r][i], taps[1][r][j]))
            block = x[int(rois[r, 0]), c][np.ix_(rows, columns)] * g[r, c, i, j] * scale
            diff[r, 1::2] += (a @ block @ [-1, 1]) * np.array(
                [1 - shares[1][r][j], shares[1][r][j]]
            )
            diff[r, 2::2] += ([-1, 1] @ block @ b) * np.array(
                [1 - shares[0][r][i], shares[0][r][i]]
            )
    return [*resample(x, rois[:, 0], *searched, g), diff]


def resize_mask(x, size, g=None):
    axes = []
    for n, k in zip(x.shape[2:], size, strict=True):
        step = f32(n) / f32(k)
        taps = [neighbours(f32(i) * step, n) for i in range(k)]
        if g is not None:
            taps = [
                [(cell, w) for cell, w in pairs if i - math.floor(f32(cell) / step) in (0, 1)]
                for i, pairs in enumerate(taps)
            ]
        axes.append([taps] * len(x))
    return resample(x, range(len(x)), *axes, g)


def padded_pool(x, rois, bins, scale, pad, ms_cnn, g=None):
    y, diff = np.zeros((len(rois), x.shape[1], *bins)), np.zeros_like(x)
    for r, c, *cell in np.ndindex(y.shape):
        n, ends = int(rois[r, 0]), [[*map(c_round, pair)] for pair in spans(rois[r], scale, pad)]
        axes, ranges = list(zip(cell, bins, ends, x.shape[2:], strict=True)), []
        for i, k, (low, high), length in axes:
            size = f32(max(high - low + 1, 1)) / f32(k)
            first, stop = math.floor(f32(i) * size) + low, math.ceil(f32(i + 1) * size) + low
            ranges.append(range(max(first, 0), min(stop, length)))
        if not (cells := list(product(*ranges))):
            continue
        best, found = max(cells, key=x[n, c].__getitem__), g is not None
        y[(r, c, *cell)] = x[n, c][best]
        for at, (i, k, (low, high), length) in zip(best, axes, strict=True) if ms_cnn else ():
            low, high = max(low, 0), min(high, c_round(length / scale) - 1)
            size = f32(max(high - low + 1, 1)) / f32(k)
            first, stop = math.floor(f32(at - low) / size), math.ceil(f32(at - low + 1) / size)
            found = found and low <= at <= high and first <= i < stop
        if found:
            diff[n, c][best] += g[(r, c, *cell)]
    return y if g is None else [diff]


def rotated_pool(x, rois, info, bins, scale, g=None):
    y, diff = np.zeros((len(rois), x.shape[1], *bins)), np.zeros_like(x)
    last = [int(f32(side) * f32(scale)) - 1 for side in info[0, :2]]
    for r, i, j in np.ndindex(len(rois), *bins):
        n, (cx, cy, height, width), angle = int(rois[r, 0]), rois[r, 1:5] * scale, rois[r, 5]
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        down, across = np.array([cos, sin]) * height, np.array([-sin, cos]) * width
        down, across = down / bins[0], across / bins[1]
        start = np.array([cy, cx]) + down * (i - bins[0] / 2) + across * (j - bins[1] / 2)
        corners = np.array([start, start + down, start + across, start + down + across]).T
        ranges = [
            range(max(c_round(min(values)), 0), min(c_round(max(values)), end) + 1)
            for values, end in zip(corners, last, strict=True)
        ]
        cells = [
            cell
            for cell in product(*ranges)
            if all(0 <= (cell - start) @ edge < edge @ edge for edge in (down, across))
        ]
        for c in range(x.shape[1]) if cells else ():
            best = max(cells, key=x[n, c].__getitem__)
            y[r, c, i, j] = max(x[n, c][best], 0)
            if g is not None and x[n, c][best] > 0:
                diff[n, c][best] += g[r, c, i, j]
    return y if g is None else [diff]


def upsample(x, size, is_bilinear):
    axes = [
        [
            neighbours(i * (n - 1) / (k - 1), n) if is_bilinear else [(i * n // k, 1)]
            for i in range(k)
        ]
        for n, k in zip(x.shape[2:], size, strict=True)
    ]
    return resample(x, range(len(x)), *([axis] * len(x) for axis in axes))


def softmax_terms(scores, labels, ignore):
    """The loss, the probabilities, and each item's loss."""
    p = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    terms = np.zeros(labels.shape)
    for n, _, *cell in np.ndindex(labels.shape):
        if (label := int(labels[(n, 0, *cell)])) != ignore:
            terms[(n, 0, *cell)] = -math.log(p[(n, label, *cell)])
    return np.array(terms.sum() / max((labels != ignore).sum(), 1)), p, terms


def weighted_sigmoid_loss(x, targets, weights, g=None):
    total, diff = 0, np.zeros_like(x)
    for at in np.ndindex(x.shape):
        p, share = 1 / (1 + math.exp(-x[at])), weights[at] / weights.sum()
        total -= share * (targets[at] * math.log(p) + (1 - targets[at]) * math.log(1 - p))
        diff[at] = share * (p - targets[at])
    return np.array(total) if g is None else [diff * g]


def smooth_l1_terms(a, b, weights, divisor, g=None):
    """R-FCN's loss and each position's. Its gradient leaves the weights out."""
    terms, diff = np.zeros((len(a), 1, *a.shape[2:])), np.zeros_like(a)
    for n, c, *cell in np.ndindex(a.shape):
        v = ((a - b) * weights)[(n, c, *cell)]
        terms[(n, 0, *cell)] += v * v / 2 if abs(v) < 1 else abs(v) - 0.5
        diff[(n, c, *cell)] = (v if abs(v) < 1 else np.sign(v)) / divisor
    return (np.array(terms.sum() / divisor), terms) if g is None else [diff * g, -diff * g]


def annotate(rois, losses, labels, weights, number, ignore):
    kept, left = np.zeros(labels.shape, bool), {}
    for at in sorted(np.ndindex(labels.shape), key=losses.__getitem__, reverse=True):
        left[rois[at]] = left.get(rois[at], number) - 1
        kept[at] = left[rois[at]] >= 0
    return np.where(kept, labels, ignore), np.where(kept, weights, 0)


def yolov2(head, biases, classes, least, most_overlap):
    side, rows, boxes = head.shape[2], [], []
    for row, column, box in np.ndindex(side, side, len(biases)):
        v = head[0, :, row, column].reshape(len(biases), -1)[box]
        squashed, p = 1 / (1 + np.exp(-v)), np.exp(v[5 : 5 + classes])
        centre, size = (
            (np.add(squashed[:2], [column, row])) / side,
            np.exp(v[2:4]) * biases[box] / side,
        )
        corners = np.clip([*(centre - size / 2), *(centre + size / 2)], 0, 1)
        score = squashed[4] * p.max() / p.sum()
        if score >= least and all(overlap(other, corners, 0) < most_overlap for other in boxes):
            boxes.append(corners)
            rows.append([0, p.argmax(), score, *centre, *size])
    return np.array([[rows or [[0, *[-1] * 6]]]], float)
