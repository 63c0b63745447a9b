"""SSD's rules as plain loops, in the precision of the arrays given."""

import numpy as np


def overlap(a, b, offset=0):
    width = min(a[2], b[2]) - max(a[0], b[0]) + offset
    height = min(a[3], b[3]) - max(a[1], b[1]) + offset
    if width <= 0 or height <= 0:
        return 0
    areas = [(box[2] - box[0] + offset) * (box[3] - box[1] + offset) for box in (a, b)]
    return width * height / (areas[0] + areas[1] - width * height)


def greedy(boxes, threshold, offset=0, inclusive=False, eta=1):
    kept, threshold = [], np.float32(threshold)
    for index, box in enumerate(boxes):
        overlaps = (overlap(box, boxes[other], offset) for other in kept)
        if not any(o >= threshold if inclusive else o > threshold for o in overlaps):
            kept.append(index)
            if eta < 1 and threshold > 0.5:
                threshold *= np.float32(eta)
    return kept


def prior_boxes(cells, image, min_size, max_size=(), aspect_ratio=(), variance=(0.1,), **given):
    image_h = given.get("img_h", given.get("img_size", image[0]))
    image_w = given.get("img_w", given.get("img_size", image[1]))
    step_h = given.get("step_h", given.get("step", image_h / cells[0]))
    step_w = given.get("step_w", given.get("step", image_w / cells[1]))
    ratios, offset = [1], given.get("offset", 0.5)
    for ratio in aspect_ratio:
        if not any(abs(ratio - other) < 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if given.get("flip", True) else [ratio]
    corners = []
    for row, column in np.ndindex(*cells):
        x, y = (column + offset) * step_w, (row + offset) * step_h
        for index, side in enumerate(map(int, min_size)):
            sizes = [(side, side)]
            if max_size:
                sizes.append(((side * int(max_size[index])) ** 0.5,) * 2)
            sizes += [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios[1:]]
            for width, height in sizes:
                corners += [(x - width / 2) / image_w, (y - height / 2) / image_h]
                corners += [(x + width / 2) / image_w, (y + height / 2) / image_h]
    corners = np.clip(corners, 0, 1) if given.get("clip") else corners
    return np.array([[corners, np.resize(variance, len(corners))]])


def decoded(prior, delta, code_type):
    width, height = prior[2] - prior[0], prior[3] - prior[1]
    if code_type == "CORNER":
        return prior + delta
    if code_type == "CORNER_SIZE":
        return prior + delta * [width, height, width, height]
    x = (prior[0] + prior[2]) / 2 + delta[0] * width
    y = (prior[1] + prior[3]) / 2 + delta[1] * height
    width, height = width * np.exp(delta[2]), height * np.exp(delta[3])
    return np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def outlined(prior, variance, delta):
    """TextBoxes++'s quadrilateral, from 8 values, or its rotated box, from 5."""
    left, top, right, bottom = prior
    width, height = right - left, bottom - top
    starts = [(left, top), (right, top), (right, bottom), (left, bottom)]
    if len(delta) == 5:
        starts = [((left + right) / 2, (top + bottom) / 2)] * 2
    values = []
    for index, (x, y) in enumerate(starts):
        values.append(variance[0] * delta[2 * index] * width + x)
        values.append(variance[1] * delta[2 * index + 1] * height + y)
    return values if len(delta) == 8 else [*values, np.exp(variance[3] * delta[4]) * height]


def detections(loc, conf, priors, num_classes, nms_param, **given):
    corners, variances = priors[0].reshape(2, -1, 4)
    extra = {None: 0, True: 8, False: 5}[given.get("use_polygon")]
    loc = loc.reshape(len(loc), len(corners), -1, 4 + extra)
    conf = conf.reshape(len(loc), len(corners), num_classes).copy()
    floor = np.float32(given.get("confidence_threshold", -np.inf))
    code_type = given.get("code_type", "CORNER")
    scales = np.ones_like(variances) if given.get("variance_encoded_in_target") else variances
    rows = []
    for image in range(len(loc)):
        found, anchors = [], list(corners)
        for prior in range(len(corners) if "coarse_conf" in given else 0):
            if given["coarse_conf"][image, 2 * prior + 1] < given.get("objectness_score", 0.01):
                conf[image, prior] = np.arange(num_classes) == 0
            if "coarse_loc" in given:
                delta = given["coarse_loc"][image, 4 * prior : 4 * prior + 4]
                anchors[prior] = decoded(corners[prior], delta * scales[prior], code_type)
        for label in sorted(set(range(num_classes)) - {given.get("background_label_id", 0)}):
            scores, boxes = conf[image, :, label], []
            order = [prior for prior, score in enumerate(scores) if score > floor]
            order = sorted(order, key=lambda prior: -scores[prior])[: nms_param.get("top_k")]
            for prior in order:
                delta = loc[image, prior, 0 if given.get("share_location", True) else label]
                box = decoded(anchors[prior], delta[:4] * scales[prior], code_type)
                outline = outlined(corners[prior], variances[prior], delta[4:]) if extra else []
                boxes.append([*box, *outline])
            kept = greedy(boxes, nms_param.get("nms_threshold", 0.3), eta=nms_param.get("eta", 1))
            boxes = np.clip(boxes, 0, 1) if given.get("clip_results") else boxes
            found += [[image, label, scores[order[index]], *boxes[index]] for index in kept]
        found = sorted(found, key=lambda row: -row[2])[: given.get("keep_top_k")]
        rows += sorted(found, key=lambda row: row[1])
    return np.array([[rows or [[image, *[-1] * (6 + extra)] for image in range(len(loc))]]], float)


def normalized(x, scale, g, across_spatial, eps):
    """The top, and the diffs of the bottom and of each channel's scale."""
    y, x_diff, scale_diff = np.zeros_like(x), np.zeros_like(x), np.zeros(x.shape[1])
    for n, c, *place in np.ndindex(*x.shape):
        span, here = (n,) if across_spatial else (n, slice(None), *place), (n, c, *place)
        norm = np.sqrt((x[span] ** 2).sum() + eps)
        y[here] = scale[c] * x[here] / norm
        x_diff[here] = scale[c] * (g[here] - x[here] * (x[span] * g[span]).sum() / norm**2) / norm
        scale_diff[c] += g[here] * x[here] / norm
    return y, x_diff, scale_diff
