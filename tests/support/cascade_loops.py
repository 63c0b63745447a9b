"""The layers of Cascade R-CNN and MS-CNN as plain loops. A box is (left, top, width, height)."""

import math
from itertools import product

import numpy as np

MEAN, STD = np.array([0.1, -0.05, 0.2, 0]), np.array([0.5, 0.4, 0.8, 0.6])
CODING = f"bbox_mean: {MEAN.tolist()} bbox_std: {STD.tolist()}"
SHIFT, GROWTH = 2, 3
LIMITS = f"field_xyr: {SHIFT} field_whr: {GROWTH}"
_MOST = np.array([1 / SHIFT] * 2 + [math.log(GROWTH)] * 2)


def rows(values):
    return np.array(values, float).reshape(len(values), -1, 1, 1)


def box_of(corners):
    return np.array([*corners[:2], *(corners[2:4] - corners[:2] + 1)])


def corners_of(box):
    return np.array([*box[:2], *(box[:2] + box[2:] - 1)])


def overlap(a, b, ms_cnn, mode="IOU"):
    sides = [min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i]) for i in (0, 1)]
    if min(sides) <= 0 or (min(sides) < 1 and not ms_cnn):
        return 0
    shared, first, second = sides[0] * sides[1], a[2] * a[3], b[2] * b[3]
    return (
        shared / {"IOU": first + second - shared, "IOMU": min(first, second), "IOFU": first}[mode]
    )


def move(box, predicted, most=np.inf):
    deltas = np.clip(predicted * STD + MEAN, -most, most)
    size = box[2:] * np.exp(deltas[2:])
    return np.array([*(box[:2] + box[2:] * (0.5 + deltas[:2]) - size / 2), *size])


def target(box, true):
    shift = (true[:2] + true[2:] / 2 - box[:2] - box[2:] / 2) / box[2:]
    return (np.array([*shift, *np.log(true[2:] / box[2:])]) - MEAN) / STD


def anchor(size, stride, row, column):
    return np.array([*((np.array([column, row]) + 0.5) * stride - np.array(size) / 2), *size])


def _proposals(candidates, ms_cnn, least, mode, limits):
    found = []
    for image, scored in enumerate(candidates):
        scored = [(s, box) for s, box in scored if s >= least and min(box[2:]) >= 6]
        kept = []
        for score, box in sorted(scored, key=lambda pair: -pair[0])[: limits[0] or None]:
            if all(overlap(other, box, ms_cnn, mode) <= 0.5 for _, other in kept):
                kept.append((score, box))
        for score, box in kept[: limits[1] or None]:
            found.append([image, *(corners_of(box) + np.array([0, 0, ms_cnn, ms_cnn])), score])
    return rows([row[:5] for row in found] or [[0, 1, 1, 10, 10]]), rows(found or [[0] * 6])


