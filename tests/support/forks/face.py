"""The layers of SphereFace, AM-Softmax, ArcFace, NormFace, person search and OpenPose.

Each loop and each gradient in GRADIENTS was checked against its fork's CPU code, but for those that
the forks have for a GPU only: GlobalLSEMargin, ChannelScale's global_scale, ImResize and Nms.
"""

import math

import numpy as np

from ..fork_case import Case, normal, positive

X, MAPS, ROWS, BIAS = normal(6, 5), normal(2, 3, 4, 5), normal(4, 5), normal(4)
LABELS = np.array([0, 3, 1, 1, 2, 0.0])
SOME_LABELS = np.array([0, 3, -1, 1, 1, -1.0])
COSINES = np.float32(np.tanh(normal(6, 4))).astype(float)
COSINES[range(4), [0, 3, 1, 1]] = [-0.9375, 0.75, 0.25, 0.875]
DISTANCES = positive(6, 4) - 0.4375
GRADIENTS = {}


def unit(rows, eps=1e-6):
    return np.array([row / math.sqrt(row @ row + eps) for row in rows])


def on_labels(scores, labels, rule):
    y = scores.copy()
    for n, label in enumerate(labels.astype(int)):
        if label >= 0:
            y[n, label] = rule(scores[n, label])
    return y


def _case(name, *arguments, gradient=None, **options):
    CASES[name] = Case(*arguments, true_gradient=gradient is None, **options)
    if gradient:
        GRADIENTS[name] = gradient


def _scored(name, kind, settings, loop, scores=COSINES, labels=LABELS, **options):
    _case(name, kind, settings, [scores, labels], loop, discrete=(1,), **options)


CASES = {}
_case("flip", "Flip", "", [MAPS], lambda x: x[..., ::-1])
_case(
    "flip_height",
    "Flip",
    "flip_param { flip_height: true flip_width: false }",
    [MAPS],
    lambda x: x[:, :, ::-1],
)
_case(
    "insanity",
    "Insanity",
    "insanity_param { lb: 3 ub: 8 }",
    [X],
    lambda x: np.where(x > 0, x, x * (math.log(8) - math.log(3)) / 5),
)
_case("norm_l2", "NormL2", "", [MAPS], lambda x: unit(x.reshape(2, -1), 1e-7).reshape(x.shape))
_case(
    "unit_rows",
    "InnerProduct",
    "inner_product_param { num_output: 4 normalize: true }",
    [X],
    lambda x, w, b: x @ unit(w).T + b,
    [ROWS, BIAS],
    gradient=lambda g, x, w, b: [g @ unit(w), g.T @ x, g.sum(0)],
)
_case(
    "unit_rows_transposed",
    "InnerProduct",
    "inner_product_param { num_output: 4 normalize: true transpose: true bias_term: false }",
    [X],
    lambda x, w: x @ unit(w.reshape(4, 5)).reshape(5, 4),
    [ROWS.T],
    gradient=lambda g, x, w: [g @ unit(w.reshape(4, 5)).reshape(5, 4).T, x.T @ g],
)
_case(
    "product_of_bottoms",
    "InnerProduct",
    "inner_product_param { bias_term: false }",
    [X, ROWS[..., None, None]],
    lambda x, w: x @ w[..., 0, 0].T,
)
_case(
    "limited_scale",
    "Scale",
    "scale_param { min_value: -0.25 max_value: 0.5 }",
    [X],
    lambda x, w: x * w.clip(-0.25, 0.5),
    [np.array([-1, 0, 0.25, 1, 2])],
    gradient=lambda g, x, w: [g * w.clip(-0.25, 0.5), (g * x).sum(0)],
)
_case("channel_scale", "ChannelScale", "", [MAPS, normal(2, 1, 4, 5)], np.multiply)
_case("channel_scale_flat", "ChannelScale", "", [X, normal(6)], lambda x, s: x * s[:, None])
_case(
    "channel_scale_backward_only",
    "ChannelScale",
    "channel_scale_param { do_forward: false do_backward_scale: false }",
    [X, normal(6, 1)],
    lambda x, s: x,
    gradient=lambda g, x, s: [g * s, 0 * s],
)
_case(
    "channel_scale_global",
    "ChannelScale",
    "channel_scale_param { global_scale: true do_backward_feature: false }",
    [X, normal(6, 1)],
    lambda x, s, scale: x * scale,
    [np.array([3.0])],
    gradient=lambda g, x, s, scale: [g, (g * x).sum(1, keepdims=True)],
)


def _distances(x, rows, power):
    return np.array([[(abs(a - b) ** power).sum() for b in rows] for a in x])


