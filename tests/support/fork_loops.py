"""The forks' layers as plain loops over NumPy arrays, written from their rules."""

import math
from itertools import product

import numpy as np

f32 = np.float32


def each(function):
    return lambda x: np.array([function(v) for v in x.flat]).reshape(x.shape)


def c_round(value):
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def convolve(x, weight, bias, stride, pad, dilation=1, group=1):
    axes = x.ndim - 2
    stride, pad, dilation = (np.broadcast_to(v, axes) for v in (stride, pad, dilation))
    x = np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in pad]])
    extent = (np.array(weight.shape[2:]) - 1) * dilation + 1
    y = np.zeros((len(x), len(weight), *((x.shape[2:] - extent) // stride + 1)))
    for n, o, *cell in np.ndindex(y.shape):
        first = o // (len(weight) // group) * weight.shape[1]
        for c, *tap in np.ndindex(weight.shape[1:]):
            at = np.array(cell) * stride + np.array(tap) * dilation
            y[(n, o, *cell)] += x[(n, first + c, *at)] * weight[(o, c, *tap)]
        y[(n, o, *cell)] += 0 if bias is None else bias[o]
    return y


def pool(x, method, kernel, stride, pad, rounding=math.ceil):
    sizes = []
    for size, k, s, p in zip(x.shape[2:], kernel, stride, pad, strict=True):
        length = rounding((size + 2 * p - k) / s) + 1
        sizes.append(length - (p > 0 and (length - 1) * s >= size + p))
    y = np.zeros((*x.shape[:2], *sizes))
    for n, c, *cell in np.ndindex(y.shape):
        starts = np.array(cell) * stride - pad
        window = x[n, c][
            tuple(slice(max(a, 0), a + k) for a, k in zip(starts, kernel, strict=True))
        ]
        y[(n, c, *cell)] = window.max() if method == "MAX" else window.sum() / math.prod(kernel)
    return y


def shuffle(x, group):
    y, size = np.zeros_like(x), x.shape[1] // group
    for part, member in product(range(group), range(size)):
        y[:, member * group + part] = x[:, part * size + member]
    return y


def axpy(a, x, y):
    top = np.zeros_like(x)
    for n, c in np.ndindex(x.shape[:2]):
        top[n, c] = a[n, c].item() * x[n, c] + y[n, c]
    return top


def nearest(x, scale):
    y = np.zeros((*x.shape[:-2], x.shape[-2] * scale, x.shape[-1] * scale))
    for row, column in np.ndindex(y.shape[-2:]):
        y[..., row, column] = x[..., row // scale, column // scale]
    return y


def unpool(x, mask, size):
    y = np.zeros((*x.shape[:2], *size))
    for n, c, row, column in np.ndindex(x.shape):
        y[n, c].flat[int(mask[n, c, row, column])] = x[n, c, row, column]
    return y


def reorg(x, s, reverse):
    batch, channels, height, width = x.shape
    y, few = np.zeros((batch, x[0].size)), channels // s**2
    for n, c, row, column in np.ndindex(x.shape):
        dy, dx = divmod(c // few, s)
        packed = (c * height + row) * width + column
        spread = (c % few * height * s + row * s + dy) * width * s + column * s + dx
        source, target = (packed, spread) if reverse else (spread, packed)
        y[n, target] = x[n].flat[source]
    shape = (few, height * s, width * s) if reverse else (channels * s**2, height // s, width // s)
    return y.reshape(batch, *shape)


def interp(x, size, begin=0, end=0):
    x = x[:, :, begin : x.shape[2] - end, begin : x.shape[3] - end]
    y = np.zeros((*x.shape[:2], *size))
    for cell in np.ndindex(size):
        taps = []
        for i, m, n in zip(cell, size, x.shape[2:], strict=True):
            at = i * (n - 1) / (m - 1) if m > 1 else 0
            taps.append([(int(at), 1 - at % 1), (min(int(at) + 1, n - 1), at % 1)])
        for (row, a), (column, b) in product(*taps):
            y[(..., *cell)] += a * b * x[:, :, row, column]
    return y


def moments(x):
    channels = [x[:, c] for c in range(x.shape[1])]
    return np.array([v.mean() for v in channels]), np.array([v.var() for v in channels])


def normalise(x, mean, variance, eps, scale, shift=None):
    y = np.zeros_like(x)
    for c in range(x.shape[1]):
        y[:, c] = (x[:, c] - mean.flat[c]) / math.sqrt(variance.flat[c] + eps) * scale.flat[c]
        y[:, c] += 0 if shift is None else shift.flat[c]
    return y


def unit_norm(x, kind):
    x = x.reshape((*x.shape, 1, 1)[:4])
    norm = np.zeros((len(x), 1, *x.shape[2:]))
    for n, _, row, column in np.ndindex(norm.shape):
        v = x[n, :, row, column]
        total = sum(v * v if kind == "L2" else abs(v)) + 1e-6
        norm[n, 0, row, column] = math.sqrt(total) if kind == "L2" else total
    return x / norm, norm


def smooth_l1(a, b, inside=None, outside=None, sigma=1):
    total = 0
    for i in range(a.size):
        v = (a.flat[i] - b.flat[i]) * (1 if inside is None else inside.flat[i])
        term = (sigma * v) ** 2 / 2 if abs(v) < sigma**-2 else abs(v) - sigma**-2 / 2
        total += term * (1 if outside is None else outside.flat[i])
    return np.array(total / len(a))


def balanced_loss(x, labels):
    """The loss, and the bottom's diff."""
    total, diff = 0, np.zeros_like(x)
    for at in np.ndindex(x.shape):
        ones, zeros = (labels[at[0]] == 1).sum(), (labels[at[0]] == 0).sum()
        p, label = 1 / (1 + np.exp(-x[at])), labels[at]
        weight = {1: zeros / (ones + zeros), 0: ones / (ones + zeros)}.get(label)
        if weight is not None:
            total -= weight * np.log(p if label else 1 - p)
        diff[at] = (p - label) * (1 if weight is None else weight)
    return np.array(total / len(x)), diff / len(x)


def center_loss(x, labels, centers):
    terms = [((row.ravel() - centers[int(j)]) ** 2).sum() for row, j in zip(x, labels, strict=True)]
    return np.array(sum(terms) / (2 * len(x)))


def roi_pool(x, rois, bins, scale, top_diff=None):
    """The top, or with `top_diff` the bottom's diff."""
    y, diff = np.zeros((len(rois), x.shape[1], *bins)), np.zeros_like(x)
    for r, c, *cell in np.ndindex(y.shape):
        n, (x1, y1, x2, y2) = int(rois[r, 0]), [c_round(f32(v) * f32(scale)) for v in rois[r, 1:]]
        spans = []
        for i, k, low, high, size in zip(cell, bins, (y1, x1), (y2, x2), x.shape[2:], strict=True):
            b = f32(max(high - low + 1, 1)) / f32(k)
            first, stop = math.floor(f32(i) * b) + low, math.ceil(f32(i + 1) * b) + low
            spans.append(range(max(first, 0), min(stop, size)))
        if cells := list(product(*spans)):
            row, column = max(cells, key=x[n, c].__getitem__)  # the first of equals
            y[(r, c, *cell)] = x[n, c, row, column]
            if top_diff is not None and y1 <= row <= y2 and x1 <= column <= x2:
                diff[n, c, row, column] += top_diff[(r, c, *cell)]
    return y if top_diff is None else diff


def psroi_pool(x, rois, outputs, k, scale):
    y = np.zeros((len(rois), outputs, k, k))
    for r, c, i, j in np.ndindex(y.shape):
        x1, y1, x2, y2 = map(c_round, rois[r, 1:])
        spans = []
        for index, low, high in ((i, y1, y2), (j, x1, x2)):
            start, end = f32(low) * f32(scale), f32(high + 1) * f32(scale)
            b = max(end - start, f32(0.1)) / f32(k)
            first, stop = math.floor(f32(index) * b + start), math.ceil(f32(index + 1) * b + start)
            spans.append(slice(max(first, 0), max(stop, 0)))
        cells = x[int(rois[r, 0]), (c * k + i) * k + j][tuple(spans)]
        y[r, c, i, j] = cells.mean() if cells.size else 0
    return y


def overlap(a, b, plus):
    sides = [max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + plus, 0) for i in (0, 1)]
    areas = [(box[2] - box[0] + plus) * (box[3] - box[1] + plus) for box in (a, b)]
    return sides[0] * sides[1] / (sum(areas) - sides[0] * sides[1])


def anchors(base, ratios, scales, rounding):
    boxes = []
    for ratio, scale in product(ratios, scales):
        width = rounding(math.sqrt(base**2 / ratio))
        half = (np.array([width, rounding(width * ratio)]) * scale - 1) / 2
        boxes.append(np.concatenate([-half, half]) + (base - 1) / 2)
    return boxes


def proposals(scores, deltas, info, boxes, stride, least, counts, threshold, drop):
    """`least` is the smallest width and height. Small boxes are dropped, or else score 0."""
    found = []
    for row, column, a in np.ndindex((*scores.shape[2:], len(boxes))):
        corner = boxes[a][:2] + np.array([column, row]) * stride
        size, d = boxes[a][2:] - boxes[a][:2] + 1, deltas[0, 4 * a : 4 * a + 4, row, column]
        centre, half = corner + size / 2 + d[:2] * size, size * np.exp(d[2:]) / 2
        box = np.concatenate([centre - half, centre + half]).clip(0, info.flat[[1, 0, 1, 0]] - 1)
        large = (box[2:] - box[:2] + 1 >= least).all()
        if large or not drop:
            found.append((scores[0, len(boxes) + a, row, column] * large, box))
    kept = []
    for score, box in sorted(found, key=lambda item: -item[0])[: counts[0]]:
        if len(kept) < counts[1] and all(overlap(box, b, 1) <= threshold for _, b in kept):
            kept.append((score, box))
    rois = np.array([[0, *box] for _, box in kept]).reshape(-1, 5)
    return rois, np.array([score for score, _ in kept]).reshape(-1, 1)


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def yolo(heads, anchor_sets, strides, classes, confidence, threshold):
    found = []
    for head, sizes, stride in zip(heads, anchor_sets, strides, strict=True):
        cells = np.array(head.shape[:1:-1])
        for n, row, column, b in np.ndindex((len(head), *head.shape[2:], len(sizes))):
            v = head[n, b * (5 + classes) :, row, column]
            centre = np.array([column + sigmoid(v[0]), row + sigmoid(v[1])]) / cells
            half = np.exp(v[2:4]) * sizes[b] / (cells * stride) / 2
            for c in range(classes):
                if (score := sigmoid(v[4]) * sigmoid(v[5 + c])) > confidence:
                    found.append([0, c + 1, score, *(centre - half), *(centre + half)])
    kept = []
    for row in sorted(found, key=lambda row: -row[2]):
        if all(overlap(row[3:], other[3:], 0) < threshold for other in kept):
            kept.append(row)
    return np.array(kept or [[n, *[-1] * 6] for n in range(len(heads[0]))])[None, None]
