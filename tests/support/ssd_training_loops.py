"""The rules of MultiBoxLoss and DetectionEvaluate as plain loops. Overlaps are in float32."""

import numpy as np

from .ssd_loops import decoded, greedy, overlap

IGNORED = -2


def is_outside(box):
    return (box < 0) | (box > 1)


def matched(candidates, truths, settings):
    """For each candidate its truth's index, -1 or IGNORED; and its highest overlap."""
    skips = settings.get("ignore_cross_boundary_bbox")
    match = [IGNORED if skips and is_outside(box).any() else -1 for box in candidates]
    pairs = {
        (p, t): value
        for p, box in enumerate(candidates)
        for t, truth in truths.items()
        if match[p] == -1 and (value := overlap(np.float32(box), np.float32(truth))) > 1e-6
    }
    free = set(truths)
    while open_pairs := [(p, t) for p, t in pairs if match[p] == -1 and t in free]:
        p, t = max(open_pairs, key=pairs.get)
        match[p] = t
        free.remove(t)
    highest = [max((pairs.get((p, t), 0) for t in truths), default=0) for p in range(len(match))]
    if settings.get("match_type") != "BIPARTITE":
        for (p, t), value in pairs.items():
            if match[p] == -1 and value == highest[p] >= settings.get("overlap_threshold", 0.5):
                match[p] = t
    return match, highest


def encoded(prior, truth, code_type):
    width, height = prior[2] - prior[0], prior[3] - prior[1]
    if code_type == "CORNER":
        return truth - prior
    if code_type == "CORNER_SIZE":
        return (truth - prior) / [width, height, width, height]
    x = (truth[0] + truth[2] - prior[0] - prior[2]) / 2 / width
    y = (truth[1] + truth[3] - prior[1] - prior[3]) / 2 / height
    sides = (truth[2] - truth[0]) / width, (truth[3] - truth[1]) / height
    return np.array([x, y, *np.log(sides)])


def class_term(logits, labels, settings):
    """The loss of one prior, and its gradient."""
    target, background = np.zeros(len(logits)), settings.get("background_label_id", 0)
    if settings.get("conf_loss_type") == "LOGISTIC":
        is_mined = settings.get("mining_type") != "NONE" and background < len(logits)
        target[labels or ([background] if is_mined else [])] = 1
        p = 1 / (1 + np.exp(-logits))
        return -np.log(np.where(target, p, 1 - p)).sum(), p - target
    target[max(labels, default=background)] = 1
    p = np.exp(logits) / np.exp(logits).sum()
    return -np.log(max(p @ target, np.finfo("f").tiny)), p - target


def box_term(error, settings):
    if settings.get("loc_loss_type") == "L2":
        return (error**2 / 2).sum(), error
    return np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5).sum(), error.clip(-1, 1)


def mined(losses, match, highest, boxes, allowed, settings):
    """The priors that an image takes."""
    pool, wanted = [p for p in range(len(match)) if allowed[p]], settings.get("sample_size", 64)
    if settings.get("mining_type") != "HARD_EXAMPLE":
        pool = [p for p in pool if match[p] == -1 and highest[p] < settings.get("neg_overlap", 0.5)]
        wanted = int(sum(t >= 0 for t in match) * settings.get("neg_pos_ratio", 3))
    pool.sort(key=lambda p: -losses[p])
    nms = settings.get("nms_param")
    if nms is not None and nms.get("nms_threshold", 0.3) > 0:
        pool = pool if nms.get("top_k") == -1 else pool[: nms.get("top_k", 0)]
        pool = [p for p in pool if np.maximum(boxes[p][2:] - boxes[p][:2], 0).prod() >= 1e-5]
        pool = [pool[i] for i in greedy([boxes[p] for p in pool], nms.get("nms_threshold", 0.3))]
    return pool[:wanted]


