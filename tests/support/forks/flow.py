"""The layers of FlowNet, LiteFlowNet and PWC-Net.

Each loop, and each gradient in GRADIENTS, was checked against its fork's code, built for the CPU.
"""

import math
from itertools import product

import numpy as np

from ..fork_case import Case, normal


def _shifts(reach, step, direction):
    """For Correlation, `direction` is None."""
    radius = reach // step
    first, last = {1: (0, radius), -1: (-radius - 1, -1)}.get(direction, (-radius, radius))
    columns = [step * i for i in range(first, last + 1)]
    return list(product(columns if direction is None else [0], columns))


def _pairs(shape, pad, kernel, reach, stride, step, direction):
    """The top's shape; and each cell of a top with each pair of pixels that it compares."""
    inset = (reach - pad if direction is None else 0, reach - pad)
    size = [math.ceil((shape[2 + i] - 2 * inset[i] - kernel + 1) / stride) for i in (0, 1)]
    shifts = _shifts(reach, step, direction)
    found = []
    for cell in np.ndindex(len(shifts), *size):
        for tap in np.ndindex(kernel, kernel):
            here = [cell[1 + i] * stride + inset[i] + tap[i] for i in (0, 1)]
            found.append((cell, here, [here[i] + shifts[cell[0]][i] for i in (0, 1)]))
    return (shape[0], len(shifts), *size), found


def _pixel(x, row, column):
    inside = 0 <= row < x.shape[-2] and 0 <= column < x.shape[-1]
    return x[..., row, column] if inside else np.zeros(x.shape[:-2])


def _correlation(pad, kernel, reach, stride=1, step=1, direction=None, subtract=False, **more):
    window = pad, kernel, reach, stride, step, direction

    def loop(a, b):
        shape, pairs = _pairs(a.shape, *window)
        y = np.zeros(shape)
        for cell, here, there in pairs:
            u, v = _pixel(a, *here), _pixel(b, *there)
            y[(..., *cell)] += (abs(u - v) if subtract else u * v).mean(1) / kernel**2
        return y

    settings = f"pad: {pad} kernel_size: {kernel} max_displacement: {reach} stride_1: {stride}"
    settings += f" stride_2: {step}" + " correlation_type: SUBTRACT" * subtract
    settings += f" single_direction: {direction}" if direction else ""
    kind = "Correlation" if direction is None else "Correlation1D"
    block = f"correlation_param {{ {settings} }}"
    return Case(kind, block, [A, B], loop, true_gradient=not subtract, **more)


def _subtract_gradient(g, a, b):
    da, db = np.zeros_like(a), np.zeros_like(b)
    for cell, here, there in _pairs(a.shape, 2, 3, 1, 2, 1, None)[1]:
        part = g[(..., *cell)][:, None] / (9 * a.shape[1])
        for diff, at, other, sign in ((da, here, there, 1), (db, there, here, -1)):
            signs = np.where(_pixel(a, *other) >= _pixel(b, *other), sign, -sign)
            _pixel(diff, *at)[...] += part * signs
    return da, db


def _bilinear(image, x, y):
    total = 0
    for row, column in product((0, 1), repeat=2):
        weight = abs(1 - column - x % 1) * abs(1 - row - y % 1)
        total += weight * _pixel(image, math.floor(y) + row, math.floor(x) + column)
    return total


def _warp(fork, fill=0.0):
    def loop(image, points):
        top, (height, width) = np.full(image.shape, fill), image.shape[2:]
        for n, row, column in np.ndindex(len(image), height, width):
            x, y = points[n, :, row, column] + (0 if fork == "lite" else np.array([column, row]))
            if fork == "flownet" and 0 <= x < width and 0 <= y < height:
                x, y = min(x, width - 1), min(y, height - 1)
            if fork == "lite" or (0 <= x <= width - 1 and 0 <= y <= height - 1):
                top[n, :, row, column] = _bilinear(image[n], x, y)
        return top

    return loop


def _whole_offset_gradient(g, image, flow):
    """PWC-Net's, where every offset is whole."""
    di, df, (height, width) = np.zeros_like(image), np.zeros_like(flow), image.shape[2:]
    for n, row, column in np.ndindex(len(image), height, width):
        x, y = int(column + flow[n, 0, row, column]), int(row + flow[n, 1, row, column])
        if 0 <= x < width and 0 <= y < height:
            here, picture = g[n, :, row, column], image[n]
            di[n, :, y, x] += here
            across = picture[:, y, min(x + 1, width - 1)] - picture[:, y, max(x - 1, 0)]
            down = picture[:, min(y + 1, height - 1), x] - picture[:, max(y - 1, 0), x]
            df[n, :, row, column] = here @ across / 2, here @ down / 2
    return di, df


