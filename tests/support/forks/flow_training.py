"""FlowNet's random transformations, with draws that have no spread.

Each loop was checked against the fork's GPU code, built for the CPU.
"""

import math

import numpy as np

from ..fork_case import Case, normal

PICTURES, FLOW = abs(normal(2, 3, 9, 12)) / 4, normal(2, 2, 9, 12)
CROP = "crop_height: 3 crop_width: 4"
# Mirror, dx, dy, angle, the logarithms of both zooms and of gamma, then brightness.
FIRST, SECOND = np.zeros((2, 2, 42, 1, 1))
FIRST[:, :8, 0, 0] = [[1, 0.25, -0.125, 0.5, 0.25, -0.125, 0.25, 0], [0, 2, 0, 0, 0, 0, 0, 0.125]]
SECOND[:, :6, 0, 0] = [[1, 0.125, 0, 0.25, 0, 0.125], [0, -0.25, 0.25, -0.5, 0.25, 0]]


def _matrix(draws):
    """From (x, y, 1) in the crop to the same in the picture."""
    mirror, dx, dy, angle, zoom_x, zoom_y = draws.ravel()[:6]
    centred = [[-1, 0, 2] if mirror else [1, 0, -2], [0, 1, -1.5], [0, 0, 1]]
    cos, sin = math.cos(angle), math.sin(angle)
    moved = [[cos, -sin, 4 * dx], [sin, cos, 3 * dy], [0, 0, 1]]
    return (
        np.array([[math.exp(-zoom_x), 0, 6], [0, math.exp(-zoom_y), 4.5], [0, 0, 1]])
        @ moved
        @ centred
    )


def _transformed(pictures, draws):
    y = np.zeros((2, 3, 3, 4))
    for n, row, column in np.ndindex(2, 3, 4):
        at = (_matrix(draws[n]) @ [column, row, 1])[:2].clip(0, [10.95, 7.95])
        (left, top), (u, v) = at.astype(int), at % 1
        pixel = pictures[n, :, top : top + 2, left : left + 2] @ [1 - u, u] @ [1 - v, v]
        pixel = (pixel * pixel.sum() / (pixel.sum() + 0.01)).clip(0, 1)
        y[n, :, row, column] = pixel ** np.exp(draws[n, 6, 0]) + draws[n, 7, 0]
    return y


def _flow_between(flow, first, second):
    y = np.zeros((2, 2, 3, 4))
    for n, row, column in np.ndindex(2, 3, 4):
        at = _matrix(first[n]) @ [column, row, 1]
        at[:2] += flow[n, :, int(at[1] + 0.5), int(at[0] + 0.5)]
        y[n, :, row, column] = np.linalg.solve(_matrix(second[n]), at)[:2] - [column, row]
    return y


def _drawn(start):
    """Only the first item's crop stays inside its picture, so only that moves."""
    y = start.copy()
    y[0, 3:6, 0, 0] += [0.125, 0.25 + 0.125, 0.25 - 0.125]
    y[:, 7] += 0.25
    return y


def _case(kind, settings, bottoms, loop, **more):
    block = f"augmentation_param {{ {CROP} {settings} }}"
    return Case(kind, block, bottoms, loop, discrete=(0, 1, 2), true_gradient=False, **more)


_DRAWS = "rotate { mean: 0.125 } zoom { mean: 0.25 exp: true } squeeze { mean: 0.125 exp: true }"
CASES = {
    "augmentation_by_draws": _case("DataAugmentation", "", [PICTURES, FIRST], _transformed),
    "flow_augmentation": _case("FlowAugmentation", "", [FLOW, SECOND, FIRST], _flow_between),
    "augmentation_draws": _case(
        "GenerateAugmentationParameters",
        f"{_DRAWS} brightness {{ mean: 0.25 }} bottomheight: 9 bottomwidth: 12",
        [FIRST],
        _drawn,
        phase="train",
    ),
}