def _distance_diffs(g, x, rows, term, labels=None):
    dx, dw = np.zeros_like(x), np.zeros_like(rows)
    for n, c in np.ndindex(g.shape):
        dx[n] += term(g[n, c], x[n] - rows[c])
        if labels is None or labels[n] == c:
            dw[c] += term(g[n, c], rows[c] - x[n])
    return [dx, dw]


_case("inner_distance", "InnerDistance", "", [X, ROWS], lambda *x: _distances(*x, 2))
_case(
    "inner_distance_l1",
    "InnerDistance",
    'inner_distance_param { num_output: 4 normalize: true distance_type: "L1" }',
    [X],
    lambda x, w: _distances(x, unit(w), 1),
    [ROWS],
    gradient=lambda g, x, w: _distance_diffs(g, x, unit(w), lambda g, d: g * (d > 0) - (d < 0)),
)
_case(
    "inner_distance_centres",
    "InnerDistance",
    "inner_distance_param { update_center_only: true }",
    [X, ROWS, LABELS],
    lambda x, w, labels: _distances(x, w, 2),
    discrete=(2,),
    gradient=lambda g, x, w, labels: _distance_diffs(g, x, w, lambda g, d: 2 * g * d, labels),
)


def a_softmax(x, labels, weight, m, mix):
    """The paper's: |x|·((-1)^k·cos(mθ) - 2k), where θ lies in the k-th of m parts of π."""
    y = x @ unit(weight, 0).T
    for n, label in enumerate(labels.astype(int)):
        length = math.sqrt(x[n] @ x[n])
        angle = math.acos(y[n, label] / length)
        k = int(angle * m / math.pi)
        y[n, label] = (length * ((-1) ** k * math.cos(m * angle) - 2 * k) + mix * y[n, label]) / (
            1 + mix
        )
    return y


def _a_softmax_diffs(g, x, labels, weight, m, mix):
    rows = unit(weight, 0)
    dx = g @ rows
    for n, label in enumerate(labels.astype(int) if m > 1 else ()):
        length = math.sqrt(x[n] @ x[n])
        angle = math.acos(x[n] @ rows[label] / length)
        k = int(angle * m / math.pi)
        on_row = (-1) ** k * m * math.sin(m * angle) / math.sin(angle)
        on_x = ((-1) ** k * math.cos(m * angle) - 2 * k - on_row * math.cos(angle)) / length
        direction = (on_row * rows[label] + on_x * x[n]) / math.hypot(on_row, on_x)
        dx[n] += g[n, label] * (direction - rows[label]) / (1 + mix)
    return [dx, None, g.T @ x]


# Their angles to their labels' rows go from near 0 to near π.
_AROUND = np.float32(X * 0.5 + ROWS[LABELS.astype(int)] * np.c_[[3, 0.6, 0.2, -0.2, -0.6, -3]])
for _m, _type in enumerate(["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"], 1):
    _scored(
        f"a_softmax_{_m}",
        "MarginInnerProduct",
        f"margin_inner_product_param {{ num_output: 4 type: {_type} base: 0.25 lambda_min: 0.5 }}",
        lambda *x, m=_m: (a_softmax(*x, m, 0.5), np.array([0.5])),
        _AROUND.astype(float),
        blobs=[ROWS],
        tops="y z",
        gradient=lambda *x, m=_m: _a_softmax_diffs(*x, m, 0.5),
    )


def _arc(cosine, m=0.5):
    angle = math.acos(cosine) + m
    return math.cos(angle) if angle < math.pi else cosine - m * math.sin(m)


def _arc_slope(cosine, m=0.5):
    angle = math.acos(cosine)
    return math.sin(angle + m) / math.sin(angle) if angle + m < math.pi else 1


def _support_vectors(scores, labels):
    y = on_labels(scores, labels, _arc)
    for n, c in np.ndindex(y.shape):
        if labels[n] >= 0 and y[n, c] > y[n, int(labels[n])]:
            y[n, c] = 1.25 * y[n, c] + 0.25
    return y


def adacos_scale(scores, labels, last=None):
    last = last or math.sqrt(2) * math.log(3)
    total = np.exp(last * on_labels(scores, labels, lambda _: 0)).sum() / len(scores)
    return math.log(total) / math.cos(min(np.arccos(scores).mean(), math.pi / 4))


def _adacos_diffs(g, scores, labels):
    is_own = np.arange(4) == labels[:, None]
    slopes = np.where(is_own, on_labels(scores, labels, _arc_slope), 1)
    return [g * slopes * adacos_scale(scores, labels)]