def _cubic(d):
    if d <= 1:
        return 1.5 * d**3 - 2.5 * d**2 + 1
    return -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2 if d < 2 else 0


def resample(x, size, mode, antialias=True):
    fy, fx = x.shape[2] / size[0], x.shape[3] / size[1]
    sy, sx = (fy, fx) if antialias and max(fx, fy) > 1 else (1, 1)
    weigh = _cubic if mode == "CUBIC" else lambda d: max(1 - d, 0)
    top = np.zeros((*x.shape[:2], *size))
    for row, column in np.ndindex(*size):
        v, u = row * fy + fx / 2 - 0.5, column * fx + fy / 2 - 0.5
        if mode == "NEAREST":
            top[..., row, column] = x[..., math.floor(v + 0.5), math.floor(u + 0.5)]
            continue
        weights = np.zeros(x.shape[2:])
        for i, j in np.ndindex(weights.shape):
            weights[i, j] = weigh(abs(v - i) / sy) * weigh(abs(u - j) / sx)
        if weights.sum():
            top[..., row, column] = (x * weights).sum((2, 3)) / weights.sum()
    return top


def downsample(x, size):
    sy, sx = ((old - 1) / (new - 1) for old, new in zip(x.shape[2:], size, strict=True))
    top = np.zeros((*x.shape[:2], *size))
    for n, c, row, column in np.ndindex(top.shape):
        total = known = missing = 0
        for (i, j), value in np.ndenumerate(x[n, c]):
            weight = max(1 - abs(i / sy - row), 0) * max(1 - abs(j / sx - column), 0)
            if math.isnan(value):
                missing += weight
            else:
                total, known = total + weight * value, known + weight
        top[n, c, row, column] = math.nan if missing > known / 2 else total / known
    return top


def crop(x, size):
    top = np.zeros((*x.shape[:2], *size))
    for cell in np.ndindex(*size):
        v, u = (
            min(cell[i] + (x.shape[2 + i] - size[i]) / 2, x.shape[2 + i] - 1.05) for i in (0, 1)
        )
        top[(..., *cell)] = _bilinear(x, u, v)
    return top


def _constant(kind, settings, bottoms, loop, blobs=(), **more):
    return Case(
        kind, settings, bottoms, loop, list(blobs), discrete=(0, 1), true_gradient=False, **more
    )


def _resample(size, mode, antialias=True):
    block = f"resample_param {{ height: {size[0]} width: {size[1]} type: {mode}"
    block += " antialias: false" * (not antialias) + " }"
    return _constant("Resample", block, [A], lambda x: resample(x, size, mode, antialias))


def _augmentation(settings, loop, blobs=()):
    return _constant("DataAugmentation", f"augmentation_param {{ {settings} }}", [A], loop, blobs)


def flow_loss(a, b, term, by_entries=False):
    """`term` takes the differences at one pixel."""
    difference, total = a - b, 0
    for n, row, column in np.ndindex(len(a), *a.shape[2:]):
        total += term(np.nan_to_num(difference[n, :, row, column]))
    return total / ((~np.isnan(difference)).sum() / a.shape[1] if by_entries else len(a))


def _l1(settings, term, by_entries=False, truth=None):
    block = f"l1_loss_param {{ {settings} }}"
    bottoms = [A, B if truth is None else truth]
    return Case("L1Loss", block, bottoms, lambda *x: flow_loss(*x, term, by_entries))


def _exp_max(x, base=math.e, scale=1, shift=0):
    return base ** (shift + scale * (x - x.max(1, keepdims=True)))


A, B = normal(2, 3, 5, 6), normal(2, 3, 5, 6)
FLOW = normal(2, 2, 5, 6)
GRID = np.broadcast_to(np.indices((5, 6))[::-1], FLOW.shape).astype(float)
HOLES = np.where(normal(2, 1, 5, 6) > 0.5, np.nan, B)
MEANS = [np.full((1, 1, 1, 1), 50.0), normal(1, 3, 5, 6), normal(1, 3, 1, 1)]