def box_group_output(bottoms, groups, *settings):
    candidates = [[] for _ in range(len(bottoms[0]) // len(groups[0][0]))]
    for (sizes, stride), p, deltas in zip(groups, bottoms[::2], bottoms[1::2], strict=True):
        for n, row, column in np.ndindex(p[:, 0].shape):
            start = anchor(sizes[n % len(sizes)], stride, row, column)
            corners = corners_of(move(start, deltas[n, :, row, column], _MOST))
            corners[:2] = np.maximum(corners[:2], 0)
            corners[2:] = np.minimum(corners[2:], np.array(p.shape[:1:-1]) * stride)
            candidates[n // len(sizes)].append((1 - p[n, 0, row, column], box_of(corners)))
    return _proposals(candidates, False, *settings)


def box_output(heads, groups, *settings):
    candidates = [[] for _ in heads[0]]
    for ((size,), stride), head in zip(groups, heads, strict=True):
        for n, row, column in np.ndindex(head[:, 0].shape):
            v = head[n, :, row, column]
            box = move(anchor(size, stride, row, column), v[-4:], _MOST)
            box[:2] = np.maximum(box[:2], 0)
            box[2:] = np.minimum(box[2:], np.array(head.shape[:1:-1]) * stride - box[:2])
            candidates[n].insert(0, (max(v[1:-4]) - v[0], box))
    return _proposals(candidates, True, *settings)


def decode(deltas, rois, matched=None):
    moved = [
        [roi[0], *corners_of(move(box_of(roi[1:]), values[4:]))]
        for roi, values in zip(rois, deltas, strict=True)
    ]
    if matched is not None:
        pairs = zip(moved, matched[:, -1], strict=True)
        moved = [r for r, share in pairs if r[1] <= r[3] and r[2] <= r[4] and share < 0.8]
    return [rows(moved)]


def route(bottoms, low, high):
    sizes = [box_of(roi[1:])[2:] for roi in bottoms[0]]
    sides = [math.sqrt(w * h) if min(w, h) >= 1 else 0 for w, h in sizes]
    chosen = [i for i, side in enumerate(sides) if (low or 0) <= side < (high or math.inf)]
    middle = math.sqrt((low or high) * (high or low))
    distances = [abs(math.log2(side / middle)) if side else math.inf for side in sides]
    return [rows(blob[chosen or [np.argmin(distances)]]) for blob in bottoms]


def mine(losses, rois, other, each, images):
    order = sorted(range(len(rois)), key=lambda i: (losses[i, 0], i), reverse=True)
    hard = [i for n in range(images) for i in [i for i in order if rois[i, 0] == n][:each]]
    chosen = sorted([*hard, *(i for i in order if i not in hard)][: each * images])
    return rows(rois[chosen]), rows(other[chosen])


def proposal_targets(rois, truth, batch, classes, ms_cnn, learned=(0, 10)):
    """Where nothing is left to chance. The background is from 0.1 to 0.4, and objects from 0.5."""
    objects, background, rest = [], [], []
    for roi in [*rois, *truth[:, :5]]:
        own = [
            (overlap(box_of(roi[1:]), box_of(t[1:]), ms_cnn), t) for t in truth if t[0] == roi[0]
        ]
        share, true = max(own, key=lambda pair: pair[0], default=(0, None))
        if share < 0.5:
            (background if 0.1 <= share < 0.4 else rest).append((roi, 0, None))
        elif not true[6]:
            objects.append((roi, share, true))
    kept = objects + background if batch < 0 else (objects + background + rest)[:batch]
    targets, weights = np.zeros((2, len(kept), classes, 4))
    matched, shares = np.zeros((len(kept), 6)), np.full(len(kept), 1.0)
    for i, (roi, share, true) in enumerate(objects):
        matched[i], label = [true[5], *true[1:5], share], min(int(true[5]), classes - 1)
        targets[i, label] = target(box_of(roi[1:]), box_of(true[1:]))
        weights[i, label] = learned[0] <= share <= learned[1]
        shares[i] = share * 0.75 * len(kept) / sum(share for _, share, _ in objects)
    for i in range(len(objects), len(kept)) if objects else ():
        shares[i] = 0.25 * len(kept) / (len(kept) - len(objects))
    tops = [roi for roi, _, _ in kept], matched[:, 0], targets, weights, weights, matched, shares
    return [rows(top) for top in tops]


def _mean(values):
    return np.mean(values) if values else -1.0


def box_accuracy(deltas, rois, matched, ms_cnn):
    after, before = [], []
    for values, roi, (label, *true, share) in zip(deltas, rois, matched, strict=True):
        if label > 0 and share <= 0.975:
            box, true = box_of(roi[1:]), box_of(np.array(true))
            own = values.reshape(-1, 4)[min(int(label), len(values) // 4 - 1)]
            after.append(overlap(move(box, own), true, ms_cnn))
            before.append(overlap(box, true, ms_cnn))
    return rows([_mean(after)]), rows([_mean(before)])


def _cells(head, truth, sizes):
    """By position: the scores, the deltas, the label, the anchor, the true box and the overlap."""
    for at in np.ndindex(head[:, 0].shape):
        n, row, column = at
        v, (label, x, y, w, h, share) = head[n, :, row, column], truth[n, :, row, column]
        start, true = anchor(sizes[n % len(sizes)], 8, row, column), [x - w / 2, y - h / 2, w, h]
        yield at, v[:-4], v[-4:], int(label), start, np.array(true), share


def anchor_accuracy(head, truth, sizes, top_k, ms_cnn):
    hits, of_objects, shares = [], [], []
    for _, scores, deltas, label, start, true, share in _cells(head, truth, sizes):
        label = min(label, len(scores) - 1)
        if label or share < 0.5:
            hits.append(label in np.argsort(-scores)[:top_k])
        if label:
            of_objects.append(hits[-1])
            shares.append(overlap(move(start, deltas, _MOST), true, ms_cnn))
    return np.array([[[[_mean(hits), _mean(of_objects)]]]]), rows([_mean(shares)])


def _hard_background(cells, images, anchors, ms_cnn):
    """Twice as many as there are objects: of each class by score, or else by probability."""
    chosen, classes = set(), len(cells[0][1])
    for image, label in product(range(images), range(1, classes) if ms_cnn else [None]):
        own = [cell for cell in cells if cell[0][0] // anchors == image]
        objects = sum(c[3] > 0 and label in (None, min(c[3], classes - 1)) for c in own)
        ranked = [
            (scores[label] if ms_cnn else np.exp(scores - scores[0]).sum(), at)
            for at, scores, _, true_label, _, _, share in own
            if not true_label and share < 0.5
        ]
        chosen |= {at for _, at in sorted(ranked)[::-1][: max(2 * objects, 4 if ms_cnn else 5)]}
    return chosen


def anchor_loss(head, truth, sizes, ms_cnn, is_smooth, is_weighted, g=None):
    """With bootstrap mining, `bg_multiple: 2` and `lambda: 0.5`."""
    cells = list(_cells(head, truth, sizes))
    background = _hard_background(cells, len(head) // len(sizes), len(sizes), ms_cnn)
    objects = {cell[0]: cell[6] if ms_cnn and is_weighted else 1 for cell in cells if cell[3]}
    used, diff, class_loss, box_loss = len(objects) + len(background), np.zeros_like(head), 0, 0
    middle, spread = (
        np.repeat(MEAN.reshape(2, 2).mean(1), 2),
        np.repeat(STD.reshape(2, 2).prod(1), 2),
    )
    bounds = [(sign * _MOST - middle) / np.sqrt(spread) for sign in (-1, 1)]
    for at, scores, deltas, label, start, true, _ in cells:
        if label or at in background:
            weight = objects.get(at, 1) / used
            if is_weighted and (objects or not ms_cnn):
                weight *= used / 3 * (1 / sum(objects.values()) if label else 2 / len(background))
            p, label = np.exp(scores) / np.exp(scores).sum(), min(label, len(scores) - 1)
            class_loss -= math.log(p[label]) * weight
            diff[at[0], :-4, at[1], at[2]] = (p - np.eye(len(p))[label]) * weight
        for k, v in enumerate(np.clip(deltas, *bounds) - target(start, true) if label else ()):
            is_linear, weight = is_smooth and abs(v) >= 1, 0.5 / (4 * len(objects))
            box_loss += (abs(v) - 0.5 if is_linear else v * v / 2) * weight
            diff[at[0], k - 4, at[1], at[2]] = (np.sign(v) if is_linear else v) * weight
    if g is None:
        return np.array([[[[class_loss + box_loss, box_loss]]]])
    return np.split(diff * g.flat[0], [] if ms_cnn else [-4], 1)