_ADD = "label_specific_add_param { bias: -0.35 }"
_scored(
    "am_softmax",
    "LabelSpecificAdd",
    _ADD,
    lambda *x: on_labels(*x, lambda c: c - 0.35 if c > 0.35 else c),
    phase="train",
)
_scored("am_softmax_test", "LabelSpecificAdd", _ADD, lambda scores, labels: scores)
_scored("arcface", "CosinAddm", "", lambda *x: on_labels(*x, _arc))
_scored("sv_x", "CosinAddm", "cosin_add_m_param { t: 1.25 }", _support_vectors, labels=SOME_LABELS)
_scored(
    "combined_margin",
    "CombinedMargin",
    "combined_margin_param { m1: 1.5 m2: 0.25 m3: 0.125 }",
    lambda *x: on_labels(*x, lambda c: math.cos(1.5 * math.acos(c) + 0.25) - 0.125),
    labels=SOME_LABELS,
)
_scored(
    "adacos",
    "AdaCosAddmScale",
    "adacos_add_m_scale_param { m: 0.5 num_classes: 4 }",
    lambda *x: on_labels(*x, _arc) * adacos_scale(*x),
    labels=SOME_LABELS,
    gradient=_adacos_diffs,
)


def tuned_margin(scores, labels, scales, margin):
    """The scores less the new margin, before scaling; and the figures."""
    own = scores[range(len(scores)), labels.astype(int)]
    rivals = np.array([np.delete(row, int(c)) for row, c in zip(scores, labels, strict=True)])
    soft = np.log(np.exp(rivals * scales[:, None]).sum(1)) / scales
    leads = own - soft
    centre = margin or leads.mean()
    for _ in range(1 if margin else 20):
        last = centre if (abs(leads - centre) < 0.1).any() else leads.mean()
        centre = leads[abs(leads - last) < 0.1].mean()
        if abs(centre - last) < 1e-3:
            break
    margin = 0.9 * margin + 0.1 * centre if margin else centre
    figures = [scales.mean(), own.mean(), soft.mean(), rivals.max(1).mean(), margin]
    return on_labels(scores, labels, lambda c: c - max(margin, 0)), np.array(figures)


def _tuned(scores, labels, scale, margin):
    y, figures = tuned_margin(scores, labels, np.full(6, 8.0), margin[0])
    return y * 8, figures


_LEADING = COSINES / 8 + np.eye(4)[LABELS.astype(int)] * np.c_[[0.5, 0.5, 0.375, 0.25, 0.5, 0.75]]
for _name, _margin in [("tuned_margin_first", 0), ("tuned_margin", 0.375)]:
    _scored(
        _name,
        "GlobalLSEMargin",
        "scale_param { max_value: 8 }",
        _tuned,
        _LEADING,
        blobs=[np.array([30.0]), np.array([_margin], float)],
        tops="y z",
        gradient=lambda g, *x: [g * 8, None, [(g * _tuned(*x)[0]).sum() / 8]],
    )


def contrastive(d, labels, margin=1, *, exp=False, hardest=False, far=math.inf, norm=None):
    """The loss, the figures and the diff, with positive_margin 0.25 and its outliers past 1."""
    terms, diff, excess, gaps = np.zeros_like(d), np.zeros_like(d), [], 0
    for n, label in enumerate(labels.astype(int)):
        excess.append(min(max(d[n, label] - 0.25, 0), 1))
        terms[n, label], diff[n, label], best = 2 * excess[n], 2 * (0.25 < d[n, label] < 1), 0
        others = [c for c in range(d.shape[1]) if c != label]
        for c in (c for c in others if d[n, c] < margin):
            gaps += margin - d[n, c]
            terms[n, c] = math.exp(-d[n, c]) if exp else margin - d[n, c]
            diff[n, c] = -terms[n, c] if exp else -1
            best = c if terms[n, c] > terms[n, best] else best
        for c in (c for c in others if d[n, label] > far or (hardest and c != best)):
            terms[n, c] = diff[n, c] = 0
    for n, label in enumerate(labels.astype(int)):
        if hardest and n != np.argmin(excess):
            terms[n, label] = diff[n, label] = 0
        diff[n, label] = 2 if d[n, label] > far else diff[n, label]
    if norm and (total := -diff[diff < 0].sum() / norm / len(d)) > 2:
        diff[diff < 0] /= total
    figures = np.array([np.mean(excess), gaps / (d.size - len(d))])
    return terms.sum() / len(d), figures, diff / len(d)


