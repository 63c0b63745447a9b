"""The layers of C3D, P3D and ECO.

The loops were checked against C3D v1.1's and P3D's own code.
"""

import math

import numpy as np

from ..fork_case import Case, normal
from ..fork_loops import convolve


def windows(shape, kernel, stride, pad, drops):
    """The top's shape; and each cell of it with its slices and its divisor."""
    sizes = []
    for size, k, s, p, may_drop in zip(shape[2:], kernel, stride, pad, drops, strict=True):
        length = math.ceil((size + 2 * p - k) / s) + 1
        sizes.append(length - (may_drop and (length - 1) * s >= size + p))
    found = []
    for n, c, *cell in np.ndindex(*shape[:2], *sizes):
        starts = np.array(cell) * stride - pad
        ends = np.minimum(starts + kernel, np.add(shape[2:], pad))
        inside = (n, c, *map(slice, starts.clip(0), ends))
        found.append(((n, c, *cell), inside, np.prod(ends - starts)))
    return (*shape[:2], *sizes), found


def pool(x, method, *window):
    shape, cells = windows(x.shape, *window)
    y = np.zeros(shape)
    for cell, inside, divisor in cells:
        y[cell] = x[inside].max() if method == "MAX" else x[inside].sum() / divisor
    return y


def _with_mask(x, *window):
    y = pool(x, "MAX", *window)
    mask = np.zeros_like(y)
    for cell in np.ndindex(y.shape):
        mask[cell] = np.argmax(x[cell[:2]] == y[cell])
    return y, mask


def _to_every_maximum(g, x):
    diff = np.zeros_like(x)
    for cell, inside, _ in windows(x.shape, *TIED)[1]:
        diff[inside] += g[cell] * (x[inside] == x[inside].max())
    return [diff]


def _deconvolve(x, weight, bias, stride, pad):
    sizes = (np.array(x.shape[2:]) - 1) * stride + weight.shape[2:]
    y = np.zeros((len(x), weight.shape[1], *sizes)) + bias[:, None, None, None]
    for n, c, *cell in np.ndindex(x.shape):
        starts = np.array(cell) * stride
        y[(n, ..., *map(slice, starts, starts + weight.shape[2:]))] += x[(n, c, *cell)] * weight[c]
    return y[(..., *map(slice, pad, sizes - pad))]


def _pooling(kind, settings, method, *window, x=None, **more):
    block = f"{kind.lower()}_param {{ pool: {method} {settings} }}"
    return Case(kind, block, [CLIP if x is None else x], lambda x: pool(x, method, *window), **more)


CLIP = normal(2, 2, 5, 4, 6)
NEVER, ALWAYS = (False,) * 3, (True,) * 3
TIED = (2, 3, 3), (2, 2, 2), (0, 0, 0), NEVER
C3D_MAX = "kernel_size: 3 kernel_depth: 2 stride: 2 temporal_stride: 2"
C3D_CONV = "num_output: 2 kernel_size: 3 kernel_depth: 2 stride: 2 pad: 1"

CASES = {
    "c3d_convolution": Case(
        "Convolution3D",
        f"convolution3d_param {{ {C3D_CONV} temporal_stride: 3 temporal_pad: 2 filter_group: 2 }}",
        [CLIP[:1]],
        lambda x, w, b: convolve(x, w, b.ravel(), stride=(3, 2, 2), pad=(2, 1, 1)),
        [normal(2, 2, 2, 3, 3), normal(1, 1, 1, 1, 2)],
    ),
    "c3d_deconvolution": Case(
        "Deconvolution3D",
        f"convolution_param {{ {C3D_CONV} }}",
        [normal(1, 3, 2, 2, 3)],
        lambda x, w, b: _deconvolve(x, w, b.ravel(), stride=(1, 2, 2), pad=(0, 1, 1)),
        [normal(3, 2, 2, 3, 3), normal(1, 1, 1, 1, 2)],
    ),
    "c3d_max": _pooling("Pooling3D", C3D_MAX, "MAX", *TIED),
    "c3d_max_tied": _pooling(
        "Pooling3D", C3D_MAX, "MAX", *TIED, x=CLIP.round(), true_gradient=False
    ),
    "c3d_mean": _pooling(
        "Pooling3D",
        "kernel_size: 3 kernel_depth: 2 stride: 3 temporal_stride: 2 pad: 2",
        "AVE",
        *((2, 3, 3), (2, 3, 3), (0, 2, 2), NEVER),
    ),
    "p3d_max": _pooling(
        "Pooling3D",
        "kernel_l: 2 stride_l: 2 pad_l: 1 kernel_size: 1 stride_h: 2 stride_w: 3",
        "MAX",
        *((2, 1, 1), (2, 2, 3), (1, 0, 0), ALWAYS),
    ),
    "p3d_mean": _pooling(
        "Pooling3D",
        "kernel_l: 2 stride_l: 2 kernel_h: 3 kernel_w: 2 stride: 2 pad_h: 1 pad_w: 0",
        "AVE",
        *((2, 3, 2), (2, 2, 2), (0, 1, 0), ALWAYS),
    ),
    "p3d_global": _pooling(
        "Pooling3D", "global_pooling: true", "AVE", CLIP.shape[2:], (1, 1, 1), (0, 0, 0), NEVER
    ),
    "p3d_mask": Case(
        "Pooling3D",
        "pooling3d_param { kernel_l: 3 pad_l: 1 kernel_size: 3 stride: 2 pad: 1 }",
        [CLIP],
        lambda x: _with_mask(x, (3, 3, 3), (1, 2, 2), (1, 1, 1), ALWAYS),
        tops="y z",
    ),
    "eco_max": _pooling(
        "Pooling", "kernel_size: [2, 3, 2] stride: 2", "MAX", (2, 3, 2), (2, 2, 2), (0, 0, 0), NEVER
    ),
    "eco_mean": _pooling(
        "Pooling",
        "kernel_size: 3 stride: [2, 1, 1] pad: [0, 1, 1]",
        "AVE",
        *((3, 3, 3), (2, 1, 1), (0, 1, 1), (False, True, True)),
    ),
    "eco_planar": _pooling(
        "Pooling",
        "kernel_size: [3, 3] stride: 2 pad: [1, 0]",
        "AVE",
        *((3, 3), (2, 2), (1, 0), (True, False)),
        x=CLIP[0],
    ),
    "gather": Case("Gather", "", [CLIP, normal(2)], lambda *x: x, tops="y z"),
}

GRADIENTS = {"c3d_max_tied": _to_every_maximum}


def _reduced(settings, x, loop):
    return Case("BatchReduction", f"batch_reduction_param {{ {settings} }}", [x], loop)


CASES |= {
    "batch_top_k": _reduced(
        "reduction_param { operation: TOPK axis: 2 k: 3 }",
        CLIP,
        lambda x: np.sort(x, 2)[:, :, -3:].mean(2),
    ),
    "batch_levels": _reduced(
        "level: [1, 2] reduction_param { operation: MEAN axis: 2 }",
        CLIP,
        lambda x: np.stack([x[:, :, 0], x[:, :, 1:].mean(2)], 2),
    ),
    "batch_diagonal": _reduced(
        "pos: true reduction_param { axis: 1 }", normal(2, 3, 3, 2), lambda x: np.trace(x, 0, 1, 2)
    ),
}