CASES = {
    "correlation": _correlation(2, 1, 2, step=2, opencv=True),
    "correlation_strided": _correlation(4, 1, 4, stride=2, step=2),
    "correlation_window": _correlation(1, 3, 1, stride=2),
    "correlation_cropped": _correlation(0, 1, 1, stride=3),
    "correlation_subtract": _correlation(2, 3, 1, stride=2, subtract=True),
    "correlation_1d": _correlation(2, 3, 3, step=2, direction=0),
    "correlation_left": _correlation(2, 1, 2, direction=-1),
    "correlation_right": _correlation(3, 1, 2, stride=2, direction=1),
    "flow_warp": Case("FlowWarp", "", [A, FLOW], _warp("flownet"), opencv=True),
    "warp_by_points": Case(
        "Warp",
        "",
        [A, np.float32(FLOW + GRID) * np.ones(1)],
        _warp("lite"),
        fork_options=("liteflownet_warp",),
    ),
    "warp_by_offsets": Case("Warp", "", [A, FLOW], _warp("pwc"), fork_options=("pwc_warp",)),
    "warp_by_whole_offsets": Case(
        "Warp", "", [A, FLOW.round()], _warp("pwc"), fork_options=("pwc_warp",), true_gradient=False
    ),
    "resample_up": _resample((8, 7), "LINEAR"),
    "resample_down": _resample((2, 4), "LINEAR"),
    "resample_cubic": _resample((7, 3), "CUBIC"),
    "resample_sharp": _resample((3, 3), "CUBIC", antialias=False),
    "resample_nearest": _resample((8, 9), "NEAREST"),
    "resample_like": _constant(
        "Resample", "", [A, normal(1, 1, 10, 12)], lambda x, _: resample(x, (10, 12), "LINEAR")
    ),
    "downsample": _constant(
        "Downsample",
        "downsample_param { top_height: 2 top_width: 4 }",
        [A],
        lambda x: downsample(x, (2, 4)),
    ),
    "downsample_like": _constant(
        "Downsample", "", [A, normal(1, 1, 4, 3)], lambda x, _: downsample(x, (4, 3))
    ),
    "augmentation_crop": _augmentation(
        "crop_height: 5 crop_width: 3 mean: [1, 2, 3] mean_per_pixel: false",
        lambda x: crop(x, (5, 3)) - np.array([1, 2, 3])[:, None, None],
    ),
    "augmentation_by_pixel": _augmentation("recompute_mean: 9", lambda x, *m: x - m[1], MEANS),
    "augmentation_by_channel": _augmentation(
        "recompute_mean: 9 mean_per_pixel: false", lambda x, *m: x - m[2], MEANS
    ),
    "eltwise_one_bottom": Case("Eltwise", "eltwise_param { coeff: -2.5 }", [A], lambda x: -2.5 * x),
    "channel_norm": Case("ChannelNorm", "", [A], lambda x: np.linalg.norm(x, axis=1)[:, None]),
    "grid": _constant("Grid", "", [A], lambda x: GRID),
    "neg_square": Case("NegSquare", "", [A], lambda x: -x * x),
    "exp_max": Case("ExpMax", "", [A[:1]], _exp_max, true_gradient=False),
    "exp_max_base": Case(
        "ExpMax",
        "expmax_param { base: 2 scale: 0.5 shift: 3 }",
        [A[:1]],
        lambda x: _exp_max(x, 2, 0.5, 3),
        true_gradient=False,
    ),
    "flo_writer": Case("FLOWriter", "", [FLOW], lambda x: x),
    "l1_loss": Case(
        "L1Loss", "", [A, B.reshape(2, -1)], lambda a, b: abs(a.ravel() - b.ravel()).sum() / 2
    ),
    "l1_loss_one_bottom": Case("L1Loss", "", [A], lambda a: abs(a).sum() / 2),
    "l1_loss_plateau": _l1(
        "plateau: 0.5 normalize_by_num_entries: true",
        lambda d: abs(d[abs(d) >= 0.5]).sum(),
        by_entries=True,
        truth=HOLES,
    ),
    "l1_loss_lengths": _l1("l2_per_location: true", lambda d: math.sqrt(d @ d + 0.01), truth=HOLES),
    "l1_loss_robust": _l1(
        "l2_per_location: true l2_prescale_by_channels: true plateau: 1 epsilon: 0.5 power: 0.25",
        lambda d: ((d @ d / 3 if d @ d >= 3 else 0) + 0.5) ** 0.25,
    ),
    "lpq_loss": Case(
        "LpqLoss",
        "lpq_loss_param { p: 1.5 q: 0.75 p_epsilon: 0.25 l2_prescale_by_channels: true }",
        [A, HOLES],
        lambda *x: flow_loss(*x, lambda d: (((abs(d) + 0.25) ** 1.5).mean() + 0.01) ** 0.75),
    ),
}

GRADIENTS = {
    "correlation_subtract": _subtract_gradient,
    "warp_by_whole_offsets": _whole_offset_gradient,
    "exp_max": lambda g, x: [g * _exp_max(x)],
    "exp_max_base": lambda g, x: [g * _exp_max(x, 2, 0.5, 3) * math.log(2) / 2],
}