def _triplet(d, labels, hardest=False, far=math.inf):
    """With `hardest`, there is no centre loss."""
    loss, diff, own = 0, np.zeros_like(d), d[range(len(d)), labels.astype(int)]
    for n, label in enumerate(labels.astype(int)):
        near = [c for c in np.argsort(d[n]) if c != label and d[n, c] < own[n] + 0.25]
        for c in near[: 0 if own[n] > far else 1 if hardest else None]:
            loss += 2 * (own[n] + 0.25 - d[n, c])
            diff[n, c] = -2
        diff[n, label] = bool(near) or not hardest or own[n] > far
    figures = np.array([own.mean(), (d.sum() - own.sum()) / (d.size - len(d))])
    return loss / len(d), figures, diff / len(d)


def _over_distances(name, kind, settings, loop, **options):
    _scored(
        name,
        f"General{kind}Loss",
        f"general_{kind.lower()}_loss_param {{ {settings} }}",
        lambda *x: loop(*x, **options)[:2],
        DISTANCES,
        tops="y z",
        gradient=lambda g, *x: [g * loop(*x, **options)[2]],
    )


PULL = "positive_margin: 0.25 positive_outlier_thresh: 1 positive_weight: 2"
_FAR, _PUSH = "positive_first: true positive_upper_bound: 1.25", "margin: 0.25 negative_weight: 2"
_over_distances("c_contrastive", "Contrastive", PULL, contrastive)
_over_distances(
    "c_contrastive_exp",
    "Contrastive",
    f"{PULL} {_FAR} exp_negative_weight: true normalize_negative: 0.125",
    contrastive,
    **{"exp": True, "far": 1.25, "norm": 0.125},
)
_over_distances(
    "c_contrastive_hardest",
    "Contrastive",
    f"{PULL} max_negative_only: true max_positive_only: true",
    contrastive,
    hardest=True,
)
_over_distances("c_triplet", "Triplet", _PUSH, _triplet)
_over_distances(
    "c_triplet_hardest",
    "Triplet",
    f"{_PUSH} {_FAR} hardest_only: true add_center_loss: false",
    _triplet,
    **{"hardest": True, "far": 1.25},
)


def _own_chances(scores, labels):
    p = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    return p, p[labels >= 0, labels[labels >= 0].astype(int)]


def _focal(name, settings, focus, **options):
    def loop(*x):
        return np.mean([-focus(p) * math.log(p) for p in _own_chances(*x)[1]])

    block = f"focal_loss_param {{ {settings} }} loss_param {{ ignore_label: -1 }}"
    _scored(name, "FocalLoss", block, loop, COSINES * 2, SOME_LABELS, **options)


def _offset_focal_diffs(g, scores, labels):
    """The fork differentiates as if alpha were 1."""
    p, own = _own_chances(scores, labels)
    diff = (p - (np.arange(4) == labels[:, None])) * (labels[:, None] >= 0)
    diff[labels >= 0] *= ((1.5 - own) ** 2 * (1 - 2 * own * np.log(own) / (1 - own)))[:, None]
    return [g * diff / len(own)]


_focal("focal", "gamma: 1.5", lambda p: 0.25 * (1 - p) ** 1.5, fork_options=("focal_weight",))
_focal("focal_rising", "type: ONEADDP", lambda p: (1 + p) ** 2)
_focal(
    "focal_offset",
    "alpha: 1.5",
    lambda p: (1.5 - p) ** 2,
    fork_options=("focal_offset",),
    gradient=_offset_focal_diffs,
)


def _wing(x, truth):
    sizes = abs(x - truth).ravel()
    terms = [math.log(1 + 2 * d) if d < 1 else d - 1 + math.log(3) for d in sizes]
    return sum(terms) / len(x)


def _pairs(a, b, first, second):
    lengths = np.sqrt(((a - b) ** 2).sum(1))
    return (np.where(first == second, lengths, (0.5 - lengths).clip(0)) ** 2).sum() / 12