def multibox_loss(given, settings, normalization="VALID"):
    """The loss, and the diffs of the locations and the logits."""
    get, classes = settings.get, settings["num_classes"]
    priors, variances = given["priors"][0].reshape(2, -1, 4)
    batch, places = len(given["loc"]), range(len(priors))
    loc = given["loc"].reshape(batch, len(priors), -1, 4)
    conf = given["conf"].reshape(batch, len(priors), classes)
    code, in_target = get("code_type", "CORNER"), get("encode_variance_in_target")
    shared, by_prior = get("share_location", True), get("use_prior_for_matching", True)

    def moved(boxes, deltas):
        scaled = deltas if in_target else deltas * variances
        return [decoded(box, delta, code) for box, delta in zip(boxes, scaled, strict=True)]

    loc_diff, conf_diff, total, positives = np.zeros_like(loc), np.zeros_like(conf), 0, 0
    for image in range(batch):
        rows = [row for row in given["truths"].reshape(-1, 8) if row[0] == image]
        rows = [row for row in rows if get("use_difficult_gt", True) or not row[7]]
        merges = classes == 2 and ("coarse_conf" in given or "objectness_score" in settings)
        labels = [min(int(row[1]), 1) if merges else int(row[1]) for row in rows]
        anchors = priors
        if "coarse_loc" in given:
            anchors = moved(priors, given["coarse_loc"][image].reshape(-1, 4))

        found, box_terms = [[] for _ in places], {}
        for k in range(loc.shape[2]):
            own = [t for t in range(len(rows)) if shared or labels[t] == k]
            truths = {t: rows[t][3:7] for t in (range(len(rows)) if by_prior else own)}
            candidates = anchors if by_prior else moved(priors, loc[image, :, k])
            match, highest = matched(candidates, truths, settings)
            for p in (p for p in places if match[p] in own):
                found[p].append(1 if get("map_object_to_agnostic") else labels[match[p]])
                target = encoded(anchors[p], truths[match[p]], code) / variances[p]
                error = loc[image, p, k] / (variances[p] if in_target else 1) - target
                if get("bp_inside"):
                    box = anchors[p] if by_prior else moved(anchors, loc[image, :, k])[p]
                    error[is_outside(box)] = 0
                box_terms[p, k] = box_term(error, settings)
        class_terms = {p: class_term(conf[image, p], found[p], settings) for p in places}

        if get("mining_type") != "NONE":
            losses = [class_terms[p][0] + box_terms.get((p, 0), [0])[0] for p in places]
            boxes = priors if get("use_prior_for_nms") else moved(priors, loc[image, :, 0])
            allowed = np.full(len(priors), bool(rows))
            if "coarse_conf" in given:
                allowed &= given["coarse_conf"][image, 1::2] >= get("objectness_score", 0.01)
            taken = mined(losses, match, highest, boxes, allowed, settings)
            if get("mining_type") == "HARD_EXAMPLE":
                box_terms = {key: term for key, term in box_terms.items() if key[0] in taken}
            counted = [p for p in places if (p, 0) in box_terms or (p in taken and match[p] == -1)]
            class_terms = {p: class_terms[p] for p in counted}
        positives += len(box_terms)
        for (p, k), (value, slope) in box_terms.items():
            total += get("loc_weight", 1) * value
            loc_diff[image, p, k] = get("loc_weight", 1) * slope
        for p, (value, slope) in class_terms.items():
            total += value
            conf_diff[image, p] = slope
    sizes = {"VALID": positives, "FULL": batch * len(priors), "BATCH_SIZE": batch, "NONE": 1}
    results = np.array(total, float), loc_diff.reshape(batch, -1), conf_diff.reshape(batch, -1)
    return [result / max(sizes[normalization], 1) for result in results]


def in_pixels(box, height, width, resize):
    box, ends = np.float32(box), np.float32([width, height] * 2)
    if resize.get("resize_mode") == "FIT_SMALL_SIZE" and "width_scale" in resize:
        return (box * np.float32([resize["width_scale"], resize["height_scale"]] * 2)).clip(0, ends)
    if resize.get("resize_mode") == "FIT_LARGE_SIZE_AND_PAD":
        across, down, x, y = resize["width"], resize["height"], 0, 0
        if width / height > across / down:
            y = (down - across * height / width) / 2 / down
        else:
            x = (across - down * width / height) / 2 / across
        if box[0] < 1 - x and box[2] > x and box[1] < 1 - y and box[3] > y:
            box = np.float32((box - [x, y] * 2) / ([1 - 2 * x, 1 - 2 * y] * 2))
    return box.clip(0, 1) * ends


def pixel_overlap(a, b, resize):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    shared = (sides + 1).prod() if (sides >= 0).all() else 1
    extra = not (resize.get("resize_mode") == "FIT_SMALL_SIZE" and "width_scale" in resize)
    with np.errstate(divide="ignore"):
        return shared / (sum((box[2:] - box[:2] + extra).prod() for box in (a, b)) - shared)


def evaluated(detections, truths, settings, sizes=None):
    """The top. `sizes` is an iterator over the heights and widths of a name_size_file."""
    get, truths = settings.get, list(truths.reshape(-1, 8))
    truths = truths[: [*(row[0] for row in truths), -1].index(-1)]
    counts = lambda row: get("evaluate_difficult_gt", True) or not row[7]  # noqa: E731
    top = [
        [-1, label, sum(row[1] == label and bool(counts(row)) for row in truths), -1, -1]
        for label in range(settings["num_classes"])
        if label != get("background_label_id", 0)
    ]
    detections, resize = detections.reshape(-1, 7), get("resize_param", {})
    for image in sorted(set(detections[:, 0])):
        size = sizes and next(sizes)

        def between(a, b, size=size):
            if not size:
                return overlap(a, b)
            return pixel_overlap(in_pixels(a, *size, resize), in_pixels(b, *size, resize), resize)

        for label in sorted({row[1] for row in detections if row[0] == image} - {-1}):
            rivals, own = (
                [row for row in rows if (row[0], row[1]) == (image, label)]
                for rows in (truths, detections)
            )
            taken = set()
            for row in sorted(own, key=lambda row: -row[2]) if rivals else own:
                overlaps, verdict = [between(row[3:], rival[3:7]) for rival in rivals], [0, 1]
                if rivals and max(overlaps) >= get("overlap_threshold", 0.5):
                    best = int(np.argmax(overlaps))
                    if not counts(rivals[best]):
                        verdict = [0, 0]
                    elif best not in taken:
                        verdict = [1, 0]
                    taken.add(best)
                top.append([*row[:3], *verdict])
    return np.array([[top]], float)