_scored("wing_loss", "WingLoss", "wing_loss_param { w: 1 epsilon: 0.5 }", _wing, X, normal(6, 5))
_case(
    "contrastive_identities",
    "ContrastiveLoss",
    "contrastive_loss_param { margin: 0.5 }",
    [X, normal(6, 5), LABELS, SOME_LABELS],
    _pairs,
    discrete=(2, 3),
)
CASES["nearest_accuracy"] = Case(
    "Accuracy",
    "accuracy_param { min_is_better: true top_k: 2 }",
    [DISTANCES.round(), LABELS],
    lambda d, labels: (np.argsort(d, 1, "stable")[:, :2] == labels[:, None]).sum() / 6,
    discrete=(0, 1),
    forces_backward=False,  # which Caffe's Accuracy refuses
    true_gradient=False,
)
CASES["class_weights"] = Case(
    "Parameter",
    'parameter_param { shape { dim: [4, 5] } blob_filler { type: "gaussian_unitball" } }',
    [],
    lambda w: w,
    [ROWS],
    true_gradient=False,
)
_scored(
    "labeled_matching",
    "LabeledMatching",
    "labeled_matching_param { num_classes: 3 }",
    lambda x, labels, table, ages: (x @ table.T, np.where(labels < 3, labels, -1)),
    X,
    SOME_LABELS,
    blobs=[ROWS[:3], np.ones(3)],
    tops="y z",
    gradient=lambda g, x, labels, table, ages: [g @ table, None, 0 * table, 0 * ages],
)
_scored(
    "unlabeled_matching",
    "UnlabeledMatching",
    "unlabeled_matching_param { queue_size: 4 }",
    lambda x, labels, table: x @ table.T,
    X,
    SOME_LABELS,
    blobs=[ROWS],
    gradient=lambda g, x, labels, table: [g @ table, None, 0 * table],
)
_scored(
    "guided_dropout",
    "GuidedDropout",
    "guided_dropout_param { guidance_threshold: 0.5 }",
    lambda x, _: x * np.array([[1.5, 0, 1.5], [0, 0, 0]])[..., None, None],
    MAPS,
    np.array([[1, 0.5, 2], [0, -1, 0]]),
)


def _cubic(values, at):
    cell = max(int(at + 1e-5), 0)
    a, b, c, d = (values[min(max(cell + step, 0), len(values) - 1)] for step in (-1, 0, 1, 2))
    t = at - cell
    return (
        (3 * (b - c) + d - a) / 2 * t**3
        + (a - 2.5 * b + 2 * c - d / 2) * t**2
        + (c - a) / 2 * t
        + b
    )


def _resized(x, size, gap):
    y = np.zeros((1, x.shape[1], *size))
    for n, c, row, column in np.ndindex(*x.shape[:2], *size):
        top, left = (int(side // 2 * n * gap) for side in x.shape[2:])
        inner = x[n, c, top : x.shape[2] - top, left : x.shape[3] - left]
        across = [_cubic(line, (column + 0.5) * len(line) / size[1] - 0.5) for line in inner]
        y[0, c, row, column] += _cubic(across, (row + 0.5) * len(inner) / size[0] - 0.5) / len(x)
    return y


def _peaks(x, parts, most):
    (height, width), y = x.shape[2:], np.zeros((1, parts, most + 1, 3))
    lines = np.concatenate([*x[0], np.zeros((3, width))])
    for c, row, column in np.ndindex(parts, height - 2, width - 2):
        around, row, column = x[0, c, row : row + 3, column : column + 3], row + 1, column + 1
        if around[1, 1] > 0.25 and (around >= around[1, 1]).sum() == 1:
            y[0, c, 0, 0] += 1
            sums = np.zeros(3)
            for r in range(max(row - 3, 1), min(row + 4, width)):
                for k in range(max(column - 3, 1), min(column + 4, width)):
                    sums += max(lines[c * height + r, k], 0) * np.array([k, r, 1])
            if y[0, c, 0, 0] <= most:
                y[0, c, int(y[0, c, 0, 0])] = *sums[:2] / sums[2], around[1, 1]
    return y


def _maxima(x):
    y = np.zeros((*x.shape[:2], 1, 3))
    for n, c in np.ndindex(x.shape[:2]):
        if x[n, c].max() > 0:
            y[n, c, 0] = *divmod(x[n, c].argmax(), x.shape[3])[::-1], x[n, c].max()
    return y


def _final(kind, settings, x, loop):
    return Case(kind, settings, [x], loop, discrete=(0,), true_gradient=False)


_SIZE = "target_spatial_height: 7 target_spatial_width: 3"
CASES |= {
    "pose_resize": _final(
        "ImResize",
        "imresize_param { factor: 2 scale_gap: 0.5 }",
        MAPS[:, :2],
        lambda x: _resized(x, (8, 10), 0.5),
    ),
    "pose_resize_to": _final(
        "ImResize", f"imresize_param {{ {_SIZE} }}", MAPS[:1], lambda x: _resized(x, (7, 3), 0.1)
    ),
    "pose_peaks": _final(
        "Nms",
        "nms_param { threshold: 0.25 max_peaks: 4 num_parts: 4 }",
        normal(1, 5, 7, 10),
        lambda x: _peaks(x, 4, 4),
    ),
    "pose_maxima": _final("Maximum", "", MAPS - 1.75, _maxima),
}
